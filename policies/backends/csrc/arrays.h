/* Reads a kernel's arguments. Every array's type, layout and size is checked before it is used.

After a mistake an exception is set and all further calls do nothing, so a caller checks just once.
*/
#pragma once

#include <Python.h>
#include <string.h>

#include "kernels.h"

typedef enum { FLOATS, INTEGERS, FLAGS, BYTES } Kind;
enum { OUT = 1, OPTIONAL = 2, ANY = -1 };

static struct {
    Py_buffer views[10 * MOST_LAYERS + 16];
    int count;
} held;

/* The data of a contiguous array of `count` entries. An OPTIONAL one may be None. */
static void *array(PyObject *object, Kind kind, Size count, int flags) {
    static const char *const formats[] = {"f", "lq", "?", "B"};
    static const Size sizes[] = {4, 8, 1, 1};
    if (PyErr_Occurred() || (object == Py_None && flags & OPTIONAL)) return NULL;
    Py_buffer *view = &held.views[held.count];
    int wanted = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (flags & OUT ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(object, view, wanted)) return NULL;
    held.count++;
    if (view->format[1] || !strchr(formats[kind], view->format[0]) || view->itemsize != sizes[kind])
        PyErr_Format(PyExc_TypeError, "expected the type '%s', got '%s'", formats[kind],
                     view->format);
    else if (count != ANY && view->len != count * sizes[kind])
        PyErr_Format(PyExc_ValueError, "expected an array of %zd entries, got %zd", count,
                     view->len / sizes[kind]);
    return view->buf;
}

/* Of the array that was read last. An axis that it lacks has the length 1. */
static Size length(int axis) {
    if (PyErr_Occurred()) return 0;
    const Py_buffer *view = &held.views[held.count - 1];
    return axis < view->ndim ? view->shape[axis] : 1;
}

static void require(bool condition, const char *message) {
    if (!condition && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, message);
}

static float *matrix(PyObject *object, Size *rows, Size *columns, int flags) {
    float *data = array(object, FLOATS, ANY, flags);
    require(PyErr_Occurred() || held.views[held.count - 1].ndim == 2, "expected a matrix");
    *rows = length(0);
    *columns = length(1);
    return data;
}

/* Lets go of the arrays, and returns `result` unless an exception is set. */
static PyObject *finish(double result) {
    while (held.count) PyBuffer_Release(&held.views[--held.count]);
    return PyErr_Occurred() ? NULL : PyFloat_FromDouble(result);
}

/* From a tuple of each layer's weight and bias in turn. */
static Network network_of(PyObject *tensors, bool tanh, int flags) {
    Network net = {.tanh = tanh};
    Size count = PyErr_Occurred() ? 0 : PyTuple_Size(tensors), inputs;
    require(count > 0 && count % 2 == 0 && count <= 2 * MOST_LAYERS, "wrong number of layers");
    for (int layer = 0; !PyErr_Occurred() && layer < count / 2; layer++, net.layers++) {
        Size *outputs = &net.width[layer + 1];
        net.weight[layer] = matrix(PyTuple_GetItem(tensors, 2 * layer), outputs, &inputs, flags);
        net.bias[layer] = array(PyTuple_GetItem(tensors, 2 * layer + 1), FLOATS, *outputs, flags);
        require(!layer || inputs == net.width[layer], "the layers do not fit together");
        net.width[layer] = inputs;
    }
    return net;
}

static Network gradient_of(PyObject *tensors, const Network *net) {
    Network gradient = network_of(tensors, net->tanh, OUT);
    require(gradient.layers == net->layers &&
                !memcmp(gradient.width, net->width, sizeof net->width),
            "the gradients do not fit the layers");
    return gradient;
}

/* From a tuple of two arrays for each layer in turn, with an entry for each of its inputs. */
static void pairs_of(PyObject *tuple, const Network *net, float **first, float **second,
                     int flags) {
    require(PyErr_Occurred() || PyTuple_Size(tuple) == 2 * net->layers, "wrong number of norms");
    for (int layer = 0; !PyErr_Occurred() && layer < net->layers; layer++) {
        Size size = net->width[layer];
        first[layer] = array(PyTuple_GetItem(tuple, 2 * layer), FLOATS, size, flags);
        second[layer] = array(PyTuple_GetItem(tuple, 2 * layer + 1), FLOATS, size, flags);
    }
}

/* From the tuple (weights and biases, means and variances, live, momentum, epsilon). */
static BatchNorms norms_of(PyObject *tuple, const Network *net, Size rows) {
    BatchNorms norms = {0};
    PyObject *learned, *running, *live;
    if (PyErr_Occurred() || !PyArg_ParseTuple(tuple, "OOOff", &learned, &running, &live,
                                              &norms.momentum, &norms.epsilon))
        return norms;
    pairs_of(learned, net, norms.weight, norms.bias, 0);
    pairs_of(running, net, norms.mean, norms.variance, OUT);
    norms.live = array(live, FLAGS, rows, OPTIONAL);
    return norms;
}

/* From the tuple (images, is_bytes, (scale, center, limit, squashes), layers), where a layer is
   (kernel, stride, bias, weight). */
static Convolutions convolutions_of(PyObject *tuple) {
    Convolutions net = {0};
    PyObject *images, *scale, *center, *limit, *layers, *bias, *weight;
    int is_bytes, squashes;
    if (!PyArg_ParseTuple(tuple, "Op(OOOp)O!", &images, &is_bytes, &scale, &center, &limit,
                          &squashes, &PyTuple_Type, &layers))
        return net;
    net.is_bytes = is_bytes;
    net.squashes = squashes;
    net.images = array(images, is_bytes ? BYTES : FLOATS, ANY, 0);
    net.count = length(0);
    net.shape[0] = (Shape){length(1), length(2), length(3)};
    net.scale = array(scale, FLOATS, net.shape[0].channels, 0);
    net.center = array(center, FLOATS, net.shape[0].channels, 0);
    net.limit = array(limit, FLOATS, net.shape[0].channels, 0);
    Size count = PyTuple_Size(layers);
    require(count > 0 && count <= MOST_LAYERS, "wrong number of layers");
    for (int layer = 0; !PyErr_Occurred() && layer < count; layer++, net.layers++) {
        Shape in = net.shape[layer];
        Size kernel, stride;
        PyObject *own = PyTuple_GetItem(layers, layer);
        if (!PyArg_ParseTuple(own, "nnOO", &kernel, &stride, &bias, &weight)) break;
        net.bias[layer] = array(bias, FLOATS, ANY, 0);
        Size outputs = length(0);
        require(outputs % ALIGNMENT == 0, "the channels must be a multiple of 16");
        require(stride > 0 && kernel > 0 && kernel <= MIN(in.height, in.width),
                "the kernel does not fit its input");
        if (PyErr_Occurred()) break;
        net.weight[layer] = array(weight, FLOATS, kernel * kernel * in.channels * outputs, 0);
        net.kernel[layer] = kernel;
        net.stride[layer] = stride;
        net.shape[layer + 1] =
            (Shape){outputs, (in.height - kernel) / stride + 1, (in.width - kernel) / stride + 1};
    }
    return net;
}

/* From the tuple (raw, mask, sizes). Each continuous dimension takes `columns` of `raw`. */
static Head head_of(PyObject *tuple, Size columns) {
    Head head = {0};
    PyObject *raw, *mask, *sizes;
    if (!PyArg_ParseTuple(tuple, "OOO", &raw, &mask, &sizes)) return head;
    head.raw = matrix(raw, &head.rows, &head.width, 0);
    head.sizes = array(sizes, INTEGERS, ANY, 0);
    head.branches = length(0);
    for (Size b = 0; b < head.branches; b++) {
        require(head.sizes[b] > 0 && head.sizes[b] <= head.width, "a branch has a wrong size");
        head.choices += head.sizes[b];
    }
    require(head.choices <= head.width, "the head has fewer outputs than choices");
    head.continuous = (head.width - head.choices) / columns;
    head.mask = array(mask, FLAGS, head.rows * head.choices, OPTIONAL);
    return head;
}

static const int64_t *choices_of(PyObject *object, const Head *head) {
    const int64_t *chosen = array(object, INTEGERS, head->rows * head->branches, 0);
    if (PyErr_Occurred()) return NULL;
    for (Size at = 0; at < head->rows * head->branches; at += head->branches)
        for (Size b = 0; b < head->branches; b++)
            require(chosen[at + b] >= 0 && chosen[at + b] < head->sizes[b],
                    "an action is outside its branch");
    return chosen;
}

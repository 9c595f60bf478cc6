/* Reads a kernel's arguments. Every array's type, layout and size is checked before it is used.

After a mistake an exception is set and all further calls do nothing, so a caller checks just once.
The arguments own their arrays and the GIL is held, so the data stay in place during the call.
*/
#pragma once

#include <Python.h>
#include <string.h>

#include "kernels.h"

#define PARSE(format, ...) \
    if (!PyArg_ParseTuple(args, format, __VA_ARGS__)) return NULL
#define UNLESS_FAILED(call) finish(PyErr_Occurred() ? 0 : (call))
#define FUNCTION(name) {#name, py_##name, METH_VARARGS, NULL}

typedef enum { FLOATS, INTEGERS, FLAGS, BYTES, DOUBLES } Kind;
enum { OUT = 1, OPTIONAL = 2, ANY = -1, MOST_AXES = 4 };

static struct {
    Size shape[MOST_AXES];
    int axes;
} last_read;

/* The data of a contiguous array of `count` entries. An OPTIONAL one may be None. */
static inline void *array(PyObject *object, Kind kind, Size count, int flags) {
    static const char *const formats[] = {"f", "lq", "?", "B", "d"};
    static const Size sizes[] = {4, 8, 1, 1, 8};
    if (PyErr_Occurred() || (object == Py_None && flags & OPTIONAL)) return NULL;
    Py_buffer view;
    int wanted = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (flags & OUT ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(object, &view, wanted)) return NULL;
    if (view.format[1] || !strchr(formats[kind], view.format[0]) || view.itemsize != sizes[kind])
        PyErr_Format(PyExc_TypeError, "expected the type '%s', got '%s'", formats[kind],
                     view.format);
    else if (count != ANY && view.len != count * sizes[kind])
        PyErr_Format(PyExc_ValueError, "expected an array of %zd entries, got %zd", count,
                     view.len / sizes[kind]);
    else if (count == ANY && view.ndim > MOST_AXES)
        PyErr_SetString(PyExc_ValueError, "an array has too many axes");
    last_read.axes = view.ndim;
    for (int axis = 0; axis < MOST_AXES; axis++)
        last_read.shape[axis] = axis < view.ndim ? view.shape[axis] : 1;
    void *data = view.buf;
    PyBuffer_Release(&view);
    return data;
}

/* Of the array that was read last. An axis that it lacks has the length 1. */
static inline Size length(int axis) { return PyErr_Occurred() ? 0 : last_read.shape[axis]; }

static inline void require(bool condition, const char *message) {
    if (!condition && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, message);
}

static inline float *matrix(PyObject *object, Size *rows, Size *columns, int flags) {
    float *data = array(object, FLOATS, ANY, flags);
    require(PyErr_Occurred() || last_read.axes == 2, "expected a matrix");
    *rows = length(0);
    *columns = length(1);
    return data;
}

static inline PyObject *finish(double result) {
    return PyErr_Occurred() ? NULL : PyFloat_FromDouble(result);
}

static inline bool has_memory(bool enough) {
    if (!enough) PyErr_NoMemory();
    return enough;
}

static inline float *work(Size floats) {
    float *memory = PyErr_Occurred() ? NULL : outer_scratch(floats);
    if (!PyErr_Occurred()) has_memory(memory);
    return memory;
}

/* From a tuple of each layer's weight and bias in turn. */
static inline Network network_of(PyObject *tensors, bool tanh, int flags) {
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

static inline Network gradient_of(PyObject *tensors, const Network *net) {
    Network gradient = network_of(tensors, net->tanh, OUT);
    require(gradient.layers == net->layers &&
                !memcmp(gradient.width, net->width, sizeof net->width),
            "the gradients do not fit the layers");
    return gradient;
}

/* From a tuple of two arrays for each layer in turn, with an entry for each of its inputs. */
static inline void pairs_of(PyObject *tuple, const Network *net, float **first, float **second,
                     int flags) {
    require(PyErr_Occurred() || PyTuple_Size(tuple) == 2 * net->layers, "wrong number of norms");
    for (int layer = 0; !PyErr_Occurred() && layer < net->layers; layer++) {
        Size size = net->width[layer];
        first[layer] = array(PyTuple_GetItem(tuple, 2 * layer), FLOATS, size, flags);
        second[layer] = array(PyTuple_GetItem(tuple, 2 * layer + 1), FLOATS, size, flags);
    }
}

/* From the tuple (weights and biases, means and variances, live, momentum, epsilon). */
static inline BatchNorms norms_of(PyObject *tuple, const Network *net, Size rows) {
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
static inline Convolutions convolutions_of(PyObject *tuple) {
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

/* With no `raw` or `mask` yet. Each continuous dimension takes `columns` of a row. */
static inline Head head_like(PyObject *sizes, Size rows, Size width, Size columns) {
    Head head = {.rows = rows, .width = width, .sizes = array(sizes, INTEGERS, ANY, 0)};
    head.branches = length(0);
    for (Size b = 0; b < head.branches; b++) {
        require(head.sizes[b] > 0 && head.sizes[b] <= width, "a branch has a wrong size");
        head.choices += head.sizes[b];
    }
    require(head.choices <= width, "the head has fewer outputs than choices");
    head.continuous = (width - head.choices) / columns;
    return head;
}

/* From the tuple (raw, mask, sizes). */
static inline Head head_of(PyObject *tuple, Size columns) {
    PyObject *raw, *mask, *sizes;
    if (PyErr_Occurred() || !PyArg_ParseTuple(tuple, "OOO", &raw, &mask, &sizes)) return (Head){0};
    Size rows, width;
    const float *outputs = matrix(raw, &rows, &width, 0);
    Head head = head_like(sizes, rows, width, columns);
    head.raw = outputs;
    head.mask = array(mask, FLAGS, rows * head.choices, OPTIONAL);
    return head;
}

static inline const int64_t *choices_of(PyObject *object, const Head *head, Size rows) {
    const int64_t *chosen = array(object, INTEGERS, rows * head->branches, 0);
    if (PyErr_Occurred()) return NULL;
    bool fit = true;
    for (Size b = 0; b < head->branches; b++)
        for (Size at = b; at < rows * head->branches; at += head->branches)
            fit &= (uint64_t)chosen[at] < (uint64_t)head->sizes[b];
    require(fit, "an action is outside its branch");
    return chosen;
}

/* From the tuple (scale, center, limit, squashes). */
static inline Standardizer standardizer_of(PyObject *tuple, Size size) {
    PyObject *scale, *center, *limit;
    int squashes;
    if (PyErr_Occurred() || !PyArg_ParseTuple(tuple, "OOOp", &scale, &center, &limit, &squashes))
        return (Standardizer){0};
    return (Standardizer){array(scale, FLOATS, size, 0), array(center, FLOATS, size, 0),
                          array(limit, FLOATS, size, 0), squashes};
}

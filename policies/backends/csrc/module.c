/* The Python module `policies.backends._kernels`, with its functions for networks and acting.
   _kernels.pyi describes them. */
#include "arrays.h"

extern PyMethodDef learning_functions[], set_functions[];

static const InstructionSet *const SETS[] = {
#ifdef __x86_64__
    &avx512, &avx2,
#endif
    &portable, NULL};

const InstructionSet *instructions = &portable;

static PyObject *py_use(PyObject *module, PyObject *args) {
    const char *name = NULL;
    PARSE("|z", &name);
    for (const InstructionSet *const *set = SETS; *set; set++)
        if ((!name || !strcmp(name, (*set)->name)) && (*set)->supported())
            return PyUnicode_FromString((instructions = *set)->name);
    Py_RETURN_NONE;
}

static PyObject *py_forward(PyObject *module, PyObject *args) {
    PyObject *layers, *x, *y, *saved;
    int tanh, threads;
    PARSE("OpOOOi", &layers, &tanh, &x, &y, &saved, &threads);
    Network net = network_of(layers, tanh, 0);
    Size rows, inputs;
    const float *from = matrix(x, &rows, &inputs, 0);
    require(inputs == net.width[0], "the input does not fit the first layer");
    float *to = array(y, FLOATS, rows * net.width[net.layers], OUT);
    float *kept = array(saved, FLOATS, saved_size(&net, rows), OUT | OPTIONAL);
    return UNLESS_FAILED(has_memory(dense_forward(&net, from, rows, to, kept, threads)));
}

static PyObject *py_backward(PyObject *module, PyObject *args) {
    PyObject *layers, *saved, *by_output, *by_layers, *by_input;
    int tanh, threads;
    PARSE("OpOOOOi", &layers, &tanh, &saved, &by_output, &by_layers, &by_input, &threads);
    Network net = network_of(layers, tanh, 0), gradient = net;
    if (by_layers != Py_None) gradient = gradient_of(by_layers, &net);
    Size rows, outputs;
    const float *from = matrix(by_output, &rows, &outputs, 0);
    require(outputs == net.width[net.layers], "the gradient does not fit the last layer");
    float *kept = array(saved, FLOATS, saved_size(&net, rows), 0);
    float *to = array(by_input, FLOATS, rows * net.width[0], OUT | OPTIONAL);
    const Network *into = by_layers == Py_None ? NULL : &gradient;
    return UNLESS_FAILED(
        has_memory(dense_backward(&net, kept, from, rows, into, false, to, threads)));
}

static PyObject *py_normed_size(PyObject *module, PyObject *args) {
    PyObject *layers;
    Size rows;
    PARSE("On", &layers, &rows);
    Network net = network_of(layers, false, 0);
    return UNLESS_FAILED(normed_size(&net, rows));
}

static PyObject *py_normed_forward(PyObject *module, PyObject *args) {
    PyObject *layers, *given, *x, *y, *saved;
    int tanh, threads;
    PARSE("OpOOOOi", &layers, &tanh, &given, &x, &y, &saved, &threads);
    Network net = network_of(layers, tanh, 0);
    Size rows, inputs;
    const float *from = matrix(x, &rows, &inputs, 0);
    require(inputs == net.width[0], "the input does not fit the first layer");
    BatchNorms norms = norms_of(given, &net, rows);
    float *to = array(y, FLOATS, rows * net.width[net.layers], OUT);
    float *kept = array(saved, FLOATS, normed_size(&net, rows), OUT);
    return UNLESS_FAILED((normed_forward(&net, &norms, from, rows, to, kept, threads), 0));
}

static PyObject *py_normed_backward(PyObject *module, PyObject *args) {
    PyObject *layers, *given, *saved, *by_output, *by_layers, *by_norms, *by_input;
    int tanh, threads;
    PARSE("OpOOOOOOi", &layers, &tanh, &given, &saved, &by_output, &by_layers, &by_norms, &by_input,
          &threads);
    Network net = network_of(layers, tanh, 0), gradient;
    Size rows, outputs;
    const float *from = matrix(by_output, &rows, &outputs, 0);
    require(outputs == net.width[net.layers], "the gradient does not fit the last layer");
    BatchNorms norms = norms_of(given, &net, rows), of_norms;
    bool learns = by_layers != Py_None;
    if (learns) {
        gradient = gradient_of(by_layers, &net);
        pairs_of(by_norms, &net, of_norms.weight, of_norms.bias, OUT);
    }
    float *kept = array(saved, FLOATS, normed_size(&net, rows), 0);
    float *to = array(by_input, FLOATS, rows * net.width[0], OUT | OPTIONAL);
    return UNLESS_FAILED(has_memory(normed_backward(&net, &norms, kept, from, rows,
                                                    learns ? &gradient : NULL,
                                                    learns ? &of_norms : NULL, to, threads)));
}

static Size features_of(const Convolutions *net) {
    Shape last = net->shape[net->layers];
    return net->count * last.channels * last.height * last.width;
}

static PyObject *py_convolve(PyObject *module, PyObject *args) {
    PyObject *network, *output, *saved;
    int threads;
    PARSE("OOOi", &network, &output, &saved, &threads);
    Convolutions net = convolutions_of(network);
    float *to = array(output, FLOATS, features_of(&net), OUT);
    float *kept = array(saved, FLOATS, net.count * convolved_size(&net), OUT | OPTIONAL);
    return UNLESS_FAILED(has_memory(convolve(&net, to, kept, threads)));
}

static PyObject *py_convolve_backward(PyObject *module, PyObject *args) {
    PyObject *network, *saved, *by_output, *by_layers;
    int threads;
    PARSE("OOOOi", &network, &saved, &by_output, &by_layers, &threads);
    Convolutions net = convolutions_of(network);
    Size weights = 0;
    for (int layer = 0; layer < net.layers; layer++)
        weights += (net.kernel[layer] * net.kernel[layer] * net.shape[layer].channels + 1) *
                   net.shape[layer + 1].channels;
    float *kept = array(saved, FLOATS, net.count * convolved_size(&net), 0);
    const float *from = array(by_output, FLOATS, features_of(&net), 0);
    float *to = array(by_layers, FLOATS, weights, OUT);
    return UNLESS_FAILED(has_memory(convolve_backward(&net, kept, from, to, threads)));
}

static PyObject *py_normalize(PyObject *module, PyObject *args) {
    PyObject *statistics, *x, *y;
    PARSE("OOO", &statistics, &x, &y);
    Size rows, size;
    const float *from = matrix(x, &rows, &size, 0);
    Standardizer by = standardizer_of(statistics, size);
    float *to = array(y, FLOATS, rows * size, OUT);
    return UNLESS_FAILED((normalize(&by, from, rows, size, to), 0));
}

static bool are_finite(const float *x, Size count) {
    int found = 0;
    for (Size at = 0; at < count; at++) found |= !(fabsf(x[at]) <= FLT_MAX);
    return !found;
}

static PyObject *py_act(PyObject *module, PyObject *args) {
    PyObject *layers, *sizes, *epsilon, *log_std, *statistics, *x, *mask, *by_row, *by_choice;
    PyObject *continuous, *discrete, *log_prob;
    int tanh, rule, threads;
    PARSE("(OpOiOOi)OOO(OO)OOO", &layers, &tanh, &sizes, &rule, &epsilon, &log_std, &threads,
          &statistics, &x, &mask, &by_row, &by_choice, &continuous, &discrete, &log_prob);
    Network net = network_of(layers, tanh, 0);
    Size rows, inputs;
    const float *from = matrix(x, &rows, &inputs, 0);
    require(inputs == net.width[0], "the input does not fit the first layer");
    require(rule >= EPSILON_GREEDY && rule <= SAMPLE_SQUASHED, "there is no such rule");
    Head head = head_like(sizes, rows, net.width[net.layers], rule == SAMPLE_SQUASHED ? 2 : 1);
    for (Size b = 0; b < head.branches; b++)
        require(head.sizes[b] == head.sizes[0], "the branches differ in size");
    head.mask = array(mask, FLAGS, rows * head.choices, OPTIONAL);
    Standardizer by = {0};
    if (statistics != Py_None) by = standardizer_of(statistics, inputs);

    Choice choice = {.rule = rule};
    if (rule == EPSILON_GREEDY) {
        head.continuous = 0; /* a dueling head's value */
        choice.epsilon = array(epsilon, FLOATS, rows, 0);
        choice.by_row = array(by_row, FLOATS, rows, 0);
    } else if (head.continuous) {
        choice.by_row = array(by_row, FLOATS, rows * head.continuous, 0);
        choice.continuous = array(continuous, FLOATS, rows * head.continuous, OUT);
        if (rule == SAMPLE) choice.log_std = array(log_std, FLOATS, head.continuous, 0);
    }
    if (head.branches) {
        choice.by_choice = array(by_choice, FLOATS, rows * head.choices, 0);
        choice.discrete = array(discrete, INTEGERS, rows * head.branches, OUT);
    }
    if (rule == SAMPLE)
        choice.log_prob = array(log_prob, FLOATS, rows * (head.continuous + head.branches), OUT);
    float *room = work(rows * (inputs + head.width) + 2 * head.choices);
    if (PyErr_Occurred()) return NULL;

    if (by.scale) {
        if (!are_finite(from, rows * inputs)) Py_RETURN_FALSE;
        float *features = carve(&room, rows * inputs);
        normalize(&by, from, rows, inputs, features);
        from = features;
    }
    float *raw = carve(&room, rows * head.width);
    if (!has_memory(dense_forward(&net, from, rows, raw, NULL, threads))) return NULL;
    head.raw = raw;
    choose(&head, &choice, room);
    Py_RETURN_TRUE;
}

static PyMethodDef functions[] = {
    FUNCTION(use),
    FUNCTION(forward),
    FUNCTION(backward),
    FUNCTION(normed_size),
    FUNCTION(normed_forward),
    FUNCTION(normed_backward),
    FUNCTION(convolve),
    FUNCTION(convolve_backward),
    FUNCTION(normalize),
    FUNCTION(act),
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, -1, functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddFunctions(module, learning_functions) ||
                   PyModule_AddFunctions(module, set_functions) ||
                   PyModule_AddIntMacro(module, PANEL) || PyModule_AddIntMacro(module, ALIGNMENT) ||
                   PyModule_AddIntMacro(module, MOST_LAYERS) ||
                   PyModule_AddIntMacro(module, SOURCES_CRC)))
        Py_CLEAR(module);
    return module;
}

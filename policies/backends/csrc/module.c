/* The Python module `policies.backends._kernels`. _kernels.pyi describes its functions. */
#include "arrays.h"

#define PARSE(format, ...) \
    if (!PyArg_ParseTuple(args, format, __VA_ARGS__)) return NULL
#define UNLESS_FAILED(call) finish(PyErr_Occurred() ? 0 : (call))

static const InstructionSet *const SETS[] = {
#ifdef __x86_64__
    &avx512, &avx2,
#endif
    &portable, NULL};

const InstructionSet *instructions = &portable;

static bool has_memory(bool enough) {
    if (!enough) PyErr_NoMemory();
    return enough;
}

static float *work(Size floats) {
    float *memory = PyErr_Occurred() ? NULL : scratch(floats);
    if (!PyErr_Occurred()) has_memory(memory);
    return memory;
}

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
    return UNLESS_FAILED(has_memory(dense_backward(&net, kept, from, rows, into, to, threads)));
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

static PyObject *py_adam(PyObject *module, PyObject *args) {
    PyObject *weights, *mean, *square, *steps, *skipped, *gradient;
    double lr, weight_decay, max_norm, loss;
    int threads;
    AdamStep step;
    PARSE("(OOOOO)Odddfdi", &weights, &mean, &square, &steps, &skipped, &gradient, &lr,
          &weight_decay, &max_norm, &step.epsilon, &loss, &threads);
    step.weights = array(weights, FLOATS, ANY, OUT);
    Size count = length(0);
    step.mean = array(mean, FLOATS, count, OUT);
    step.square = array(square, FLOATS, count, OUT);
    step.gradient = array(gradient, FLOATS, count, 0);
    float *taken = array(steps, FLOATS, 1, OUT), *passed = array(skipped, FLOATS, 1, OUT);
    return UNLESS_FAILED(
        adam_step(step, count, taken, passed, lr, weight_decay, max_norm, loss, threads));
}

static PyObject *py_policy_loss(PyObject *module, PyObject *args) {
    PyObject *output, *log_std, *live, *continuous, *discrete, *log_prob, *advantage;
    PyObject *by_raw, *by_log_std, *stats;
    PolicyLoss settings;
    int each_part;
    PARSE("OOOOOOOfpfOOO", &output, &log_std, &live, &continuous, &discrete, &log_prob, &advantage,
          &settings.clip, &each_part, &settings.entropy_weight, &by_raw, &by_log_std, &stats);
    Head head = head_of(output, 1);
    Size rows = head.rows, dims = head.continuous;
    settings.clip_each_part = each_part;
    settings.log_std = array(log_std, FLOATS, dims, 0);
    Samples samples = {.live = array(live, FLAGS, rows, 0)};
    samples.continuous = array(continuous, FLOATS, rows * dims, 0);
    samples.discrete = choices_of(discrete, &head);
    samples.log_prob = array(log_prob, FLOATS, rows * (dims + head.branches), 0);
    samples.advantage = array(advantage, FLOATS, rows, 0);
    float *to_raw = array(by_raw, FLOATS, rows * head.width, OUT);
    float *to_log_std = array(by_log_std, FLOATS, dims, OUT);
    float *to_stats = array(stats, FLOATS, 5 * rows, OUT), *room = work(5 * head.width);
    return UNLESS_FAILED(
        policy_loss(&head, &samples, &settings, to_raw, to_log_std, to_stats, room));
}

static PyObject *py_value_loss(PyObject *module, PyObject *args) {
    PyObject *value, *live, *target, *before, *active, *by_value, *stats;
    float clip, weight;
    PARSE("OOOOOffOO", &value, &live, &target, &before, &active, &clip, &weight, &by_value, &stats);
    Size rows, streams;
    const float *now = matrix(value, &rows, &streams, 0);
    const float *counts = array(active, FLOATS, streams, 0);
    Samples samples = {.live = array(live, FLAGS, rows, 0)};
    samples.target = array(target, FLOATS, rows * streams, 0);
    samples.value = array(before, FLOATS, rows * streams, 0);
    float *to_value = array(by_value, FLOATS, rows * streams, OUT);
    float *to_stats = array(stats, FLOATS, rows * streams, OUT);
    return UNLESS_FAILED(
        value_loss(now, rows, streams, &samples, counts, clip, weight, to_value, to_stats));
}

/* From the tuple (live, discrete, target, weight). */
static Samples replayed(PyObject *tuple, const Head *head) {
    Samples samples = {0};
    PyObject *live, *discrete, *target, *weight;
    if (PyErr_Occurred() || !PyArg_ParseTuple(tuple, "OOOO", &live, &discrete, &target, &weight))
        return samples;
    samples.live = array(live, FLAGS, head->rows, 0);
    samples.discrete = choices_of(discrete, head);
    samples.target = array(target, FLOATS, head->rows, 0);
    samples.weight = array(weight, FLOATS, head->rows, 0);
    return samples;
}

static PyObject *py_td_loss(PyObject *module, PyObject *args) {
    PyObject *output, *drawn, *by_raw, *stats;
    int huber;
    PARSE("OOpOO", &output, &drawn, &huber, &by_raw, &stats);
    Head head = head_of(output, 1);
    Samples samples = replayed(drawn, &head);
    float *to_raw = array(by_raw, FLOATS, head.rows * head.width, OUT);
    float *to_stats = array(stats, FLOATS, 3 * head.rows, OUT);
    return UNLESS_FAILED(td_loss(&head, &samples, huber, to_raw, to_stats));
}

static PyObject *py_soft_q_loss(PyObject *module, PyObject *args) {
    PyObject *output, *drawn, *q, *by_q, *stats;
    PARSE("OOOOO", &output, &drawn, &q, &by_q, &stats);
    Head head = head_of(output, 2);
    Samples samples = replayed(drawn, &head);
    Size size = 2 * head.rows * MAX(head.choices, 1);
    const float *values = array(q, FLOATS, size, 0);
    float *to_q = array(by_q, FLOATS, size, OUT);
    float *to_stats = array(stats, FLOATS, 2 * head.rows, OUT);
    return UNLESS_FAILED(soft_q_loss(&head, &samples, values, to_q, to_stats));
}

static PyObject *py_squash(PyObject *module, PyObject *args) {
    PyObject *output, *noise, *action, *entropy;
    PARSE("OOOO", &output, &noise, &action, &entropy);
    Head head = head_of(output, 2);
    const float *normal = array(noise, FLOATS, head.rows * head.continuous, 0);
    float *to_action = array(action, FLOATS, head.rows * head.continuous, OUT);
    float *to_entropy = array(entropy, FLOATS, 2 * head.rows, OUT);
    return UNLESS_FAILED((squash(&head, normal, to_action, to_entropy), 0));
}

static PyObject *py_soft_policy_loss(PyObject *module, PyObject *args) {
    PyObject *output, *live, *q, *entropy, *log_temperature, *by_q, *by_raw, *by_log, *stats;
    float share;
    PARSE("OOOOOfOOOO", &output, &live, &q, &entropy, &log_temperature, &share, &by_q, &by_raw,
          &by_log, &stats);
    Head head = head_of(output, 2);
    Size rows = head.rows, size = 2 * rows * MAX(head.choices, 1);
    Size parts = (head.continuous > 0) + head.branches;
    require(parts > 0, "the action has no part");
    const bool *counts = array(live, FLAGS, rows, 0);
    const float *values = array(q, FLOATS, size, 0), *drawn = array(entropy, FLOATS, 2 * rows, 0);
    const float *logs = array(log_temperature, FLOATS, parts, 0);
    float *to_q = array(by_q, FLOATS, size, OUT), *to_log = array(by_log, FLOATS, parts, OUT);
    float *to_raw = array(by_raw, FLOATS, rows * head.width, OUT);
    float *to_stats = array(stats, FLOATS, 3 * rows, OUT), *room = work(3 * head.width + 1);
    return UNLESS_FAILED(soft_policy_loss(&head, counts, values, drawn, logs, share, to_q, to_raw,
                                          to_log, to_stats, room));
}

static PyObject *py_squash_backward(PyObject *module, PyObject *args) {
    PyObject *output, *live, *noise, *action, *by_action, *by_raw;
    float temperature;
    PARSE("OOOOOfO", &output, &live, &noise, &action, &by_action, &temperature, &by_raw);
    Head head = head_of(output, 2);
    Size size = head.rows * head.continuous;
    const bool *counts = array(live, FLAGS, head.rows, 0);
    const float *normal = array(noise, FLOATS, size, 0), *drawn = array(action, FLOATS, size, 0);
    const float *slope = array(by_action, FLOATS, size, 0);
    float *to_raw = array(by_raw, FLOATS, head.rows * head.width, OUT);
    return UNLESS_FAILED(
        (squash_backward(&head, counts, normal, drawn, slope, temperature, to_raw), 0));
}

static Head even_head_of(PyObject *tuple) {
    Head head = head_of(tuple, 1);
    for (Size b = 0; b < head.branches; b++)
        require(head.sizes[b] == head.sizes[0], "the branches differ in size");
    return head;
}

static PyObject *py_epsilon_greedy(PyObject *module, PyObject *args) {
    PyObject *output, *explores, *uniform, *chosen;
    PARSE("OOOO", &output, &explores, &uniform, &chosen);
    Head head = even_head_of(output);
    const bool *at_random = array(explores, FLAGS, head.rows, 0);
    const float *noise = array(uniform, FLOATS, head.rows * head.choices, 0);
    int64_t *to = array(chosen, INTEGERS, head.rows * head.branches, OUT);
    return UNLESS_FAILED((epsilon_greedy(&head, at_random, noise, to), 0));
}

static PyObject *py_softmax_draw(PyObject *module, PyObject *args) {
    PyObject *output, *gumbel, *chosen, *log_prob;
    PARSE("OOOO", &output, &gumbel, &chosen, &log_prob);
    Head head = even_head_of(output);
    const float *noise = array(gumbel, FLOATS, head.rows * head.choices, 0);
    int64_t *to = array(chosen, INTEGERS, head.rows * head.branches, OUT);
    float *to_log_prob = array(log_prob, FLOATS, head.rows * head.branches, OUT);
    float *room = work(2 * head.choices);
    return UNLESS_FAILED((softmax_draw(&head, noise, to, to_log_prob, room), 0));
}

static PyObject *py_normalize(PyObject *module, PyObject *args) {
    PyObject *x, *scale, *center, *limit, *y;
    int squashes;
    PARSE("OOOOpO", &x, &scale, &center, &limit, &squashes, &y);
    Size rows, size;
    const float *from = matrix(x, &rows, &size, 0), *scales = array(scale, FLOATS, size, 0);
    const float *centers = array(center, FLOATS, size, 0), *limits = array(limit, FLOATS, size, 0);
    float *to = array(y, FLOATS, rows * size, OUT);
    return UNLESS_FAILED((normalize(from, rows, size, scales, centers, limits, squashes, to), 0));
}

#define FUNCTION(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef functions[] = {
    FUNCTION(use),
    FUNCTION(forward),
    FUNCTION(backward),
    FUNCTION(normed_size),
    FUNCTION(normed_forward),
    FUNCTION(normed_backward),
    FUNCTION(convolve),
    FUNCTION(convolve_backward),
    FUNCTION(adam),
    FUNCTION(policy_loss),
    FUNCTION(value_loss),
    FUNCTION(td_loss),
    FUNCTION(soft_q_loss),
    FUNCTION(squash),
    FUNCTION(soft_policy_loss),
    FUNCTION(squash_backward),
    FUNCTION(epsilon_greedy),
    FUNCTION(softmax_draw),
    FUNCTION(normalize),
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, -1, functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, PANEL) || PyModule_AddIntMacro(module, ALIGNMENT) ||
                   PyModule_AddIntMacro(module, MOST_LAYERS) ||
                   PyModule_AddIntMacro(module, SOURCES_CRC)))
        Py_CLEAR(module);
    return module;
}

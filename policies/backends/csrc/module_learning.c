/* The module's functions for learning. _kernels.pyi describes them. */
#include "arrays.h"

/* From the tuple ((weights, mean, square, steps, skipped), gradient, lr, weight_decay, max_norm,
   epsilon). */
static Adam adam_of(PyObject *tuple) {
    Adam adam = {0};
    PyObject *weights, *mean, *square, *steps, *skipped, *gradient;
    if (PyErr_Occurred() ||
        !PyArg_ParseTuple(tuple, "(OOOOO)Odddf", &weights, &mean, &square, &steps, &skipped,
                          &gradient, &adam.lr, &adam.weight_decay, &adam.max_norm,
                          &adam.step.epsilon))
        return adam;
    adam.step.weights = array(weights, FLOATS, ANY, OUT);
    adam.count = length(0);
    adam.step.mean = array(mean, FLOATS, adam.count, OUT);
    adam.step.square = array(square, FLOATS, adam.count, OUT);
    adam.step.gradient = array(gradient, FLOATS, adam.count, 0);
    adam.steps = array(steps, FLOATS, 1, OUT);
    adam.skipped = array(skipped, FLOATS, 1, OUT);
    return adam;
}

static PyObject *py_adam(PyObject *module, PyObject *args) {
    PyObject *given;
    double loss;
    int threads;
    PARSE("Odi", &given, &loss, &threads);
    Adam adam = adam_of(given);
    return UNLESS_FAILED(adam_step(&adam, loss, threads));
}

/* An entry of a dict, or None. */
static PyObject *field(PyObject *fields, const char *name) {
    PyObject *found = PyErr_Occurred() ? NULL : PyDict_GetItemString(fields, name);
    return found ? found : Py_None;
}

static double number(PyObject *fields, const char *name) {
    return PyErr_Occurred() ? 0 : PyFloat_AsDouble(field(fields, name));
}

static float *floats(PyObject *fields, const char *name, Size count, int flags) {
    return array(field(fields, name), FLOATS, count, flags);
}

/* The fields that only some kinds of term have. `size` counts the rows of the whole stack. */
static Size read_own_fields(Term *term, PyObject *fields, Size size) {
    Samples *samples = &term->samples;
    const Head *head = &term->head;
    const Size dims = head->continuous;
    if (term->kind != VALUE && term->kind != SOFT_POLICY) {
        samples->discrete = choices_of(field(fields, "discrete"), head, size);
        term->each = floats(fields, "each", size, OUT);
    }
    switch (term->kind) {
        case POLICY:
            samples->continuous = floats(fields, "continuous", size * dims, 0);
            samples->log_prob = floats(fields, "log_prob", size * (dims + head->branches), 0);
            samples->advantage = floats(fields, "advantage", size, 0);
            term->learned = floats(fields, "learned", dims, 0);
            term->by_learned = floats(fields, "by_learned", dims, OUT);
            term->clip = number(fields, "clip");
            term->clip_each_part = number(fields, "clip_each_part");
            term->entropy_weight = number(fields, "entropy_weight");
            return 5;
        case VALUE:
            samples->target = floats(fields, "target", size * head->width, 0);
            samples->value = floats(fields, "value", size * head->width, 0);
            term->active = floats(fields, "active", head->width, 0);
            term->clip = number(fields, "clip");
            term->value_weight = number(fields, "value_weight");
            return head->width;
        case TD:
        case SOFT_Q:
            samples->target = floats(fields, "target", size, 0);
            samples->weight = floats(fields, "weight", size, 0);
            term->huber = term->kind == TD && number(fields, "huber");
            return term->kind == TD ? 3 : 2;
        default: break;
    }
    const Size parts = (dims > 0) + head->branches;
    require(parts > 0 && head->width == head->choices + 2 * dims, "the head does not fit SAC");
    term->critics[0] = network_of(field(fields, "first"), number(fields, "critics_tanh"), 0);
    term->critics[1] = network_of(field(fields, "second"), number(fields, "critics_tanh"), 0);
    const Size inputs = term->critics[0].width[0];
    for (const Network *critic = term->critics; critic < term->critics + 2; critic++)
        require(critic->width[0] == inputs && inputs >= dims &&
                    critic->width[critic->layers] == MAX(head->choices, 1),
                "a critic does not fit the policy");
    term->critic_inputs = floats(fields, "critic_inputs", size * inputs, 0);
    samples->noise = floats(fields, "noise", size * dims, 0);
    term->learned = floats(fields, "learned", parts, 0);
    term->by_learned = floats(fields, "by_learned", parts, OUT);
    term->entropy_share = number(fields, "entropy_share");
    return 4;
}

static void read_term(Term *term, PyObject *fields, Size minibatches) {
    require(PyErr_Occurred() || PyDict_Check(fields), "a term must be a dict");
    double kind = number(fields, "kind");
    require(kind >= POLICY && kind <= SOFT_POLICY, "there is no such kind of term");
    term->kind = kind;
    const Network *net = &term->network;
    term->network = network_of(field(fields, "layers"), number(fields, "tanh"), 0);
    term->gradient = gradient_of(field(fields, "by_layers"), net);
    Size size, inputs;
    term->features = matrix(field(fields, "features"), &size, &inputs, 0);
    require(inputs == net->width[0], "the input does not fit the first layer");
    require(size > 0 && size % minibatches == 0, "the rows do not make whole minibatches");
    term->by_features = floats(fields, "by_features", size * inputs, OUT | OPTIONAL);
    term->head = head_like(field(fields, "sizes"), size / minibatches, net->width[net->layers],
                           term->kind == SOFT_POLICY ? 2 : 1);
    term->head.mask = array(field(fields, "mask"), FLAGS, size * term->head.choices, OPTIONAL);
    term->samples.live = array(field(fields, "live"), FLAGS, size, 0);
    if (PyErr_Occurred()) return;
    Size statistics = read_own_fields(term, fields, size);
    term->sums = array(field(fields, "sums"), DOUBLES, statistics, OUT);
}

static PyObject *py_steps(PyObject *module, PyObject *args) {
    PyObject *given, *optimizer;
    Size minibatches;
    int threads;
    PARSE("O!nOi", &PyList_Type, &given, &minibatches, &optimizer, &threads);
    const Size count = PyList_Size(given);
    require(count > 0 && minibatches > 0, "there is nothing to learn from");
    Adam adam = optimizer == Py_None ? (Adam){0} : adam_of(optimizer);
    Term *terms = PyErr_Occurred() ? NULL : PyMem_Calloc(count, sizeof(Term));
    if (!PyErr_Occurred()) has_memory(terms);
    for (Size index = 0; index < count && !PyErr_Occurred(); index++)
        read_term(&terms[index], PyList_GetItem(given, index), minibatches);

    double result = 0;
    for (Size minibatch = 0; minibatch < minibatches && !PyErr_Occurred(); minibatch++) {
        double loss = minibatch_gradient(terms, count, minibatch, threads);
        for (Size index = 0; index < count; index++) has_memory(!terms[index].lacked_memory);
        if (!PyErr_Occurred()) result += adam.steps ? adam_step(&adam, loss, threads) : loss;
    }
    PyMem_Free(terms);
    return finish(result);
}

/* From the tuple (count, mean, variance, scale, center, held, floor). */
static Moments moments_of(PyObject *tuple, Size size) {
    Moments m = {.size = size};
    PyObject *count, *mean, *variance, *scale, *center, *held;
    if (PyErr_Occurred() || !PyArg_ParseTuple(tuple, "OOOOOOd", &count, &mean, &variance, &scale,
                                              &center, &held, &m.floor))
        return m;
    m.count = array(count, DOUBLES, 1, OUT);
    m.mean = array(mean, DOUBLES, size, OUT);
    m.variance = array(variance, DOUBLES, size, OUT);
    m.scale = array(scale, FLOATS, size, OUT);
    m.center = array(center, FLOATS, size, OUT);
    m.held = array(held, FLAGS, size, OPTIONAL);
    return m;
}

/* From the tuple (count, squares, unit). */
static RewardScale reward_scale_of(PyObject *tuple) {
    PyObject *count, *squares, *unit;
    if (PyErr_Occurred() || !PyArg_ParseTuple(tuple, "OOO", &count, &squares, &unit))
        return (RewardScale){0};
    return (RewardScale){array(count, DOUBLES, 1, OUT), array(squares, DOUBLES, 1, OUT),
                         array(unit, FLOATS, 1, OUT)};
}

/* From the tuple (reward, terminated, live, gamma). */
static Outcome outcome_of(PyObject *tuple) {
    Outcome outcome = {0};
    PyObject *reward, *terminated, *live;
    if (PyErr_Occurred() ||
        !PyArg_ParseTuple(tuple, "OOOf", &reward, &terminated, &live, &outcome.gamma))
        return outcome;
    outcome.reward = matrix(reward, &outcome.steps, &outcome.columns, 0);
    require(outcome.steps > 0, "there are no rows");
    outcome.terminated = array(terminated, FLAGS, outcome.steps * outcome.columns, 0);
    outcome.live = array(live, FLAGS, outcome.steps * outcome.columns, 0);
    return outcome;
}

static PyObject *py_pool_moments(PyObject *module, PyObject *args) {
    PyObject *given, *x, *counts;
    PARSE("OOO", &given, &x, &counts);
    Size rows, size;
    const float *from = matrix(x, &rows, &size, 0);
    Moments moments = moments_of(given, size);
    const bool *counted = array(counts, FLAGS, rows, 0);
    double *room = (double *)work(4 * size);
    return UNLESS_FAILED((pool_moments(&moments, from, counted, rows, room), 0));
}

static PyObject *py_follow_rewards(PyObject *module, PyObject *args) {
    PyObject *given, *rows;
    PARSE("OO", &given, &rows);
    RewardScale scale = reward_scale_of(given);
    Outcome outcome = outcome_of(rows);
    Size size = outcome.steps * outcome.columns;
    return UNLESS_FAILED(follow_rewards(&scale, outcome.reward, outcome.live, size));
}

static PyObject *py_n_step(PyObject *module, PyObject *args) {
    PyObject *rows, *total, *discount, *end;
    float unit;
    PARSE("OfOOO", &rows, &unit, &total, &discount, &end);
    Outcome outcome = outcome_of(rows);
    float *to_total = array(total, FLOATS, outcome.columns, OUT);
    float *to_discount = array(discount, FLOATS, outcome.columns, OUT);
    int64_t *to_end = array(end, INTEGERS, outcome.columns, OUT);
    return UNLESS_FAILED((n_step(&outcome, unit, to_total, to_discount, to_end), 0));
}

static PyObject *py_best_values(PyObject *module, PyObject *args) {
    PyObject *output, *choosing, *value;
    PARSE("OOO", &output, &choosing, &value);
    Head head = head_of(output, 1), chooser = head;
    chooser.raw = array(choosing, FLOATS, head.rows * head.width, 0);
    float *to = array(value, FLOATS, head.rows, OUT);
    return UNLESS_FAILED((best_values(&head, &chooser, to), 0));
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

static PyObject *py_soft_values(PyObject *module, PyObject *args) {
    PyObject *output, *q, *entropy, *log_temperature, *expected, *bonus;
    PARSE("OOOOOO", &output, &q, &entropy, &log_temperature, &expected, &bonus);
    Head head = head_of(output, 2);
    const float *values = array(q, FLOATS, 2 * head.rows * MAX(head.choices, 1), 0);
    const float *drawn = array(entropy, FLOATS, 2 * head.rows, 0);
    const float *logs = array(log_temperature, FLOATS, (head.continuous > 0) + head.branches, 0);
    float *to_expected = array(expected, FLOATS, head.rows, OUT);
    float *to_bonus = array(bonus, FLOATS, head.rows, OUT), *room = work(5 * head.width + 2);
    return UNLESS_FAILED((soft_values(&head, values, drawn, logs, to_expected, to_bonus, room), 0));
}

static PyObject *py_log_probs(PyObject *module, PyObject *args) {
    PyObject *output, *log_std, *live, *continuous, *discrete, *before, *log_prob, *ratio;
    PARSE("OOOOOOOO", &output, &log_std, &live, &continuous, &discrete, &before, &log_prob, &ratio);
    Head head = head_of(output, 1);
    const Size rows = head.rows, dims = head.continuous, size = rows * (dims + head.branches);
    const float *logs = array(log_std, FLOATS, dims, 0);
    Samples samples = {.live = array(live, FLAGS, rows, 0)};
    samples.continuous = array(continuous, FLOATS, rows * dims, 0);
    samples.discrete = choices_of(discrete, &head, rows);
    samples.log_prob = array(before, FLOATS, size, 0);
    float *to_log_prob = array(log_prob, FLOATS, size, OUT);
    float *to_ratio = array(ratio, FLOATS, rows, OUT), *room = work(2 * head.width);
    return UNLESS_FAILED((log_probs(&head, logs, &samples, to_log_prob, to_ratio, room), 0));
}

static PyObject *py_estimate(PyObject *module, PyObject *args) {
    PyObject *rows, *rewards, *returns, *weight, *bias, *ratio, *value, *advantage, *target;
    int vtrace, scales, centers, standardizes, popart;
    float lam;
    PARSE("O(fppppp)(OOOO)OOOO", &rows, &lam, &vtrace, &scales, &centers, &standardizes, &popart,
          &rewards, &returns, &weight, &bias, &ratio, &value, &advantage, &target);
    Estimator how = {lam, vtrace, scales, centers, standardizes, popart};
    Outcome outcome = outcome_of(rows);
    ValueScale critic = {reward_scale_of(rewards), moments_of(returns, 1)};
    Size outputs, size = outcome.steps * outcome.columns;
    critic.weight = matrix(weight, &outputs, &critic.inputs, OUT);
    require(outputs == 1, "the critic must have one stream");
    critic.bias = array(bias, FLOATS, 1, OUT);
    const float *ratios = array(ratio, FLOATS, size, 0);
    float *values = array(value, FLOATS, size + outcome.columns, OUT);
    float *to_advantage = array(advantage, FLOATS, size, OUT);
    float *to_target = array(target, FLOATS, size, OUT);
    return UNLESS_FAILED(estimate(&outcome, &how, &critic, ratios, values, to_advantage, to_target));
}

PyMethodDef learning_functions[] = {
    FUNCTION(adam),
    FUNCTION(steps),
    FUNCTION(pool_moments),
    FUNCTION(follow_rewards),
    FUNCTION(n_step),
    FUNCTION(best_values),
    FUNCTION(squash),
    FUNCTION(soft_values),
    FUNCTION(log_probs),
    FUNCTION(estimate),
    {NULL},
};

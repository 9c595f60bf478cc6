/* The Python functions for sets of items. They share out the chunks of sets.h among threads.

A fixed number of tasks each sum their own gradient, so no result depends on the threads.
*/
#include "arrays.h"
#include "sets.h"

enum { MOST_TASKS = 16, TASK_ROWS = 8 * CHUNK_ROWS /* or more, to be worth a thread */ };

typedef struct {
    Sets sets;
    ChunkPass *pass;
    Size at_once, chunks, tasks;
    Size packed_size, work_size; /* of all layers, and of a thread */
    float *saved, *work, *gradients;
} Job;

static const SetPasses *passes(void) {
#ifdef __x86_64__
    if (instructions == &avx512) return &avx512_sets;
    if (instructions == &avx2) return &avx2_sets;
#endif
    return &portable_sets;
}

static Size sets_at_once(Size items) { return MAX(CHUNK_ROWS / MAX(items, 1), 1); }

static Size saved_by_chunk(Size items, Size features) {
    return whole_vectors(sets_at_once(items) * items * (SAVED_WIDTH + features));
}

static Size saved_by_all(Size count, Size items, Size features) {
    return parts(count, sets_at_once(items)) * saved_by_chunk(items, features) + ALIGNMENT;
}

static void run_chunks(void *given, Size task, int thread) {
    const Job *job = given;
    Chunk chunk = {.work = job->work + thread * (job->work_size + job->sets.saved_size)};
    if (job->gradients) {
        chunk.gradient = job->gradients + task * job->packed_size;
        memset(chunk.gradient, 0, job->packed_size * sizeof(float));
    }
    const Size end = (task + 1) * job->chunks / job->tasks;
    for (Size index = task * job->chunks / job->tasks; index < end; index++) {
        chunk.first = index * job->at_once;
        chunk.end = MIN(chunk.first + job->at_once, job->sets.count);
        chunk.saved = job->saved ? aligned(job->saved) + index * job->sets.saved_size
                                 : chunk.work + job->work_size;
        job->pass(&job->sets, &chunk);
    }
}

static void pack(const Linear *layer, float *packed) {
    float *to = packed + layer->at, *bias = to + layer->inputs * layer->columns;
    if (layer->columns > layer->outputs)
        memset(to, 0, (layer->inputs + 1) * layer->columns * sizeof(float));
    instructions->transpose(layer->weight, layer->inputs, layer->outputs, layer->inputs, to,
                            layer->columns);
    memcpy(bias, layer->bias, layer->outputs * sizeof(float));
}

static void unpack(const float *packed, const Linear *layer) {
    const float *from = packed + layer->at, *bias = from + layer->inputs * layer->columns;
    instructions->transpose(from, layer->columns, layer->inputs, layer->outputs, layer->weight,
                            layer->inputs);
    memcpy(layer->bias, bias, layer->outputs * sizeof(float));
}

/* Unless an argument was wrong. A backward pass has the layers' `gradient` to write. */
static PyObject *run(Job *job, ChunkPass *pass, const Linear *gradient, int threads) {
    if (PyErr_Occurred()) return NULL;
    Sets *sets = &job->sets;
    job->pass = pass;
    job->at_once = sets_at_once(sets->items);
    job->chunks = parts(sets->count, job->at_once);
    job->tasks = MAX(MIN(MIN(sets->count * sets->items / TASK_ROWS, MOST_TASKS), job->chunks), 1);
    const Linear *last = sets->layers + sets->linears - 1;
    job->packed_size = last->at + (last->inputs + 1) * last->columns;
    job->work_size = job->at_once * sets->items * (DELTAS_WIDTH + last->columns);
    if (sets->whole) /* for one head's attention */
        job->work_size += (HEAD_WIDTH + 2 * sets->items) * whole_vectors(sets->items);

    const Size copies = 1 + (gradient ? job->tasks : 0);
    float *packed = scratch(copies * job->packed_size +
                            thread_slots(threads) * (job->work_size + job->sets.saved_size));
    if (!has_memory(packed)) return NULL;
    for (int index = 0; index < sets->linears; index++) pack(sets->layers + index, packed);
    sets->packed = packed;
    job->gradients = gradient ? packed + job->packed_size : NULL;
    job->work = packed + copies * job->packed_size;
    run_tasks(run_chunks, job, job->tasks, threads);
    if (!gradient) return finish(0);

    float *restrict sum = job->gradients;
    for (Size task = 1; task < job->tasks; task++)
        for (Size at = 0; at < job->packed_size; at++) sum[at] += sum[task * job->packed_size + at];
    for (int index = 0; index < sets->linears; index++) unpack(sum, gradient + index);
    return finish(0);
}

/* From a tuple of each weight and bias in turn, which must have the sizes in `layers`. */
static void read_layers(PyObject *tensors, int count, Linear *layers, int flags) {
    require(PyErr_Occurred() || PyTuple_Size(tensors) == 2 * count, "wrong number of layers");
    for (Size index = 0, at = 0; !PyErr_Occurred() && index < count; index++) {
        Linear *layer = layers + index;
        Size weights = layer->inputs * layer->outputs;
        layer->weight = array(PyTuple_GetItem(tensors, 2 * index), FLOATS, weights, flags);
        require(length(0) == layer->outputs, "a layer does not fit");
        layer->bias = array(PyTuple_GetItem(tensors, 2 * index + 1), FLOATS, layer->outputs, flags);
        layer->columns = whole_vectors(layer->outputs);
        layer->at = at;
        at += (layer->inputs + 1) * layer->columns;
    }
}

static void read_gradient(PyObject *tensors, const Sets *sets, Linear *gradient) {
    memcpy(gradient, sets->layers, sizeof sets->layers);
    read_layers(tensors, sets->linears, gradient, OUT);
}

/* An array [count][items][entries], which gives the first two to `sets`. */
static float *read_sets(PyObject *object, Sets *sets, Size *entries, int flags) {
    float *data = array(object, FLOATS, ANY, flags);
    sets->count = length(0);
    sets->items = length(1);
    *entries = length(2);
    require(sets->items > 0 && *entries > 0 && length(3) == 1, "expected [sets][items][entries]");
    return data;
}

/* From the tuple (memory, stride). The items' features are often some columns of a wider matrix. */
static float *read_strided(PyObject *tuple, Sets *sets, int flags) {
    PyObject *memory;
    if (PyErr_Occurred() || !PyArg_ParseTuple(tuple, "On", &memory, &sets->stride)) return NULL;
    const Size width = sets->items * ITEM_SIZE;
    require(sets->stride >= width && sets->stride <= INT32_MAX, "the stride does not fit");
    return array(memory, FLOATS, sets->count ? (sets->count - 1) * sets->stride + width : 0, flags);
}

/* From the tuple (layers, prepared, shift, saved), and the outputs or the gradients by them. */
static void read_encoder(PyObject *tuple, PyObject *whole, PyObject *each, bool forward, Job *job) {
    PyObject *layers, *rows, *shift, *saved;
    if (!PyArg_ParseTuple(tuple, "OOOO", &layers, &rows, &shift, &saved)) return;
    Sets *sets = &job->sets;
    Size entries;
    sets->rows = read_sets(rows, sets, &entries, 0);
    sets->shift = array(shift, FLOATS, sets->count * SET_WIDTH, OPTIONAL);
    const Size features = entries - 1;
    sets->linears = SET_LINEARS;
    sets->layers[EMBED] = (Linear){features, SET_WIDTH};
    sets->layers[MIX] = (Linear){SET_WIDTH, SET_WIDTH};
    for (int layer = 0; layer < SET_LAYERS; layer++) {
        sets->layers[QKV + 3 * layer] = (Linear){SET_WIDTH, 3 * SET_WIDTH};
        sets->layers[HIDDEN + 3 * layer] = (Linear){2 * SET_WIDTH, SET_WIDTH};
        sets->layers[OUT_OF_HIDDEN + 3 * layer] = (Linear){SET_WIDTH, SET_WIDTH};
    }
    read_layers(layers, SET_LINEARS, sets->layers, 0);
    sets->saved_size = saved_by_chunk(sets->items, features);
    job->saved = array(saved, FLOATS, saved_by_all(sets->count, sets->items, features),
                       forward ? OUT | OPTIONAL : 0);
    sets->whole = array(whole, FLOATS, sets->count * WHOLE_SIZE, forward ? OUT : 0);
    sets->each = read_strided(each, sets, forward ? OUT : 0);
}

/* From the tuple (layers, items, query), and the scores or the gradient by them. */
static void read_scorer(PyObject *tuple, PyObject *scores, bool forward, Job *job) {
    PyObject *layers, *rows, *shift;
    if (!PyArg_ParseTuple(tuple, "OOO", &layers, &rows, &shift)) return;
    Sets *sets = &job->sets;
    Size outputs;
    sets->each = read_sets(scores, sets, &outputs, forward ? OUT : 0);
    sets->rows = read_strided(rows, sets, 0);
    sets->shift = array(shift, FLOATS, sets->count * SET_WIDTH, 0);
    sets->linears = SCORING_LINEARS;
    sets->layers[KEY] = (Linear){ITEM_SIZE, SET_WIDTH};
    sets->layers[SCORE] = (Linear){SET_WIDTH, outputs};
    read_layers(layers, SCORING_LINEARS, sets->layers, 0);
}

/* `SetEncoder.forward`. An item is present if it is `flagged`, or with `unless_zero` is not 0. */
static PyObject *py_prepare_items(PyObject *module, PyObject *args) {
    PyObject *statistics, *items, *flagged, *prepared;
    int unless_zero;
    PARSE("OOOpO", &statistics, &items, &flagged, &unless_zero, &prepared);
    Sets sets;
    Size size;
    const float *x = read_sets(items, &sets, &size, 0);
    const Size rows = sets.count * sets.items;
    const bool *flags = array(flagged, FLAGS, rows, OPTIONAL);
    const Standardizer by = standardizer_of(statistics, size);
    float *y = array(prepared, FLOATS, rows * (size + 1), OUT);
    if (PyErr_Occurred()) return NULL;
    for (Size row = 0; row < rows; row++, x += size, y += size + 1) {
        bool present = flags && flags[row];
        for (Size k = 0; unless_zero && !present && k < size; k++) present = x[k] != 0;
        for (Size k = 0; k < size; k++) {
            float standard = (x[k] - by.center[k]) * by.scale[k];
            y[k] = present ? limited(standard, by.limit[k], by.squashes) : 0;
        }
        y[size] = present;
    }
    return finish(0);
}

static PyObject *py_attended_size(PyObject *module, PyObject *args) {
    Size count, items, features;
    PARSE("nnn", &count, &items, &features);
    return PyLong_FromSsize_t(saved_by_all(count, items, features));
}

static PyObject *py_attend(PyObject *module, PyObject *args) {
    PyObject *encoder, *whole, *each;
    int threads;
    PARSE("OOOi", &encoder, &whole, &each, &threads);
    Job job = {0};
    read_encoder(encoder, whole, each, true, &job);
    return run(&job, passes()->attend, NULL, threads);
}

static PyObject *py_attend_backward(PyObject *module, PyObject *args) {
    PyObject *encoder, *whole, *each, *by_layers, *by_shift;
    int threads;
    PARSE("OOOOOi", &encoder, &whole, &each, &by_layers, &by_shift, &threads);
    Job job = {0};
    Linear gradient[SET_LINEARS];
    read_encoder(encoder, whole, each, false, &job);
    read_gradient(by_layers, &job.sets, gradient);
    job.sets.by_shift = array(by_shift, FLOATS, job.sets.count * SET_WIDTH, OUT | OPTIONAL);
    return run(&job, passes()->attend_backward, gradient, threads);
}

static PyObject *py_score_items(PyObject *module, PyObject *args) {
    PyObject *scorer, *scores;
    int threads;
    PARSE("OOi", &scorer, &scores, &threads);
    Job job = {0};
    read_scorer(scorer, scores, true, &job);
    return run(&job, passes()->score, NULL, threads);
}

static PyObject *py_score_items_backward(PyObject *module, PyObject *args) {
    PyObject *scorer, *scores, *by_layers, *by_items, *by_query;
    int threads;
    PARSE("OOOOOi", &scorer, &scores, &by_layers, &by_items, &by_query, &threads);
    Job job = {0};
    Sets *sets = &job.sets;
    Linear gradient[SET_LINEARS];
    read_scorer(scorer, scores, false, &job);
    read_gradient(by_layers, sets, gradient);
    sets->by_rows = array(by_items, FLOATS, sets->count * sets->items * ITEM_SIZE, OUT);
    sets->by_shift = array(by_query, FLOATS, sets->count * SET_WIDTH, OUT);
    return run(&job, passes()->score_backward, gradient, threads);
}

PyMethodDef set_functions[] = {
    FUNCTION(prepare_items),
    FUNCTION(attended_size),
    FUNCTION(attend),
    FUNCTION(attend_backward),
    FUNCTION(score_items),
    FUNCTION(score_items_backward),
    {NULL},
};

/* The gradient of a minibatch, term by term.

A block of rows goes through a term's network, its loss and the backward pass while it is in the
cache. Threads share either the terms or each pass, and both ways give the same bits.
*/
#include <string.h>

#include "kernels.h"

enum { BLOCK = 4 * PANEL };

#define FROM(pointer, offset) ((pointer) ? (pointer) + (offset) : NULL)

/* The `rows` from `first` on, counted over the whole stack. */
static Block block_of(const Term *term, Size first, Size rows) {
    const Head *head = &term->head;
    const Samples *all = &term->samples;
    const Size dims = head->continuous, streams = term->kind == VALUE ? head->width : 1;
    Block block = {.head = *head, .each = FROM(term->each, first)};
    block.head.rows = rows;
    block.head.mask = FROM(head->mask, first * head->choices);
    block.samples = (Samples){
        .live = all->live + first,
        .continuous = FROM(all->continuous, first * dims),
        .discrete = FROM(all->discrete, first * head->branches),
        .target = FROM(all->target, first * streams),
        .weight = FROM(all->weight, first),
        .advantage = FROM(all->advantage, first),
        .log_prob = FROM(all->log_prob, first * (dims + head->branches)),
        .value = FROM(all->value, first * streams),
        .noise = FROM(all->noise, first * dims),
    };
    return block;
}

static Size soft_policy_room(const Term *term, Size rows) {
    const Network *one = &term->critics[0], *two = &term->critics[1];
    Size by_row = 2 * one->width[0] + 4 * one->width[one->layers] + 2 * term->head.continuous + 2;
    return saved_size(one, rows) + saved_size(two, rows) + rows * by_row;
}

/* The critics value the policy's own action, and pass their gradient back to it. */
static double soft_policy(Term *term, const Block *block, Size first, float *room, int threads) {
    const Network *critics = term->critics;
    const Size rows = block->head.rows, dims = block->head.continuous;
    const Size inputs = critics[0].width[0], size = rows * critics[0].width[critics[0].layers];
    float *x = carve(&room, rows * inputs), *by_x = carve(&room, rows * inputs);
    float *q = carve(&room, 2 * size), *by_q = carve(&room, 2 * size);
    float *action = carve(&room, rows * dims), *by_action = carve(&room, rows * dims);
    float *entropy = carve(&room, 2 * rows), *saved[2];

    squash(&block->head, block->samples.noise, action, entropy);
    memcpy(x, term->critic_inputs + first * inputs, rows * inputs * sizeof(float));
    for (Size row = 0; row < rows; row++)
        for (Size d = 0; d < dims; d++) x[(row + 1) * inputs - dims + d] = action[row * dims + d];
    for (int c = 0; c < 2; c++) {
        saved[c] = carve(&room, saved_size(&critics[c], rows));
        term->lacked_memory |= !dense_forward(&critics[c], x, rows, q + c * size, saved[c], threads);
    }
    double loss = soft_policy_loss(term, block, q, entropy, by_q, room);
    if (!dims) return loss;

    memset(by_action, 0, rows * dims * sizeof(float));
    for (int c = 0; c < 2; c++) {
        term->lacked_memory |=
            !dense_backward(&critics[c], saved[c], by_q + c * size, rows, NULL, false, by_x, threads);
        for (Size row = 0; row < rows; row++)
            for (Size d = 0; d < dims; d++)
                by_action[row * dims + d] += by_x[(row + 1) * inputs - dims + d];
    }
    squash_backward(term, block, action, by_action);
    return loss;
}

static double loss_of(Term *term, const Block *block, Size first, float *room, int threads) {
    switch (term->kind) {
        case POLICY: return policy_loss(term, block, room);
        case VALUE: return value_loss(term, block);
        case TD: return td_loss(term, block);
        case SOFT_Q: return soft_q_loss(term, block);
        default: return soft_policy(term, block, first, room, threads);
    }
}

static void term_gradient(Term *term, Size minibatch, int threads) {
    const Network *net = &term->network;
    const Head *head = &term->head;
    const Size start = minibatch * head->rows, most = MIN(head->rows, BLOCK), inputs = net->width[0];
    Size needed = saved_size(net, most) + (2 * most + 5) * head->width + 2, live = 0;
    if (term->kind == SOFT_POLICY) needed += soft_policy_room(term, most);
    float *room = outer_scratch(needed);
    if ((term->lacked_memory |= !room)) return;
    float *saved = carve(&room, saved_size(net, most));
    float *raw = carve(&room, most * head->width), *by_raw = carve(&room, most * head->width);

    for (Size row = 0; row < head->rows; row++) live += term->samples.live[start + row];
    Size learned = term->kind == POLICY ? head->continuous : (head->continuous > 0) + head->branches;
    if (term->by_learned) memset(term->by_learned, 0, learned * sizeof(float));
    double loss = 0;
    for (Size done = 0; done < head->rows; done += BLOCK) {
        const Size first = start + done, rows = MIN(head->rows - done, BLOCK);
        Block block = block_of(term, first, rows);
        block.head.raw = raw, block.by_raw = by_raw, block.share = 1.0f / MAX(live, 1);
        dense_forward(net, term->features + first * inputs, rows, raw, saved, threads);
        loss += loss_of(term, &block, first, room, threads);
        if (!dense_backward(net, saved, by_raw, rows, &term->gradient, done > 0,
                            FROM(term->by_features, first * inputs), threads))
            term->lacked_memory = true;
    }
    term->loss = loss;
}

typedef struct {
    Term *terms;
    Size minibatch;
} Job;

static void whole_term(void *given, Size index, int thread) {
    const Job *job = given;
    term_gradient(&job->terms[index], job->minibatch, 1);
}

double minibatch_gradient(Term *terms, Size count, Size minibatch, int threads) {
    Job job = {terms, minibatch};
    if (useful_threads(&terms->network, MIN(terms->head.rows, BLOCK), threads) > count)
        for (Size index = 0; index < count; index++) term_gradient(&terms[index], minibatch, threads);
    else
        run_tasks(whole_term, &job, count, threads);
    double loss = 0;
    for (Size index = 0; index < count; index++) loss += terms[index].loss;
    return loss;
}

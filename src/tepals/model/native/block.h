// A pass through decoder blocks, each as its BlockSpec (families/block_spec.py) describes it.
#pragma once
#include "attention.h"
#include "mlp.h"

// RMSNorm over each `width` numbers. With no gain there is none.
typedef struct {
    const float *gain;
    long width;
} Norm;

typedef struct {
    const float *frequencies;
    long pairs;  // of each head's numbers that are rotated. 0 is no RoPE
    float gain;
} Rope;

typedef struct {
    Matrix qkv, out, gate_up, down;  // the last two have no outputs if there is neither a dense MLP nor a shared expert
    Norm attention_in, query, key, attention_out, mlp_in, mlp_out;
    float epsilon, clip, residual_scale;
    Rope rope;
    Heads heads;
    Gating gating;
    Experts experts;  // with a count of 0 if there are none
} Block;

typedef struct {
    PageTables full, sliding;  // the second is for blocks with a sliding window
    long threads;
    const long *position_ids;  // by token
    float *hidden;             // [tokens, width], which the pass changes in place
    float *scratch;            // [tokens, scratch_width]
    long scratch_width;
} Pass;

_Static_assert(sizeof(Activations) <= GROUP * sizeof(float), "they must fit in a buffer for the floats");

// The floats that one token needs: four buffers of its widest activation, two of its hidden state, and RoPE's table.
static long scratch_width(const Block *block) {
    const Experts *experts = &block->experts;
    long widest = MAX(MAX(block->qkv.outputs, block->qkv.inputs), MAX(block->gate_up.outputs, experts->count));
    if (experts->count)
        widest = MAX(widest, experts->top_k * (MAX(experts->gate_up->outputs, block->qkv.inputs) + GROUP));
    return 4 * (widest + GROUP) + 2 * block->qkv.inputs + MAX_HEAD_SIZE;
}

static void normalize(Norm norm, float epsilon, const float *x, long count, float *normed) {
    for (const float *end = x + count; norm.gain && x < end; x += norm.width, normed += norm.width) {
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (long i = 0; i < norm.width; i++) squares += x[i] * x[i];
        const float shrink = 1 / sqrtf(squares / norm.width + epsilon);
#pragma omp simd
        for (long i = 0; i < norm.width; i++) normed[i] = norm.gain[i] * (x[i] * shrink);
    }
}

static void normalize_tokens(Norm norm, float epsilon, const float *hidden, long tokens, float *normed) {
    for (MY_PART(token, tokens))
        normalize(norm, epsilon, hidden + token * norm.width, norm.width, normed + token * norm.width);
    wait_for_team();
}

static void add_to_residual(const Block *block, Norm norm, float *branch, long tokens, float *hidden) {
    const long width = block->qkv.inputs;
    const float scale = block->residual_scale;
    for (MY_PART(token, tokens)) {
        normalize(norm, block->epsilon, branch + token * width, width, branch + token * width);
#pragma omp simd
        for (long i = token * width; i < (token + 1) * width; i++) hidden[i] += scale * branch[i];
    }
    wait_for_team();
}

static int is_same_rope(const Rope *a, const Rope *b) {
    if (a->pairs != b->pairs || a->gain != b->gain) return 0;
    return !a->pairs || !memcmp(a->frequencies, b->frequencies, a->pairs * sizeof(float));
}

// RoPE's table: each token's cosines, and then its sines.
static void tabulate(const Pass *pass, const Rope *rope, float *table) {
    for (MY_PART(token, pass->full.tokens))
        for (long i = 0; i < rope->pairs; i++) {
            const float angle = (float)pass->position_ids[token] * rope->frequencies[i];
            table[2 * token * rope->pairs + i] = cosf(angle) * rope->gain;
            table[(2 * token + 1) * rope->pairs + i] = sinf(angle) * rope->gain;
        }
    wait_for_team();
}

// Normalises, clips and rotates the queries and keys, as far as the block does, and caches the keys and values.
static void rotate_and_store(const Block *block, const PageTables *tables, const float *table, float *qkv) {
    const long size = block->heads.size, pairs = block->rope.pairs, stored = block->heads.key_heads * size;
    for (MY_PART(token, tables->tokens)) {
        float *queries = qkv + token * block->qkv.outputs, *keys = queries + block->heads.heads * size;
        normalize(block->query, block->epsilon, queries, keys - queries, queries);
        normalize(block->key, block->epsilon, keys, stored, keys);
        for (long i = 0; block->clip && i < block->qkv.outputs; i++)
            queries[i] = queries[i] > block->clip ? block->clip : MAX(-block->clip, queries[i]);
        const float *cosines = table + 2 * token * pairs, *sines = cosines + pairs;
        for (float *head = queries; head < keys + stored; head += size)
#pragma omp simd
            for (long i = 0; i < pairs; i++) {
                const float a = head[i], b = head[pairs + i];
                head[i] = a * cosines[i] - b * sines[i];
                head[pairs + i] = b * cosines[i] + a * sines[i];
            }
        store(&block->heads, tables->slots[token], keys, keys + stored);
    }
    wait_for_team();
}

static void run_blocks(const Block *blocks, long count, const Pass *pass) {
    const long tokens = pass->full.tokens, width = blocks->qkv.inputs;
    float *normed = pass->scratch, *branch = normed + tokens * width, *table = branch + tokens * width;
    float *rest = table + tokens * MAX_HEAD_SIZE;
    const long wide = tokens * ((pass->scratch_width - 2 * width - MAX_HEAD_SIZE) / 4);
    Scratch scratch = {rest, rest + wide, (Activations *)(rest + 2 * wide), (Choice *)(rest + 3 * wide)};
    for (const Block *block = blocks; block < blocks + count; block++) {
        const PageTables *tables = block->heads.window ? &pass->sliding : &pass->full;
        if (block == blocks || !is_same_rope(&block->rope, &block[-1].rope)) tabulate(pass, &block->rope, table);
        normalize_tokens(block->attention_in, block->epsilon, pass->hidden, tokens, normed);
        multiply(&block->qkv, (Rows){normed, scratch.groups}, tokens, scratch.out);
        rotate_and_store(block, tables, table, scratch.out);
        attend(&block->heads, tables, scratch.out, block->qkv.outputs, scratch.in);
        multiply(&block->out, (Rows){scratch.in, scratch.groups}, tokens, branch);
        add_to_residual(block, block->attention_out, branch, tokens, pass->hidden);

        normalize_tokens(block->mlp_in, block->epsilon, pass->hidden, tokens, normed);
        if (block->down.outputs) {
            run_dense(&block->gate_up, &block->down, &block->gating, normed, tokens, &scratch, branch);
        } else {
            for (MY_PART(token, tokens)) memset(branch + token * width, 0, width * sizeof(float));
        }
        if (block->experts.count) add_experts(&block->experts, &block->gating, normed, tokens, &scratch, branch);
        add_to_residual(block, block->mlp_out, branch, tokens, pass->hidden);
    }
}

// What Python calls: a pass through blocks of Llama's layout, and its kernels alone. bindings.py mirrors the types.
#include "attention.h"
#include "matrix.h"

typedef struct {
    Matrix qkv, out, gate_up, down;
    const float *attention_gain, *mlp_gain;
    float epsilon;
    Heads heads;
} Block;

typedef struct {
    PageTables tables;
    long threads;
    const long *position_ids;  // by token
    const float *frequencies;
    float rotary_gain;
    float *hidden;   // [tokens, width], which the pass changes in place
    float *scratch;  // [tokens, tepals_scratch_width]
} Pass;

// RMSNorm.
static void normalize(const float *hidden, long tokens, long width, const float *gain, float epsilon, float *normed) {
#pragma omp for
    for (long token = 0; token < tokens; token++) {
        const float *row = hidden + token * width;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (long i = 0; i < width; i++) squares += row[i] * row[i];
        const float shrink = 1 / sqrtf(squares / width + epsilon);
        for (long i = 0; i < width; i++) normed[token * width + i] = gain[i] * (row[i] * shrink);
    }
}

// RoPE's table: each token's cosines, and then its sines.
static void tabulate_turns(const Pass *pass, long size, float *turns) {
#pragma omp for
    for (long token = 0; token < pass->tables.tokens; token++)
        for (long i = 0; i < size / 2; i++) {
            const float angle = (float)pass->position_ids[token] * pass->frequencies[i];
            turns[token * size + i] = cosf(angle) * pass->rotary_gain;
            turns[token * size + size / 2 + i] = sinf(angle) * pass->rotary_gain;
        }
}

// Applies RoPE to the queries and keys, and writes the keys and values to the cache.
static void rotate_and_store(const Pass *pass, const Heads *heads, const float *turns, float *qkv) {
    const long size = heads->size, half = size / 2, stored = heads->key_heads * size;
#pragma omp for
    for (long token = 0; token < pass->tables.tokens; token++) {
        float *queries = qkv + token * (heads->heads * size + 2 * stored), *keys = queries + heads->heads * size;
        const float *turn = turns + token * size;
        for (float *head = queries; head < keys + stored; head += size)
#pragma omp simd
            for (long i = 0; i < half; i++) {
                const float a = head[i], b = head[half + i];
                head[i] = a * turn[i] - b * turn[half + i];
                head[half + i] = b * turn[i] + a * turn[half + i];
            }
        memcpy(heads->keys + pass->tables.slots[token] * stored, keys, stored * sizeof(float));
        memcpy(heads->values + pass->tables.slots[token] * stored, keys + stored, stored * sizeof(float));
    }
}

// SwiGLU: SiLU of each token's first half, times its second. The width is a multiple of LANES.
static void gate(const float *both, long tokens, long width, float *gated) {
#pragma omp for
    for (long token = 0; token < tokens; token++)
        for (long i = 0; i < width; i += LANES) {
            const Floats x = *(const Floats *)(both + 2 * token * width + i);
            const Floats up = *(const Floats *)(both + (2 * token + 1) * width + i);
            *(Floats *)(gated + token * width + i) = x / (1.0f + exponential(-x)) * up;
        }
}

static long widest(long a, long b, long c) { return a > b && a > c ? a : b > c ? b : c; }
static long input_width(const Block *block) { return widest(block->qkv.inputs, block->out.inputs, block->down.inputs); }

long tepals_lanes(void) { return LANES; }

long tepals_scratch_width(const Block *block) {
    return block->heads.size + input_width(block) + widest(block->qkv.outputs, block->gate_up.outputs, 0);
}

void tepals_run(const Block *blocks, long count, const Pass *pass) {
    const long tokens = pass->tables.tokens, width = blocks->qkv.inputs;
    float *turns = pass->scratch, *in = turns + tokens * blocks->heads.size, *out = in + tokens * input_width(blocks);
#pragma omp parallel num_threads(pass->threads)
    {
        tabulate_turns(pass, blocks->heads.size, turns);
        for (const Block *block = blocks; block < blocks + count; block++) {
            normalize(pass->hidden, tokens, width, block->attention_gain, block->epsilon, in);
            product(&block->qkv, in, tokens, out, 0);
            rotate_and_store(pass, &block->heads, turns, out);
            attend(&block->heads, &pass->tables, out, block->qkv.outputs, in);
            product(&block->out, in, tokens, pass->hidden, 1);
            normalize(pass->hidden, tokens, width, block->mlp_gain, block->epsilon, in);
            product(&block->gate_up, in, tokens, out, 0);
            gate(out, tokens, block->down.inputs, in);
            product(&block->down, in, tokens, pass->hidden, 1);
        }
    }
}

// `mask` is by token, and 0 for padding. Null means that there is none.
void tepals_mark_padding(const PageTables *tables, const uint8_t *mask) {
    for (long token = 0; token < tables->tokens; token++) tables->attended[tables->slots[token]] = !mask || mask[token];
}

void tepals_attend(const Heads *heads, const PageTables *tables, const float *queries, float *mixed, long threads) {
#pragma omp parallel num_threads(threads)
    attend(heads, tables, queries, heads->heads * heads->size, mixed);
}

void tepals_multiply(const Matrix *matrix, const float *x, long rows, float *y, long threads) {
#pragma omp parallel num_threads(threads)
    product(matrix, x, rows, y, 0);
}

long tepals_fits_bfloat16(const uint32_t *weights, long count) {
    uint32_t bits = 0;
#pragma omp simd reduction(| : bits)
    for (long i = 0; i < count; i++) bits |= weights[i];
    return !(bits & 0xFFFF);
}

void tepals_pack(const Matrix *matrix, const uint32_t *weights) { pack(matrix, weights); }

void tepals_transpose(const Matrix *matrix, const Matrix *turned) { transpose(matrix, turned); }

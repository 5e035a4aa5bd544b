// What Python calls: a pass through blocks, and its kernels alone. bindings.py mirrors the types.
#include "block.h"
#include "check.h"
#include "quantize.h"

const char *tepals_first_fault(void) { return first_fault(); }

long tepals_lanes(void) { return LANES; }

long tepals_scratch_width(const Block *block) { return scratch_width(block); }

void tepals_run(const Block *blocks, long count, const Pass *pass) { run_blocks(blocks, count, pass); }

// `mask` is by token, and 0 for padding. Null means that there is none.
void tepals_mark_padding(const PageTables *tables, const uint8_t *mask) {
    for (long token = 0; token < tables->tokens; token++) tables->attended[tables->slots[token]] = !mask || mask[token];
}

void tepals_store(const Heads *heads, const PageTables *tables, const float *keys, const float *values) {
    const long width = heads->key_heads * heads->size;
    for (long token = 0; token < tables->tokens; token++)
        store(heads, tables->slots[token], keys + token * width, values + token * width);
}

void tepals_attend(const Heads *heads, const PageTables *tables, const float *queries, float *mixed, long threads) {
#pragma omp parallel num_threads(threads)
    attend(heads, tables, queries, heads->heads * heads->size, mixed);
}

// Returns 0 if it ran out of memory.
long tepals_multiply(const Matrix *matrix, const float *x, long rows, float *y, long threads) {
    const long count = matrix->bits == 16 ? 0 : rows * PARTS(matrix->inputs, GROUP);
    Activations *groups = malloc(MAX(1, count) * sizeof(Activations));
    if (!groups) return 0;
#pragma omp parallel num_threads(threads)
    multiply(matrix, (Rows){x, groups}, rows, y);
    free(groups);
    return 1;
}

long tepals_panel_bytes(long inputs, long bits) {
    return sizeof(Bits) * (bits == 16 ? inputs : PARTS(inputs, GROUP) * group_vectors(bits));
}

long tepals_fits_bfloat16(const uint32_t *weights, long count) {
    uint32_t bits = 0;
#pragma omp simd reduction(| : bits)
    for (long i = 0; i < count; i++) bits |= weights[i];
    return !(bits & 0xFFFF);
}

void tepals_pack(const Matrix *matrix, const float *weights, long threads) {
    if (matrix->bits == 16) return pack_bfloat16(matrix, (const uint32_t *)weights);
#pragma omp parallel num_threads(threads)
    pack_groups(matrix, weights);
}

void tepals_unpack(const Matrix *matrix, float *weights, long threads) {
#pragma omp parallel num_threads(threads)
    unpack_groups(matrix, weights);
}

void tepals_transpose(const Matrix *matrix, const Matrix *turned) { transpose(matrix, turned); }

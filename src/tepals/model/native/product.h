// y = x @ matrix.T + bias, in any of the matrix's widths. The threads of the caller's team share the work.
#pragma once
#include "bfloat16.h"
#include "packed.h"

// Rows to multiply, and room for them quantised.
typedef struct {
    const float *values;
    Activations *groups;
} Rows;

// Makes the rows ready for any matrix that has the inputs and the bits of this one.
static void prepare(const Matrix *matrix, Rows x, long count) {
    if (matrix->bits == 16) return;
    for (MY_PART(row, count))
        quantize_row(x.values + row * matrix->inputs, matrix->inputs, x.groups + row * PARTS(matrix->inputs, GROUP));
    wait_for_team();
}

// Multiplies the prepared rows `first:end`. The threads do not wait for each other afterwards.
static void multiply_some(const Matrix *matrix, Rows x, long first, long end, float *y) {
    y += first * matrix->outputs;
    if (matrix->bits == 16) bfloat16_product(matrix, x.values + first * matrix->inputs, end - first, y);
    else packed_product(matrix, x.groups + first * PARTS(matrix->inputs, GROUP), end - first, y);
}

static void multiply(const Matrix *matrix, Rows x, long count, float *y) {
    prepare(matrix, x, count);
    multiply_some(matrix, x, 0, count, y);
    wait_for_team();
}

/* One layer of an LSTM, a GRU or a plain RNN. An earlier matmul has computed the inputs' share of the gates, for all
 * time steps at once.
 *
 * What is left is one product by the recurrent weights at each time step, which the speed of the caches bounds. So a
 * task takes up to 24 sequences through the tiles of multiply.h together, and they share each reading of the
 * weights. */
#ifndef OC_RECURRENT_H
#define OC_RECURRENT_H

#include "loader.h"
#include "vector_math.h"

typedef enum { OC_CELL_LSTM, OC_CELL_GRU, OC_CELL_TANH, OC_CELL_RELU } oc_cell;

enum {
    OC_MAX_SEQUENCES = 24,       /* The most sequences in a task. */
    OC_GATE_BLOCK = 64,          /* The width of the widest register tile. */
    OC_LARGE_RECURRENCE = 65536, /* With this many weights, one time step's product repays sharing it among threads. */
};

/* A batch is a direction, and row `time * sequences + sequence` a hidden state. The cells follow the last time. */
typedef struct {
    int64_t batches, rows, columns, length, sequences;
    int64_t gates, width; /* The sums that a time step needs, and the width of its hidden state. */
    oc_cell cell;
    oc_row_at *inputs, *first_hidden, *first_cell;
    oc_matrix_at *weights, *bias, *projection;
    oc_finish *finish;
    const oc_loader *loader; /* Null for float32 weights. */
    int64_t panel_bytes;
    /* The driver sets the rest. */
    int64_t sequences_per_task, slices;
} oc_recurrent_job;

/* A product of some hidden states by a packed matrix, in `slices` tasks. */
typedef struct {
    const float *rows[OC_MAX_SEQUENCES + 1];
    int64_t count, depth, columns, slices, panel_bytes, stride;
    const char *panels;
    const oc_loader *loader;
    float *sums;
    bool backwards;
} oc_recurrence;

OC_FUNCTION void oc_recurrence_task(oc_frame *frame, const void *argument, int64_t slice, float *scratch) {
    const oc_recurrence *work = argument;
    const int64_t blocks = oc_ceil_divide(work->columns, OC_GATE_BLOCK);
    const int64_t first = blocks * slice / work->slices;
    const int64_t end = blocks * (slice + 1) / work->slices;
    for (int64_t index = first; index < end; index++) {
        const int64_t column = (work->backwards ? first + end - 1 - index : index) * OC_GATE_BLOCK;
        const int64_t columns = oc_min(OC_GATE_BLOCK, work->columns - column);
        const char *panels = work->panels + column / OC_PANEL * work->panel_bytes;
        if (work->loader) {
            const oc_stored_block block = {panels, work->panel_bytes, oc_padded(columns) / OC_PANEL, 0, work->depth};
            for (int64_t row = 0; row < work->count; row++)
                work->loader->multiply_row(&block, work->rows[row], work->sums + row * work->stride + column, false);
            continue;
        }
        const oc_product product = {.rows = work->rows,
                                    .depth = work->depth,
                                    .panels = (const float *)(const void *)panels,
                                    .panel_stride = work->depth * OC_PANEL,
                                    .sums = work->sums + column,
                                    .sums_stride = work->stride};
        oc_multiply(&product, work->count, columns, NULL);
    }
}

OC_INLINE oc_vector oc_sigmoid(oc_vector x) { return 1.0f / oc_one_plus_exp(-x); }

/* Computes one sequence's next state, from the inputs' and the recurrence's shares of its gates. The gates lie in
 * torch's order: input, forget, cell and output for an LSTM, and reset, update and new for a GRU. */
OC_FUNCTION void oc_advance_cell(oc_cell kind, int64_t units, const float *inputs, const float *sums, const float *bias,
                                 float *hidden, float *cell) {
    for (int64_t unit = 0; unit < units; unit += OC_LANES) {
        const int64_t count = oc_min(OC_LANES, units - unit);
#define OC_GATE_OF(from, gate) oc_load(from + (gate) * units + unit, count)
#define OC_GATE(gate) (OC_GATE_OF(inputs, gate) + OC_GATE_OF(sums, gate))
        oc_vector next;
        if (kind == OC_CELL_LSTM) {
            const oc_vector next_cell =
                oc_sigmoid(OC_GATE(1)) * OC_GATE_OF(cell, 0) + oc_sigmoid(OC_GATE(0)) * oc_tanh(OC_GATE(2));
            oc_store(cell + unit, next_cell, count);
            next = oc_sigmoid(OC_GATE(3)) * oc_tanh(next_cell);
        } else if (kind == OC_CELL_GRU) {
            const oc_vector candidate =
                oc_tanh(OC_GATE_OF(inputs, 2) + oc_sigmoid(OC_GATE(0)) * (OC_GATE_OF(sums, 2) + OC_GATE_OF(bias, 0)));
            next = (OC_GATE_OF(hidden, 0) - candidate) * oc_sigmoid(OC_GATE(1)) + candidate;
        } else {
            next = kind == OC_CELL_TANH ? oc_tanh(OC_GATE(0)) : oc_larger(oc_splat(0), OC_GATE(0));
        }
        oc_store(hidden + unit, next, count);
#undef OC_GATE
#undef OC_GATE_OF
    }
}

/* Runs some sequences in one direction, from their first time step to their last. */
OC_FUNCTION void oc_recurrent_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_recurrent_job *job = argument;
    const int64_t groups = oc_ceil_divide(job->sequences, job->sequences_per_task);
    const int64_t direction = task / groups;
    const int64_t first = task % groups * job->sequences_per_task;
    const int64_t count = oc_min(job->sequences_per_task, job->sequences - first);
    /* A row of the scratch is a sequence's hidden state, its cell and its sums. The multiply loops may write one more.
     */
    const int64_t units = job->columns;
    const int64_t stride = 2 * oc_padded(units) + oc_ceil_divide(job->gates, OC_GATE_BLOCK) * OC_GATE_BLOCK;
    float *hidden = scratch;
    float *cells = hidden + oc_padded(units);
    float *sums = cells + oc_padded(units);
    oc_recurrence gates = {.count = count,
                           .depth = job->width,
                           .columns = job->gates,
                           .slices = job->slices,
                           .stride = stride,
                           .panel_bytes = job->panel_bytes,
                           .panels = job->weights(frame, direction),
                           .loader = job->loader,
                           .sums = sums};
    for (int64_t row = 0; row < count; row++) {
        memset(hidden + row * stride, 0, (size_t)(2 * oc_padded(units)) * sizeof(float));
        memcpy(hidden + row * stride, job->first_hidden(frame, direction, first + row),
               (size_t)job->width * sizeof(float));
        if (job->first_cell)
            memcpy(cells + row * stride, job->first_cell(frame, direction, first + row), (size_t)units * sizeof(float));
        gates.rows[row] = hidden + row * stride;
    }
    oc_pad_rows(gates.rows, count);
    oc_recurrence projection = gates;
    projection.depth = units;
    projection.columns = job->width;
    projection.loader = NULL;
    projection.panel_bytes = units * OC_PANEL * (int64_t)sizeof(float);
    projection.panels = job->projection ? job->projection(frame, direction) : NULL;
    const float *bias = job->bias ? job->bias(frame, direction) : NULL;

    for (int64_t step = 0; step < job->length; step++) {
        const int64_t first_row = (direction ? job->length - 1 - step : step) * job->sequences + first;
        /* Weights that overflow a cache would evict themselves if every time step read them in the same order. */
        gates.backwards = projection.backwards = step & 1;
        frame->run(frame, oc_recurrence_task, &gates, job->slices, job->slices > 1);
        for (int64_t row = 0; row < count; row++)
            oc_advance_cell(job->cell, units, job->inputs(frame, direction, first_row + row), sums + row * stride, bias,
                            hidden + row * stride, cells + row * stride);
        if (projection.panels) {
            frame->run(frame, oc_recurrence_task, &projection, job->slices, job->slices > 1);
            for (int64_t row = 0; row < count; row++)
                memcpy(hidden + row * stride, sums + row * stride, (size_t)job->width * sizeof(float));
        }
        job->finish(frame, &(oc_tile){.values = hidden,
                                      .stride = stride,
                                      .batch = direction,
                                      .row = first_row,
                                      .rows = count,
                                      .columns = units});
    }
    job->finish(frame, &(oc_tile){.values = cells,
                                  .stride = stride,
                                  .batch = direction,
                                  .row = job->length * job->sequences + first,
                                  .rows = count,
                                  .columns = units});
}

/* Threads take whole directions and sequences, and then never wait for one another. Where that would leave half of
 * them idle, they share each step's product instead, and each keeps its slice of the weights in its own cache. */
OC_SHARED void oc_recurrent(oc_frame *frame, oc_recurrent_job *job) {
    if (job->sequences <= 0) return;
    const bool is_large = job->gates * job->width >= OC_LARGE_RECURRENCE;
    const int64_t sequences_per_thread = oc_ceil_divide(job->sequences * job->batches, frame->threads);
    const int64_t max_sequences = is_large ? OC_MAX_SEQUENCES : oc_min(OC_MAX_SEQUENCES, sequences_per_thread);
    const int64_t groups = oc_ceil_divide(job->sequences, max_sequences);
    job->sequences_per_task = oc_ceil_divide(job->sequences, groups);
    const int64_t tasks = job->batches * oc_ceil_divide(job->sequences, job->sequences_per_task);
    const bool shares_products = is_large && frame->threads >= 2 * tasks;
    job->slices = shares_products ? oc_min(frame->threads, job->gates * job->width / (OC_LARGE_RECURRENCE / 2)) : 1;
    const double work = (double)job->rows * (double)job->gates * (double)(job->width + OC_GATE_BLOCK);
    frame->run(frame, oc_recurrent_task, job, tasks, job->slices == 1 && work > (double)OC_WORTH_SHARING * OC_LANES);
}

#endif

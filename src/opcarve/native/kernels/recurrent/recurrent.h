/* One layer of an LSTM, a GRU or a plain RNN. The inputs' share of the gates is ready, for all times at once.
 *
 * What is left is one product by the recurrent weights at each time, which the speed of the caches bounds. */
#ifndef OC_RECURRENT_H
#define OC_RECURRENT_H

#include "loader.h"
#include "vector_math.h"

typedef enum { OC_CELL_LSTM, OC_CELL_GRU, OC_CELL_TANH, OC_CELL_RELU } oc_cell;

enum {
    OC_SEQUENCES_TOGETHER = 24, /* Sequences that share one reading of the weights. */
    OC_GATE_BLOCK = 64,         /* Columns of the widest register tile. */
    OC_LARGE_RECURRENCE = 65536, /* With this many weights, one time's product repays handing it to other threads. */
};

/* A batch is a direction, and row `time * sequences + sequence` a hidden state. The cells follow the last time. */
typedef struct {
    int64_t batches, rows, columns, length, sequences;
    int64_t gates, width; /* How many sums a time needs, and how wide its result is. */
    oc_cell cell;
    oc_row_at *inputs, *first_hidden, *first_cell;
    oc_matrix_at *weights, *bias, *projection;
    oc_finish *finish;
    const oc_loader *loader; /* Null for float32 weights. */
    int64_t panel_bytes;
    /* Set by the driver. */
    int64_t together, slices;
} oc_recurrent_job;

/* Some hidden states by a packed matrix, in `slices` tasks. */
typedef struct {
    const float *rows[OC_SEQUENCES_TOGETHER + 1];
    int64_t count, depth, columns, slices, panel_bytes, stride;
    const char *panels;
    const oc_loader *loader;
    float *sums;
    bool backwards;
} oc_recurrence;

OC_FUNCTION void oc_recurrence_slice(oc_frame *frame, const void *argument, int64_t slice, float *scratch) {
    (void)frame, (void)scratch;
    const oc_recurrence *work = argument;
    const int64_t blocks = oc_ceil_divide(work->columns, OC_GATE_BLOCK);
    const int64_t first = blocks * slice / work->slices, end = blocks * (slice + 1) / work->slices;
    for (int64_t turn = first; turn < end; turn++) {
        const int64_t column = (work->backwards ? first + end - 1 - turn : turn) * OC_GATE_BLOCK;
        const int64_t columns = oc_min(OC_GATE_BLOCK, work->columns - column);
        const char *panels = work->panels + column / OC_PANEL * work->panel_bytes;
        if (work->loader) {
            const oc_stored_block block = {panels, work->panel_bytes, oc_padded(columns) / OC_PANEL, 0, work->depth};
            for (int64_t row = 0; row < work->count; row++)
                work->loader->multiply_row(&block, work->rows[row], work->sums + row * work->stride + column, false);
            continue;
        }
        const oc_product product = {.rows = work->rows, .depth = work->depth, .panels = (const float *)(const void *)panels,
                                    .panel_stride = work->depth * OC_PANEL, .sums = work->sums + column, .sums_stride = work->stride};
        oc_multiply(&product, work->count, columns, NULL);
    }
}

OC_INLINE oc_vector oc_sigmoid(oc_vector x) { return 1.0f / oc_one_plus_exp(-x); }

/* One sequence's next state, from the inputs' and the recurrence's shares of its gates, which lie in torch's order. */
OC_FUNCTION void oc_advance_cell(oc_cell kind, int64_t units, const float *inputs, const float *sums, const float *bias, float *hidden,
                                 float *cell) {
    for (int64_t unit = 0; unit < units; unit += OC_LANES) {
        const int64_t count = oc_min(OC_LANES, units - unit);
#define OC_PART(from, gate) oc_load(from + (gate) * units + unit, count)
#define OC_GATE(gate) (OC_PART(inputs, gate) + OC_PART(sums, gate))
        oc_vector next;
        if (kind == OC_CELL_LSTM) {
            const oc_vector kept = oc_sigmoid(OC_GATE(1)) * OC_PART(cell, 0) + oc_sigmoid(OC_GATE(0)) * oc_tanh(OC_GATE(2));
            oc_store(cell + unit, kept, count);
            next = oc_sigmoid(OC_GATE(3)) * oc_tanh(kept);
        } else if (kind == OC_CELL_GRU) {
            const oc_vector fresh = oc_tanh(OC_PART(inputs, 2) + oc_sigmoid(OC_GATE(0)) * (OC_PART(sums, 2) + OC_PART(bias, 0)));
            next = (OC_PART(hidden, 0) - fresh) * oc_sigmoid(OC_GATE(1)) + fresh;
        } else {
            next = kind == OC_CELL_TANH ? oc_tanh(OC_GATE(0)) : oc_larger(oc_splat(0), OC_GATE(0));
        }
        oc_store(hidden + unit, next, count);
#undef OC_GATE
#undef OC_PART
    }
}

/* Some sequences in one direction, from their first time to their last. */
OC_FUNCTION void oc_recurrent_sequences(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_recurrent_job *job = argument;
    const int64_t groups = oc_ceil_divide(job->sequences, job->together), direction = task / groups;
    const int64_t first = task % groups * job->together, count = oc_min(job->together, job->sequences - first);
    /* A row of the scratch is a sequence's hidden state, its cell and its sums. The multiply loops may write one more. */
    const int64_t units = job->columns, stride = 2 * oc_padded(units) + oc_ceil_divide(job->gates, OC_GATE_BLOCK) * OC_GATE_BLOCK;
    float *hidden = scratch, *cells = hidden + oc_padded(units), *sums = cells + oc_padded(units);
    oc_recurrence gates = {.count = count, .depth = job->width, .columns = job->gates, .slices = job->slices, .stride = stride,
                           .panel_bytes = job->panel_bytes, .panels = job->weights(frame, direction), .loader = job->loader, .sums = sums};
    for (int64_t row = 0; row < count; row++) {
        memset(hidden + row * stride, 0, (size_t)(2 * oc_padded(units)) * sizeof(float));
        memcpy(hidden + row * stride, job->first_hidden(frame, direction, first + row), (size_t)job->width * sizeof(float));
        if (job->first_cell) memcpy(cells + row * stride, job->first_cell(frame, direction, first + row), (size_t)units * sizeof(float));
        gates.rows[row] = hidden + row * stride;
    }
    oc_pad_rows(gates.rows, count);
    oc_recurrence projection = gates;
    projection.depth = units, projection.columns = job->width, projection.loader = NULL;
    projection.panel_bytes = units * OC_PANEL * (int64_t)sizeof(float);
    projection.panels = job->projection ? job->projection(frame, direction) : NULL;
    const float *bias = job->bias ? job->bias(frame, direction) : NULL;

    for (int64_t turn = 0; turn < job->length; turn++) {
        const int64_t first_row = (direction ? job->length - 1 - turn : turn) * job->sequences + first;
        /* Weights that overflow a cache would evict themselves if every time read them in the same order. */
        gates.backwards = projection.backwards = turn & 1;
        frame->run(frame, oc_recurrence_slice, &gates, job->slices, job->slices > 1);
        for (int64_t row = 0; row < count; row++)
            oc_advance_cell(job->cell, units, job->inputs(frame, direction, first_row + row), sums + row * stride, bias,
                            hidden + row * stride, cells + row * stride);
        if (projection.panels) {
            frame->run(frame, oc_recurrence_slice, &projection, job->slices, job->slices > 1);
            for (int64_t row = 0; row < count; row++) memcpy(hidden + row * stride, sums + row * stride, (size_t)job->width * sizeof(float));
        }
        job->finish(frame, &(oc_tile){hidden, stride, direction, first_row, count, 0, units});
    }
    job->finish(frame, &(oc_tile){cells, stride, direction, job->length * job->sequences + first, count, 0, units});
}

/* Threads take whole directions and sequences, and then never wait for one another. Where that would leave half of
 * them idle, they share each time's product instead, and each keeps its slice of the weights in its own cache. */
OC_SHARED void oc_recurrent(oc_frame *frame, oc_recurrent_job *job) {
    if (job->sequences <= 0) return;
    const bool large = job->gates * job->width >= OC_LARGE_RECURRENCE;
    const int64_t for_each_thread = oc_ceil_divide(job->sequences * job->batches, frame->threads);
    const int64_t groups = oc_ceil_divide(job->sequences, large ? OC_SEQUENCES_TOGETHER : oc_min(OC_SEQUENCES_TOGETHER, for_each_thread));
    job->together = oc_ceil_divide(job->sequences, groups);
    const int64_t tasks = job->batches * oc_ceil_divide(job->sequences, job->together);
    job->slices = large && frame->threads >= 2 * tasks ? oc_min(frame->threads, job->gates * job->width / (OC_LARGE_RECURRENCE / 2)) : 1;
    const double work = (double)job->rows * (double)job->gates * (double)(job->width + OC_GATE_BLOCK);
    frame->run(frame, oc_recurrent_sequences, job, tasks, job->slices == 1 && work > (double)OC_WORTH_SHARING * OC_LANES);
}

#endif

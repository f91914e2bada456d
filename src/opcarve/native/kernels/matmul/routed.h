/* Products in which each row chooses its matrix from a stack, as in a mixture of experts.
 *
 * Neighbouring rows that make the same choice form a run, which is an ordinary product with the blocks and tiles of
 * matmul.h. So a matrix that no row chooses is never read. */
#ifndef OC_ROUTED_H
#define OC_ROUTED_H

#include "matmul.h"

/* To the functions of the job, a tile's batch is the first row of its run, and its rows count from there. */
typedef struct {
    int64_t batches, rows, columns, depth;
    oc_row_at *left;
    oc_matrix_at *right;
    oc_finish *finish;
    const oc_loader *loader;
    int64_t panel_bytes;
} oc_routed_job, oc_widening_routed_job;

typedef struct {
    oc_matmul_job product; /* It comes first, since the tasks are handed its address. */
    int64_t first_row;
} oc_routed_run;

OC_INLINE void oc_routed_block(oc_frame *frame, const oc_routed_run *run, int64_t task, float *scratch,
                               const bool widening) {
    const oc_matmul_job *job = &run->product;
    /* oc_matmul_block takes this task for one of the batch `first_row`. */
    const int64_t task_in_batch = run->first_row * job->row_blocks * job->column_blocks + task;
    oc_matmul_block(frame, job, task_in_batch, scratch, widening ? NULL : oc_multiply_float32);
}

OC_FUNCTION void oc_routed_task(oc_frame *frame, const void *run, int64_t task, float *scratch) {
    oc_routed_block(frame, run, task, scratch, false);
}

OC_FUNCTION void oc_widening_routed_task(oc_frame *frame, const void *run, int64_t task, float *scratch) {
    oc_routed_block(frame, run, task, scratch, true);
}

OC_SHARED void oc_multiply_runs(oc_frame *frame, const oc_routed_job *job, oc_task *task) {
    for (int64_t first = 0, end; first < job->rows; first = end) {
        const void *matrix = job->right(frame, first);
        end = first + 1;
        while (end < job->rows && job->right(frame, end) == matrix) end++;
        oc_routed_run run = {
            .product = {.batches = 1,
                        .rows = end - first,
                        .columns = job->columns,
                        .depth = job->depth,
                        .taps = {{1, 0}, {1, 0}, {1, 0}},
                        .left = job->left,
                        .right = job->right,
                        .finish = job->finish,
                        .loader = job->loader,
                        .panel_bytes = job->panel_bytes},
            .first_row = first,
        };
        oc_run_matmul(frame, &run.product, task);
    }
}

OC_SHARED void oc_routed(oc_frame *frame, oc_routed_job *job) { oc_multiply_runs(frame, job, oc_routed_task); }

OC_SHARED void oc_widening_routed(oc_frame *frame, oc_routed_job *job) {
    oc_multiply_runs(frame, job, oc_widening_routed_task);
}

#endif

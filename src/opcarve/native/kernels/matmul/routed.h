/* Rows that each choose a matrix from a stack. Every run of rows with one choice is an ordinary product, so a matrix
 * that no row chooses is never read. */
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
    oc_matmul_job product; /* First, since the tasks are handed its address. */
    int64_t first;
} oc_run_of_rows;

OC_INLINE void oc_block_of_run(oc_frame *frame, const oc_run_of_rows *run, int64_t task, float *scratch, const bool widening) {
    const oc_matmul_job *job = &run->product;
    oc_matmul_block(frame, job, run->first * job->row_blocks * job->column_blocks + task, scratch, widening ? NULL : oc_multiply_float32);
}

OC_FUNCTION void oc_float_run(oc_frame *frame, const void *run, int64_t task, float *scratch) { oc_block_of_run(frame, run, task, scratch, false); }
OC_FUNCTION void oc_widening_run(oc_frame *frame, const void *run, int64_t task, float *scratch) { oc_block_of_run(frame, run, task, scratch, true); }

OC_SHARED void oc_each_run(oc_frame *frame, const oc_routed_job *job, oc_task *block) {
    for (int64_t first = 0, end; first < job->rows; first = end) {
        const void *matrix = job->right(frame, first);
        for (end = first + 1; end < job->rows && job->right(frame, end) == matrix;) end++;
        oc_run_of_rows run = {{.batches = 1, .rows = end - first, .columns = job->columns, .depth = job->depth,
                               .taps = {{1, 0}, {1, 0}, {1, 0}}, .left = job->left, .right = job->right, .finish = job->finish,
                               .loader = job->loader, .panel_bytes = job->panel_bytes}, first};
        oc_run_blocks(frame, &run.product, block);
    }
}

OC_SHARED void oc_routed(oc_frame *frame, oc_routed_job *job) { oc_each_run(frame, job, oc_float_run); }
OC_SHARED void oc_widening_routed(oc_frame *frame, oc_routed_job *job) { oc_each_run(frame, job, oc_widening_run); }

#endif

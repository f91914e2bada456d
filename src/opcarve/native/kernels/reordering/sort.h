/* Finds the positions of each row's smallest keys, in order. A heap gives the first k of n in n + k log n steps.
 *
 * The scratch holds the heap, and then one row of results. */
#ifndef OC_SORT_H
#define OC_SORT_H

#include "tile.h"

typedef struct {
    int64_t batches, rows, columns; /* The columns are the k positions that are wanted. */
    int64_t length;                 /* The keys in a row. */
    oc_row_at *row;
    oc_finish *finish;
} oc_sort_job;

/* Equal keys keep their order, which makes the sort stable. */
OC_INLINE bool oc_precedes(const int64_t *keys, int64_t a, int64_t b) {
    return keys[a] < keys[b] || (keys[a] == keys[b] && a < b);
}

OC_FUNCTION void oc_sift_down(int64_t *heap, int64_t count, const int64_t *keys, int64_t node) {
    const int64_t moving = heap[node];
    for (int64_t child = 2 * node + 1; child < count; child = 2 * node + 1) {
        if (child + 1 < count && oc_precedes(keys, heap[child + 1], heap[child])) child++;
        if (!oc_precedes(keys, heap[child], moving)) break;
        heap[node] = heap[child];
        node = child;
    }
    heap[node] = moving;
}

OC_FUNCTION void oc_sort_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_sort_job *job = argument;
    int64_t *heap = (int64_t *)(void *)scratch;
    int64_t *sorted = heap + job->length;
    const int64_t rows_per_task = oc_rows_per_task(job->length);
    for (int64_t row = task * rows_per_task; row < oc_min(job->rows, (task + 1) * rows_per_task); row++) {
        const int64_t *keys = job->row(frame, 0, row);
        for (int64_t node = 0; node < job->length; node++) heap[node] = node;
        for (int64_t node = job->length / 2 - 1; node >= 0; node--) oc_sift_down(heap, job->length, keys, node);
        for (int64_t taken = 0; taken < job->columns; taken++) {
            sorted[taken] = heap[0];
            heap[0] = heap[job->length - 1 - taken];
            oc_sift_down(heap, job->length - 1 - taken, keys, 0);
        }
        job->finish(frame, &(oc_tile){.values = sorted, .row = row, .rows = 1, .columns = job->columns});
    }
}

OC_SHARED void oc_sort(oc_frame *frame, oc_sort_job *job) {
    frame->run(frame, oc_sort_task, job, oc_ceil_divide(job->rows, oc_rows_per_task(job->length)), true);
}

#endif

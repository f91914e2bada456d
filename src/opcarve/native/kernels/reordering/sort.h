/* The positions of each row's smallest keys, in order. A heap gives the first k of n in n + k log n steps. */
#ifndef OC_SORT_H
#define OC_SORT_H

#include "tile.h"

typedef struct {
    int64_t batches, rows, columns, length;
    oc_row_at *row;
    oc_finish *finish;
} oc_sort_job;

/* Equal keys keep their order, which makes the sort stable. */
OC_INLINE bool oc_precedes(const int64_t *keys, int64_t a, int64_t b) { return keys[a] < keys[b] || (keys[a] == keys[b] && a < b); }

OC_FUNCTION void oc_sift(int64_t *heap, int64_t count, const int64_t *keys, int64_t at) {
    const int64_t moving = heap[at];
    for (int64_t child; (child = 2 * at + 1) < count; at = child) {
        if (child + 1 < count && oc_precedes(keys, heap[child + 1], heap[child])) child++;
        if (!oc_precedes(keys, heap[child], moving)) break;
        heap[at] = heap[child];
    }
    heap[at] = moving;
}

OC_FUNCTION void oc_sort_rows(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_sort_job *job = argument;
    int64_t *heap = (int64_t *)(void *)scratch, *sorted = heap + job->length;
    const int64_t step = oc_rows_per_task(job->length);
    for (int64_t row = task * step; row < oc_min(job->rows, (task + 1) * step); row++) {
        const int64_t *keys = job->row(frame, 0, row);
        for (int64_t at = 0; at < job->length; at++) heap[at] = at;
        for (int64_t at = job->length / 2 - 1; at >= 0; at--) oc_sift(heap, job->length, keys, at);
        for (int64_t taken = 0; taken < job->columns; taken++) {
            sorted[taken] = heap[0];
            heap[0] = heap[job->length - 1 - taken];
            oc_sift(heap, job->length - 1 - taken, keys, 0);
        }
        job->finish(frame, &(oc_tile){sorted, 0, 0, row, 1, 0, job->columns});
    }
}

OC_SHARED void oc_sort(oc_frame *frame, oc_sort_job *job) {
    frame->run(frame, oc_sort_rows, job, oc_ceil_divide(job->rows, oc_rows_per_task(job->length)), true);
}

#endif

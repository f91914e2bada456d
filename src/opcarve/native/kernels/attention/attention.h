/* Attention over keys and values in float32 (oc_attention) or in float16 (oc_float16_attention).
 *
 * A single query, as in decode, goes to attention_single.h, and several, as in prefill, to attention_rows.h. */
#ifndef OC_ATTENTION_H
#define OC_ATTENTION_H

#include "attention_rows.h"
#include "attention_single.h"

typedef oc_attention_job oc_float16_attention_job;

#define OC_DEFINE_ATTENTION(name, is_float16)                                                                          \
    OC_FUNCTION void oc_##name##_rows(oc_frame *frame, const void *job, int64_t task, float *scratch) {                \
        oc_attend_rows(frame, job, task, scratch, is_float16);                                                         \
    }                                                                                                                  \
    OC_FUNCTION void oc_##name##_single(oc_frame *frame, const void *job, int64_t task, float *scratch) {              \
        oc_attend_single(frame, job, task, scratch, is_float16);                                                       \
    }                                                                                                                  \
    /* It is inlined, so that a model with a fixed number of rows has the code of one way only. */                     \
    OC_INLINE void oc_##name(oc_frame *frame, oc_attention_job *job) {                                                 \
        if (job->batches <= 0 || job->rows <= 0) return;                                                               \
        if (job->rows == 1 && !job->is_batch_invariant) oc_run_single(frame, job, oc_##name##_single);                 \
        else oc_run_rows(frame, job, oc_##name##_rows);                                                                \
    }

OC_DEFINE_ATTENTION(attention, false)
OC_DEFINE_ATTENTION(float16_attention, true)

#endif

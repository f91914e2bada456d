/* Attention over keys and values in float32 (oc_attention) or in float16 (oc_float16_attention). */
#ifndef OC_ATTENTION_H
#define OC_ATTENTION_H

#include "attention_rows.h"
#include "attention_single.h"

typedef oc_attention_job oc_float16_attention_job;

#define OC_ATTENTION(name, half)                                                                                       \
    OC_FUNCTION void oc_##name##_rows(oc_frame *frame, const void *job, int64_t task, float *scratch) {                \
        oc_attend_rows(frame, job, task, scratch, half);                                                               \
    }                                                                                                                  \
    OC_FUNCTION void oc_##name##_single(oc_frame *frame, const void *job, int64_t task, float *scratch) {              \
        oc_attend_single(frame, job, task, scratch, half);                                                             \
    }                                                                                                                  \
    /* Inlined, so that a model whose rows are fixed has the code of one way only. */                                  \
    OC_INLINE void oc_##name(oc_frame *frame, oc_attention_job *job) {                                                 \
        if (job->batches <= 0 || job->rows <= 0) return;                                                               \
        if (job->rows == 1) oc_share_single(frame, job, oc_##name##_single);                                           \
        else oc_share_rows(frame, job, oc_##name##_rows);                                                              \
    }

OC_ATTENTION(attention, false)
OC_ATTENTION(float16_attention, true)

#endif

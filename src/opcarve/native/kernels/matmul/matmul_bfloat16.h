/* Matrix products and dense convolutions in bfloat16. The job counts words of two bfloat16 where it says floats. */
#ifndef OC_MATMUL_BFLOAT16_H
#define OC_MATMUL_BFLOAT16_H

#include "matmul.h"
#include "multiply_bfloat16.h"

typedef oc_matmul_job oc_bfloat16_matmul_job;

OC_FUNCTION void oc_bfloat16_block(oc_frame *frame, const void *job, int64_t task, float *scratch) {
    oc_matmul_block(frame, job, task, scratch, oc_multiply_bfloat16);
}

OC_SHARED void oc_bfloat16_matmul(oc_frame *frame, oc_matmul_job *job) { oc_run_blocks(frame, job, oc_bfloat16_block); }

#endif

/* Matrix products and direct convolutions in bfloat16, with the blocks and tiles of matmul.h. Where the job speaks
 * of floats, it counts words of two bfloat16. */
#ifndef OC_MATMUL_BFLOAT16_H
#define OC_MATMUL_BFLOAT16_H

#include "matmul.h"
#include "multiply_bfloat16.h"

typedef oc_matmul_job oc_bfloat16_matmul_job;

OC_FUNCTION void oc_bfloat16_matmul_task(oc_frame *frame, const void *job, int64_t task, float *scratch) {
    oc_matmul_block(frame, job, task, scratch, oc_multiply_bfloat16);
}

OC_SHARED void oc_bfloat16_matmul(oc_frame *frame, oc_matmul_job *job) {
    oc_run_matmul(frame, job, oc_bfloat16_matmul_task);
}

#endif

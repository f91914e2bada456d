/* The loops that bound a model's speed. Each returns how much it did, and leaves a result that depends on it all. */
#ifndef ROOFLINE_H
#define ROOFLINE_H

#include <stdint.h>

#define ROOFLINE_BLOCK 1024 /* The `bytes` of roofline_read is a multiple of this. */

typedef enum { ROOFLINE_FLOAT32, ROOFLINE_BFLOAT16, ROOFLINE_INT8 } roofline_arithmetic;

/* Uses the fastest instruction for that arithmetic that the CPU's `features` allow. */
double roofline_multiply(roofline_arithmetic arithmetic, unsigned features, int64_t steps, volatile float *result);
double roofline_read(const float *data, int64_t bytes, int64_t passes, volatile float *result);

#endif

/* The two loops that bound a model's speed. Each returns how much it did, and leaves a result that depends on it all. */
#ifndef ROOFLINE_H
#define ROOFLINE_H

#include <stdint.h>

#define ROOFLINE_BLOCK 1024 /* `bytes` is a multiple of this. */

double roofline_multiply(int64_t steps, float factor, volatile float *result);
double roofline_read(const float *data, int64_t bytes, int64_t passes, volatile float *result);

#endif

#include "roofline.h"
#include "simd.h"

/* Enough independent sums to hide the latency of every multiply unit, and few enough to stay in registers. */
#define CHAINS (OC_REGISTERS * 3 / 4)
/* Prefetchers follow several streams at once, so one alone does not reach what memory can give. */
#define STREAMS 8

static float total(const oc_vector *sums, int count) {
    float sum = 0;
    for (int each = 0; each < count; each++)
        for (int lane = 0; lane < OC_LANES; lane++) sum += sums[each][lane];
    return sum;
}

double roofline_multiply(int64_t steps, float factor, volatile float *result) {
    oc_vector sums[CHAINS], kept[CHAINS], scale = oc_splat(factor);
    OC_UNROLL for (int chain = 0; chain < CHAINS; chain++) sums[chain] = oc_splat(factor + (float)chain);
    for (int64_t step = 0; step < steps; step++) {
        OC_UNROLL for (int chain = 0; chain < CHAINS; chain++) sums[chain] = oc_fma(sums[chain], scale, scale);
    }
    OC_UNROLL for (int chain = 0; chain < CHAINS; chain++) kept[chain] = sums[chain];
    *result = total(kept, CHAINS);
    return 2.0 * OC_LANES * CHAINS * (double)steps;
}

double roofline_read(const float *data, int64_t bytes, int64_t passes, volatile float *result) {
    oc_vector sums[STREAMS] = {{0}}, kept[STREAMS];
    int64_t length = bytes / (int64_t)sizeof(float) / STREAMS;
    for (int64_t pass = 0; pass < passes; pass++)
        for (int64_t at = 0; at < length; at += OC_LANES) {
            OC_UNROLL for (int stream = 0; stream < STREAMS; stream++)
                sums[stream] += oc_load(data + stream * length + at, OC_LANES);
        }
    OC_UNROLL for (int stream = 0; stream < STREAMS; stream++) kept[stream] = sums[stream];
    *result = total(kept, STREAMS);
    return (double)bytes * (double)passes;
}

#include "microkernels.h"
#include "roofline.h"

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

/* Returns how many times `multiply_add` ran, in lanes. */
OC_INLINE double repeat(oc_vector multiply_add(oc_vector, oc_vector, oc_vector), int64_t steps, volatile float *result) {
    oc_vector sums[CHAINS], kept[CHAINS];
    volatile float half = 0.5f;
    const oc_vector factor = oc_splat(half);
    OC_UNROLL for (int chain = 0; chain < CHAINS; chain++) sums[chain] = factor + (float)chain;
    for (int64_t step = 0; step < steps; step++) {
        /* Each product depends on its sum, so that the compiler cannot compute it once. */
        OC_UNROLL for (int chain = 0; chain < CHAINS; chain++) sums[chain] = multiply_add(sums[chain], sums[chain], factor);
    }
    OC_UNROLL for (int chain = 0; chain < CHAINS; chain++) kept[chain] = sums[chain];
    *result = total(kept, CHAINS);
    return OC_LANES * CHAINS * (double)steps;
}

OC_INLINE oc_vector float32_step(oc_vector sum, oc_vector x, oc_vector factor) { return oc_fma(x, factor, factor); }

#define INT8_STEP(isa)                                                                                                 \
    OC_INLINE oc_vector isa##_step(oc_vector sum, oc_vector x, oc_vector factor) {                                     \
        return (oc_vector)oc_##isa.dot((oc_mask)sum, (oc_mask)x, (oc_mask)factor);                                     \
    }
OC_INT8_ISAS(INT8_STEP)

double roofline_multiply(roofline_arithmetic arithmetic, unsigned features, int64_t steps, volatile float *result) {
    const oc_frame frame = {.features = features};
#define TRY_INT8(isa)                                                                                                  \
    if (arithmetic == ROOFLINE_INT8 && oc_int8_isa_suits(&oc_##isa, &frame, OC_INT16_PAIRS))                          \
        return 8 * repeat(isa##_step, steps, result);
#define TRY_BFLOAT16(isa)                                                                                              \
    if (arithmetic == ROOFLINE_BFLOAT16 && (features & oc_##isa.features) == oc_##isa.features)                        \
        return 4 * repeat(oc_##isa.dot, steps, result);
    OC_INT8_ISAS(TRY_INT8)
    OC_BFLOAT16_ISAS(TRY_BFLOAT16)
    return 2 * repeat(float32_step, steps, result);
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

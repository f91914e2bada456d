/* The loops of roofline.h, compiled for the widest vectors that the machine has. */
#include "microkernels.h"
#include "roofline.h"

/* These are enough independent sums to hide the latency of every multiply unit, and few enough for the registers. */
#define CHAINS (OC_REGISTERS * 3 / 4)
/* Prefetchers follow several streams at once, so one alone does not reach what memory can give. */
#define STREAMS 8

static float add_up(const oc_vector *sums, int count) {
    float sum = 0;
    for (int vector = 0; vector < count; vector++)
        for (int lane = 0; lane < OC_LANES; lane++) sum += sums[vector][lane];
    return sum;
}

/* Returns how many times `multiply_add` ran, in lanes. */
OC_INLINE double repeat(oc_vector multiply_add(oc_vector, oc_vector, oc_vector), int64_t steps,
                        volatile float *result) {
    oc_vector sums[CHAINS], kept[CHAINS];
    volatile float half = 0.5f;
    const oc_vector factor = oc_splat(half);
    OC_UNROLLED_FOR (int chain = 0; chain < CHAINS; chain++) sums[chain] = factor + (float)chain;
    for (int64_t step = 0; step < steps; step++) {
        /* Each product depends on its sum, so that the compiler cannot compute it once. */
        OC_UNROLLED_FOR (int chain = 0; chain < CHAINS; chain++)
            sums[chain] = multiply_add(sums[chain], sums[chain], factor);
    }
    OC_UNROLLED_FOR (int chain = 0; chain < CHAINS; chain++) kept[chain] = sums[chain];
    *result = add_up(kept, CHAINS);
    return OC_LANES * CHAINS * (double)steps;
}

OC_INLINE oc_vector float32_step(oc_vector sum, oc_vector x, oc_vector factor) { return oc_fma(x, factor, factor); }

#define INT8_STEP(isa)                                                                                                 \
    OC_INLINE oc_vector isa##_step(oc_vector sum, oc_vector x, oc_vector factor) {                                     \
        return (oc_vector)oc_##isa.dot((oc_mask)sum, (oc_mask)x, (oc_mask)factor);                                     \
    }
OC_INT8_ISAS(INT8_STEP)

/* The operations in one lane of one instruction: a multiply and an add for each element that the lane holds. */
enum { FLOAT32_OPERATIONS = 2, BFLOAT16_OPERATIONS = 4, INT8_OPERATIONS = 8 };

double roofline_multiply(roofline_arithmetic arithmetic, unsigned features, int64_t steps, volatile float *result) {
    const oc_frame frame = {.features = features};
#define TRY_INT8(isa)                                                                                                  \
    if (arithmetic == ROOFLINE_INT8 && oc_int8_isa_suits(&oc_##isa, &frame, OC_INT16_PAIRS))                           \
        return INT8_OPERATIONS * repeat(isa##_step, steps, result);
#define TRY_BFLOAT16(isa)                                                                                              \
    if (arithmetic == ROOFLINE_BFLOAT16 && (features & oc_##isa.features) == oc_##isa.features)                        \
        return BFLOAT16_OPERATIONS * repeat(oc_##isa.dot, steps, result);
    OC_INT8_ISAS(TRY_INT8)
    OC_BFLOAT16_ISAS(TRY_BFLOAT16)
    return FLOAT32_OPERATIONS * repeat(float32_step, steps, result);
}

double roofline_read(const float *data, int64_t bytes, int64_t passes, volatile float *result) {
    oc_vector sums[STREAMS] = {{0}};
    oc_vector kept[STREAMS];
    int64_t length = bytes / (int64_t)sizeof(float) / STREAMS;
    for (int64_t pass = 0; pass < passes; pass++)
        for (int64_t offset = 0; offset < length; offset += OC_LANES) {
            OC_UNROLLED_FOR (int stream = 0; stream < STREAMS; stream++)
                sums[stream] += oc_load(data + stream * length + offset, OC_LANES);
        }
    OC_UNROLLED_FOR (int stream = 0; stream < STREAMS; stream++) kept[stream] = sums[stream];
    *result = add_up(kept, STREAMS);
    return (double)bytes * (double)passes;
}

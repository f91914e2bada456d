/* The loaders for panels of float16 and bfloat16 weights. */
#ifndef OC_HALVES_H
#define OC_HALVES_H

#include "loader.h"

OC_INLINE oc_vector oc_float16_weights(const void *panel, int64_t step, int lane) {
    return oc_load_float16((const uint16_t *)panel + step * OC_PANEL + lane, OC_LANES);
}
OC_LOADER(float16)

OC_INLINE oc_vector oc_bfloat16_weights(const void *panel, int64_t step, int lane) {
    return oc_load_bfloat16((const uint16_t *)panel + step * OC_PANEL + lane, OC_LANES);
}
OC_LOADER(bfloat16)

#endif

/* Logits filters and sampling, by the rules of transformers' `generate`. A forbidden token's logit is -infinity. */
#ifndef OC_SAMPLING_H
#define OC_SAMPLING_H

#include <math.h>
#include <stdlib.h>

#include "vector_math.h"

enum { OC_END_OF_LIST = -1 }; /* Every list of tokens ends with this. */

/* One row of logits, which the filters change in place. */
typedef struct {
    float *values;
    int64_t count;
    float *scratch; /* This has room for `count` floats, and for one for each token so far. */
} oc_logits;

OC_FUNCTION bool oc_is_listed(const int64_t *list, int64_t token) {
    while (*list != OC_END_OF_LIST && *list != token) list++;
    return *list != OC_END_OF_LIST;
}

OC_FUNCTION void oc_forbid(oc_logits logits, const int64_t *list) {
    for (; *list != OC_END_OF_LIST; list++) logits.values[*list] = -INFINITY;
}

/* Load the vector of logits from `token` on. Past the last, its lanes are -infinity. */
OC_INLINE oc_vector oc_load_logits(oc_logits logits, int64_t token) {
    if (__builtin_expect(token + OC_LANES <= logits.count, true)) return oc_load(logits.values + token, OC_LANES);
    const int64_t count = logits.count - token;
    return oc_select(oc_first_lanes(count), oc_load(logits.values + token, count), oc_splat(-INFINITY));
}

OC_INLINE void oc_store_logits(oc_logits logits, int64_t token, oc_vector values) {
    oc_store(logits.values + token, values, oc_min(OC_LANES, logits.count - token));
}

OC_FUNCTION void oc_forbid_below(oc_logits logits, float threshold) {
    for (int64_t token = 0; token < logits.count; token += OC_LANES) {
        const oc_vector values = oc_load_logits(logits, token);
        oc_store_logits(logits, token, oc_select(values < threshold, oc_splat(-INFINITY), values));
    }
}

OC_FUNCTION void oc_divide_logits(oc_logits logits, float divisor) {
    for (int64_t token = 0; token < logits.count; token += OC_LANES)
        oc_store_logits(logits, token, oc_load_logits(logits, token) / divisor);
}

/* Return the largest logit, or NaN if any is. */
OC_FUNCTION float oc_highest_logit(oc_logits logits) {
    oc_vector even = oc_splat(-INFINITY), odd = even;
    oc_mask is_nan = {0};
    for (int64_t token = 0; token < logits.count; token += OC_LANES) {
        const oc_vector values = oc_load_logits(logits, token), larger = oc_larger(values, even);
        is_nan |= values != values;
        even = odd; /* Two chains take turns, which hides their latency. */
        odd = larger;
    }
    for (int lane = 0; lane < OC_LANES; lane++)
        if (is_nan[lane]) return NAN;
    return oc_largest_lane(oc_larger(even, odd));
}

/* Return the first token with this logit, which one of them has. */
OC_FUNCTION int64_t oc_first_token_with(oc_logits logits, float logit) {
    int64_t token = 0;
    while (logits.values[token] != logit) token++;
    return token;
}

/* Turn logits into log-probabilities. The largest must be finite. */
OC_FUNCTION void oc_log_softmax(oc_logits logits) {
    const float highest = oc_highest_logit(logits);
    oc_wide totals = oc_wide_zero();
    for (int64_t token = 0; token < logits.count; token += OC_LANES) {
        oc_vector terms = oc_load_logits(logits, token) - highest;
        oc_exp_negative(&terms, 1);
        totals = oc_add_wide(totals, terms);
    }
    const float log_total = logf(oc_add_lanes(oc_wide_to_float(totals)));
    for (int64_t token = 0; token < logits.count; token += OC_LANES)
        oc_store_logits(logits, token, oc_load_logits(logits, token) - highest - log_total);
}

/* Forbid every token but those in the list. An empty list forces nothing. */
OC_FUNCTION void oc_force(oc_logits logits, const int64_t *list) {
    if (*list == OC_END_OF_LIST) return;
    for (int64_t token = 0; token < logits.count; token++)
        logits.values[token] = oc_is_listed(list, token) ? 0 : -INFINITY;
}

/* Make the tokens so far less likely. All are read before any is written, so one that recurs is penalised once. */
OC_FUNCTION void oc_penalise_repeats(oc_logits logits, const int64_t *tokens, int64_t length, float penalty) {
    for (int64_t index = 0; index < length; index++) logits.scratch[index] = logits.values[tokens[index]];
    for (int64_t index = 0; index < length; index++) {
        const float logit = logits.scratch[index];
        logits.values[tokens[index]] = logit < 0 ? logit * penalty : logit / penalty;
    }
}

/* Lower each token of the reply by `presence` once, and by `frequency` for every time that it occurs. */
OC_FUNCTION void oc_penalise_presence(oc_logits logits, const int64_t *reply, int64_t length, float presence,
                                      float frequency) {
    float *counts = logits.scratch;
    for (int64_t index = 0; index < length; index++) counts[reply[index]] = 0;
    for (int64_t index = 0; index < length; index++) counts[reply[index]]++;
    for (int64_t index = 0; index < length; index++) {
        const int64_t token = reply[index];
        if (counts[token] > 0) logits.values[token] -= presence + frequency * counts[token];
        counts[token] = 0;
    }
}

/* Return whether the tokens so far end in all of a phrase but its last token. */
OC_FUNCTION bool oc_ends_in_all_but_last(const int64_t *tokens, int64_t length, const int64_t *phrase,
                                         int64_t phrase_length) {
    const int64_t prefix = phrase_length - 1;
    return prefix <= length && memcmp(tokens + length - prefix, phrase, (size_t)prefix * sizeof *phrase) == 0;
}

/* Forbid the token that would complete a phrase. */
OC_FUNCTION void oc_forbid_completion(oc_logits logits, const int64_t *tokens, int64_t length, const int64_t *phrase,
                                      int64_t phrase_length) {
    if (oc_ends_in_all_but_last(tokens, length, phrase, phrase_length))
        logits.values[phrase[phrase_length - 1]] = -INFINITY;
}

/* Return the k-th largest logit, which is the root of a min-heap that holds the k largest so far. */
OC_FUNCTION float oc_top_k_threshold(oc_logits logits, int64_t k) {
    float *heap = logits.scratch;
    for (int64_t node = 0; node < k; node++) heap[node] = -INFINITY;
    for (int64_t token = 0; token < logits.count; token++) {
        const float logit = logits.values[token];
        if (logit <= heap[0]) continue;
        int64_t node = 0;
        for (int64_t child = 1; child < k; node = child, child = 2 * node + 1) {
            if (child + 1 < k && heap[child + 1] < heap[child]) child++;
            if (heap[child] >= logit) break;
            heap[node] = heap[child];
        }
        heap[node] = logit;
    }
    return heap[0];
}

/* Return a token's probability, unnormalised so that the likeliest token's is 1. */
OC_INLINE double oc_probability(float logit, float highest) { return logit == -INFINITY ? 0 : expf(logit - highest); }

OC_FUNCTION double oc_total_probability(oc_logits logits, float highest) {
    double total = 0;
    for (int64_t token = 0; token < logits.count; token++) total += oc_probability(logits.values[token], highest);
    return total;
}

OC_FUNCTION int oc_compare_logits(const void *first, const void *second) {
    const float left = *(const float *)first, right = *(const float *)second;
    return (left > right) - (left < right);
}

/* Return the lowest logit of the fewest tokens whose probabilities add up to `top_p`. */
OC_FUNCTION float oc_top_p_threshold(oc_logits logits, float highest, double top_p) {
    double droppable = (1 - top_p) * oc_total_probability(logits, highest);
    /* Even if all tokens were this unlikely they would all be dropped, so they need no sorting. */
    const double negligible = droppable / (double)logits.count;
    size_t candidates = 0;
    for (int64_t token = 0; token < logits.count; token++) {
        const double probability = oc_probability(logits.values[token], highest);
        if (probability > negligible) logits.scratch[candidates++] = logits.values[token];
        else droppable -= probability;
    }
    qsort(logits.scratch, candidates, sizeof *logits.scratch, oc_compare_logits);
    for (size_t index = 0; index < candidates; index++) {
        droppable -= oc_probability(logits.scratch[index], highest);
        if (droppable < 0) return logits.scratch[index];
    }
    return highest;
}

/* This is SplitMix64's mixing function. */
OC_FUNCTION uint64_t oc_splitmix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
    return bits ^ bits >> 31;
}

/* Return a number from 0 up to 1 that depends on `seed` and `step` alone, so that no generator state is kept. */
OC_FUNCTION double oc_uniform(uint64_t seed, int64_t step) {
    const uint64_t bits = oc_splitmix(oc_splitmix(seed) + (uint64_t)(step + 1) * 0x9e3779b97f4a7c15u);
    return (double)(bits >> 11) * 0x1p-53;
}

/* Draw a token by its probability. */
OC_FUNCTION int64_t oc_draw_token(oc_logits logits, int64_t greedy_token, uint64_t seed, int64_t step) {
    const float highest = logits.values[greedy_token];
    double remaining = oc_uniform(seed, step) * oc_total_probability(logits, highest);
    for (int64_t token = 0; token < logits.count; token++) {
        remaining -= oc_probability(logits.values[token], highest);
        if (remaining < 0) return token;
    }
    return greedy_token;
}

#endif

/* Logits filters and sampling, by the rules of transformers' `generate`. A forbidden token's logit is -infinity. */
#ifndef OC_SAMPLING_H
#define OC_SAMPLING_H

#include <math.h>
#include <stdlib.h>

#include "scalar.h"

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

OC_FUNCTION void oc_forbid_below(oc_logits logits, float threshold) {
    for (int64_t token = 0; token < logits.count; token++)
        logits.values[token] = logits.values[token] < threshold ? -INFINITY : logits.values[token];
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

/* Forbid the last token of a phrase if the tokens so far end in all its others. */
OC_FUNCTION void oc_forbid_completion(oc_logits logits, const int64_t *tokens, int64_t length, const int64_t *phrase,
                                      int64_t phrase_length) {
    const int64_t prefix = phrase_length - 1;
    if (prefix <= length && memcmp(tokens + length - prefix, phrase, (size_t)prefix * sizeof *phrase) == 0)
        logits.values[phrase[prefix]] = -INFINITY;
}

/* Return the first token with the largest logit, or the first whose logit is NaN. */
OC_FUNCTION int64_t oc_greedy_token(oc_logits logits) {
    int64_t best = 0;
    float highest = -INFINITY;
    for (int64_t token = 0; token < logits.count; token++) {
        if (__builtin_expect(logits.values[token] <= highest, true)) continue;
        best = token;
        highest = logits.values[token];
        if (isnan(highest)) break;
    }
    return best;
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

/* Draw a token by its probability. The draw depends on `seed` and `step` alone, so no generator state is kept. */
OC_FUNCTION int64_t oc_draw_token(oc_logits logits, int64_t greedy_token, uint64_t seed, int64_t step) {
    const uint64_t bits = oc_splitmix(oc_splitmix(seed) + (uint64_t)(step + 1) * 0x9e3779b97f4a7c15u);
    const double uniform = (double)(bits >> 11) * 0x1p-53;
    const float highest = logits.values[greedy_token];
    double remaining = uniform * oc_total_probability(logits, highest);
    for (int64_t token = 0; token < logits.count; token++) {
        remaining -= oc_probability(logits.values[token], highest);
        if (remaining < 0) return token;
    }
    return greedy_token;
}

#endif

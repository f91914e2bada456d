/* From logits to a token, by the rules of transformers' `generate`. What may not be chosen gets a logit of -infinity. */
#ifndef OC_SAMPLING_H
#define OC_SAMPLING_H

#include <math.h>
#include <stdlib.h>

#include "scalar.h"

enum { OC_END_OF_LIST = -1 };

typedef struct {
    float *logits;
    int64_t count;
    float *spare; /* Room for `count` floats, and for one for each token so far. */
} oc_scores;

OC_FUNCTION bool oc_is_listed(const int64_t *list, int64_t token) {
    while (*list != OC_END_OF_LIST && *list != token) list++;
    return *list != OC_END_OF_LIST;
}

OC_FUNCTION void oc_forbid(oc_scores scores, const int64_t *list) {
    for (; *list != OC_END_OF_LIST; list++) scores.logits[*list] = -INFINITY;
}

OC_FUNCTION void oc_forbid_below(oc_scores scores, float lowest) {
    for (int64_t token = 0; token < scores.count; token++) scores.logits[token] = scores.logits[token] < lowest ? -INFINITY : scores.logits[token];
}

/* An empty list forces nothing. */
OC_FUNCTION void oc_force(oc_scores scores, const int64_t *list) {
    for (int64_t token = 0; *list != OC_END_OF_LIST && token < scores.count; token++) scores.logits[token] = oc_is_listed(list, token) ? 0 : -INFINITY;
}

/* All are read before any is written, so that a token which recurs is penalised once. */
OC_FUNCTION void oc_penalise(oc_scores scores, const int64_t *tokens, int64_t length, float penalty) {
    for (int64_t at = 0; at < length; at++) scores.spare[at] = scores.logits[tokens[at]];
    for (int64_t at = 0; at < length; at++) scores.logits[tokens[at]] = scores.spare[at] < 0 ? scores.spare[at] * penalty : scores.spare[at] / penalty;
}

/* Forbids the last token of a phrase if the text so far ends in all the others. */
OC_FUNCTION void oc_forbid_completion(oc_scores scores, const int64_t *tokens, int64_t length, const int64_t *phrase, int64_t size) {
    if (size - 1 <= length && memcmp(tokens + length - (size - 1), phrase, (size_t)(size - 1) * sizeof *phrase) == 0)
        scores.logits[phrase[size - 1]] = -INFINITY;
}

OC_FUNCTION int64_t oc_likeliest(oc_scores scores) {
    int64_t best = 0;
    float highest = -INFINITY;
    for (int64_t token = 0; token < scores.count; token++) {
        if (__builtin_expect(scores.logits[token] <= highest, true)) continue;
        highest = scores.logits[best = token];
        if (isnan(highest)) break;
    }
    return best;
}

/* The k-th largest logit: the root of a heap that holds the k largest so far. */
OC_FUNCTION float oc_kth_largest(oc_scores scores, int64_t k) {
    float *heap = scores.spare;
    for (int64_t at = 0; at < k; at++) heap[at] = -INFINITY;
    for (int64_t token = 0; token < scores.count; token++) {
        const float logit = scores.logits[token];
        if (logit <= heap[0]) continue;
        int64_t at = 0;
        for (int64_t child = 1; child < k; at = child, child = 2 * at + 1) {
            if (child + 1 < k && heap[child + 1] < heap[child]) child++;
            if (heap[child] >= logit) break;
            heap[at] = heap[child];
        }
        heap[at] = logit;
    }
    return heap[0];
}

/* In proportion to the token's probability, and 1 for the likeliest. */
OC_INLINE double oc_odds(float logit, float highest) { return logit == -INFINITY ? 0 : expf(logit - highest); }

OC_FUNCTION double oc_total_odds(oc_scores scores, float highest) {
    double total = 0;
    for (int64_t token = 0; token < scores.count; token++) total += oc_odds(scores.logits[token], highest);
    return total;
}

OC_FUNCTION int oc_ascending(const void *one, const void *other) {
    return (*(const float *)one > *(const float *)other) - (*(const float *)one < *(const float *)other);
}

/* The lowest logit of the fewest tokens whose probabilities reach `share`. */
OC_FUNCTION float oc_lowest_of_nucleus(oc_scores scores, float highest, double share) {
    double droppable = (1 - share) * oc_total_odds(scores, highest);
    /* Even if all tokens were this unlikely they would all be dropped, so they need no sorting. */
    const double negligible = droppable / (double)scores.count;
    size_t kept = 0;
    for (int64_t token = 0; token < scores.count; token++) {
        const double odds = oc_odds(scores.logits[token], highest);
        if (odds > negligible) scores.spare[kept++] = scores.logits[token];
        else droppable -= odds;
    }
    qsort(scores.spare, kept, sizeof *scores.spare, oc_ascending);
    for (size_t at = 0; at < kept; at++)
        if ((droppable -= oc_odds(scores.spare[at], highest)) < 0) return scores.spare[at];
    return highest;
}

/* SplitMix64's mixing function. */
OC_FUNCTION uint64_t oc_scramble(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
    return bits ^ bits >> 31;
}

/* Chance depends on `seed` and `turn` alone, so nothing is kept between draws. */
OC_FUNCTION int64_t oc_draw(oc_scores scores, int64_t likeliest, uint64_t seed, int64_t turn) {
    const uint64_t bits = oc_scramble(oc_scramble(seed) + (uint64_t)(turn + 1) * 0x9e3779b97f4a7c15u);
    const float highest = scores.logits[likeliest];
    double rest = (double)(bits >> 11) * 0x1p-53 * oc_total_odds(scores, highest);
    for (int64_t token = 0; token < scores.count; token++)
        if ((rest -= oc_odds(scores.logits[token], highest)) < 0) return token;
    return likeliest;
}

#endif

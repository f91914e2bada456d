/* Prompt lookup guesses that the tokens so far go on as they did where they occurred before.
 *
 * The guesses are further rows of the step, and are kept as far as they are the tokens that get chosen. So they change
 * no token, and only cost time. A long match is seldom chance, so it earns more guesses than a short one, and after a
 * miss a longer match is needed. */
#ifndef OC_PROMPT_LOOKUP_H
#define OC_PROMPT_LOOKUP_H

#include "request.h"

enum { OC_SHORTEST_MATCH = 3, OC_LONGEST_MATCH = 16 };

typedef struct {
    int64_t length;
    const int64_t *following;
    int64_t following_count;
} oc_match;

/* Improve on a match for the end of a sequence, with the latest of the longest among `text`. */
OC_FUNCTION void oc_find_match(const oc_sequence *sequence, const int64_t *text, int64_t text_length, oc_match *best) {
    const int64_t *end = sequence->tokens + sequence->length;
    for (int64_t after = text_length - 1; after > 0 && best->length < OC_LONGEST_MATCH; after--) {
        if (text[after - 1] != end[-1]) continue;
        const int64_t limit = oc_min(OC_LONGEST_MATCH, oc_min(after, sequence->length));
        int64_t length = 1;
        while (length < limit && text[after - 1 - length] == end[-1 - length]) length++;
        if (length > best->length) *best = (oc_match){length, text + after, text_length - after};
    }
}

/* Write up to `limit` guesses after the sequence's tokens, and return how many. */
OC_FUNCTION int64_t oc_guess(const oc_request *request, oc_sequence *sequence, int64_t limit) {
    const oc_generator *model = request->model;
    /* A wrong guess cannot be taken out of a recurrent state, and the others need each token's logits in turn. */
    if (model->page_bytes[OC_STATE_CACHE] || oc_searches_beams(request) || request->options.has_logits_hook) return 0;
    limit = oc_min(oc_min(limit, request->options.prompt_lookup_num_tokens), sequence->capacity - sequence->length - 1);
    if (model->recomputes_at_switch && !sequence->starts_long)
        limit = oc_min(limit, model->rope_switch - sequence->length);
    if (limit <= 0) return 0;
    oc_match match = {0};
    oc_find_match(sequence, sequence->tokens, sequence->length, &match);
    if (model->max_source_tokens) oc_find_match(sequence, request->source.bytes, request->source.positions, &match);
    const int64_t needed = oc_max(request->min_match, OC_SHORTEST_MATCH);
    if (match.length < needed) return 0;
    const int64_t count = oc_min(oc_min(limit, match.following_count), match.length - needed + 2);
    memcpy(sequence->tokens + sequence->length, match.following, (size_t)count * sizeof *match.following);
    return count;
}

/* Adapt to how many of a step's guesses were right. */
OC_FUNCTION void oc_learn_from_guesses(oc_request *request, int64_t right) {
    const int64_t needed = oc_max(request->min_match, OC_SHORTEST_MATCH);
    request->min_match = right > 0 ? needed - 1 : oc_min(needed + 2, OC_LONGEST_MATCH);
}

#endif

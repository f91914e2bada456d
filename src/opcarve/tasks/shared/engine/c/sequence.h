/* A sequence is some tokens, with its share of each kind of cache. It can be made, copied, cut back and freed. */
#ifndef OC_SEQUENCE_H
#define OC_SEQUENCE_H

#include "generator.h"
#include "page_pool.h"
#include "scalar.h"

/* What an encoder is given: tokens or features. */
typedef struct {
    void *bytes;
    size_t size;
    int64_t positions; /* The rows of the encoder's output. */
} oc_source;

/* A source with its keys and values, which all the sequences that attend to it share. */
typedef struct {
    int references;
    oc_source source;
    int32_t pages[];
} oc_encoded;

typedef struct oc_sequence {
    int64_t *tokens;
    int64_t length, capacity;
    int64_t computed;                    /* The caches hold this many of the tokens. */
    int32_t *pages[OC_WINDOW_CACHE + 1]; /* These are the page tables of the first two kinds. */
    int64_t window_start;                /* The pages of the window begin at this position. */
    int32_t state;
    oc_encoded *encoded;
    bool starts_long;         /* Whether all its tokens have LongRoPE's long factors. */
    struct oc_sequence *next; /* This links the sequences of the prefix cache. */
} oc_sequence;

/* The pools of a context. */
typedef struct {
    const oc_generator *model;
    oc_page_pool pools[OC_CACHE_KINDS];
} oc_caches;

OC_INLINE int64_t oc_pages_for(int64_t tokens) { return oc_ceil_divide(tokens, OC_PAGE_LENGTH); }
OC_INLINE bool oc_has_cache(const oc_caches *caches, int kind) { return caches->pools[kind].page_bytes > 0; }

OC_FUNCTION size_t oc_used_bytes(const oc_caches *caches) {
    size_t bytes = 0;
    for (int kind = 0; kind < OC_CACHE_KINDS; kind++)
        bytes += (size_t)caches->pools[kind].used * caches->pools[kind].page_bytes;
    return bytes;
}

/* Return an empty sequence with room for `capacity` tokens, or null. */
OC_FUNCTION oc_sequence *oc_new_sequence(int64_t capacity) {
    const size_t table_bytes = (size_t)oc_pages_for(capacity) * sizeof(int32_t);
    oc_sequence *sequence = malloc(sizeof *sequence + (size_t)capacity * sizeof(int64_t) + 2 * table_bytes);
    if (!sequence) return NULL;
    *sequence = (oc_sequence){.tokens = (int64_t *)(sequence + 1), .capacity = capacity, .state = OC_NO_PAGE};
    sequence->pages[OC_FULL_CACHE] = (int32_t *)(sequence->tokens + capacity);
    sequence->pages[OC_WINDOW_CACHE] = sequence->pages[OC_FULL_CACHE] + oc_pages_for(capacity);
    for (int64_t page = 0; page < 2 * oc_pages_for(capacity); page++) sequence->pages[OC_FULL_CACHE][page] = OC_NO_PAGE;
    return sequence;
}

OC_FUNCTION void oc_drop_encoded(oc_caches *caches, oc_encoded **place) {
    oc_encoded *encoded = *place;
    *place = NULL;
    if (!encoded || --encoded->references > 0) return;
    for (int64_t page = 0; page < oc_pages_for(encoded->source.positions); page++)
        oc_drop_page(&caches->pools[OC_SOURCE_CACHE], &encoded->pages[page]);
    free(encoded);
}

OC_FUNCTION void oc_attend_to(oc_caches *caches, oc_sequence *sequence, oc_encoded *encoded) {
    if (encoded) encoded->references++;
    oc_drop_encoded(caches, &sequence->encoded);
    sequence->encoded = encoded;
}

/* Return the first position that the window of the token at `position` sees. */
OC_INLINE int64_t oc_start_of_window(const oc_caches *caches, int64_t position) {
    return oc_max(position - caches->model->window + 1, 0);
}

/* Return the longest prefix, of at most `length` tokens, from which the sequence's caches let another go on. */
OC_FUNCTION int64_t oc_reusable_length(const oc_caches *caches, const oc_sequence *sequence, int64_t length) {
    length = oc_min(length, sequence->computed);
    if (oc_has_cache(caches, OC_STATE_CACHE) && length < sequence->computed) return 0;
    return oc_start_of_window(caches, length) >= sequence->window_start ? length : 0;
}

/* Keep only the first `length` tokens in the caches. That must be a reusable length, as 0 always is. */
OC_FUNCTION void oc_cut_back(oc_caches *caches, oc_sequence *sequence, int64_t length) {
    for (int kind = OC_FULL_CACHE; kind <= OC_WINDOW_CACHE; kind++)
        for (int64_t page = oc_pages_for(length); page < oc_pages_for(sequence->capacity); page++)
            oc_drop_page(&caches->pools[kind], &sequence->pages[kind][page]);
    sequence->computed = length;
    if (length > 0) return;
    oc_drop_page(&caches->pools[OC_STATE_CACHE], &sequence->state);
    sequence->window_start = 0;
}

/* Give up all that the sequence has in the caches. Its tokens can be computed again. */
OC_FUNCTION void oc_uncache(oc_caches *caches, oc_sequence *sequence) {
    oc_cut_back(caches, sequence, 0);
    oc_drop_encoded(caches, &sequence->encoded);
}

OC_FUNCTION void oc_free_sequence(oc_caches *caches, oc_sequence *sequence) {
    if (sequence) oc_uncache(caches, sequence);
    free(sequence);
}

/* Free the pages that the window has left behind. */
OC_FUNCTION void oc_slide_window(oc_caches *caches, oc_sequence *sequence) {
    if (!oc_has_cache(caches, OC_WINDOW_CACHE)) return;
    const int64_t first_needed = oc_start_of_window(caches, sequence->computed);
    for (; sequence->window_start + OC_PAGE_LENGTH <= first_needed; sequence->window_start += OC_PAGE_LENGTH)
        oc_drop_page(&caches->pools[OC_WINDOW_CACHE],
                     &sequence->pages[OC_WINDOW_CACHE][sequence->window_start / OC_PAGE_LENGTH]);
}

/* Replace what `to` has in the caches by a reusable prefix of `from`, which has the same first `length` tokens. */
OC_FUNCTION void oc_share_prefix(oc_caches *caches, oc_sequence *to, const oc_sequence *from, int64_t length) {
    oc_cut_back(caches, to, 0);
    for (int kind = OC_FULL_CACHE; kind <= OC_WINDOW_CACHE; kind++)
        for (int64_t page = 0; page < oc_pages_for(length); page++)
            to->pages[kind][page] = oc_share_page(&caches->pools[kind], from->pages[kind][page]);
    if (length > 0) {
        to->state = oc_share_page(&caches->pools[OC_STATE_CACHE], from->state);
        to->window_start = from->window_start;
    }
    to->computed = length;
    to->starts_long = from->starts_long;
    oc_attend_to(caches, to, from->encoded);
    oc_slide_window(caches, to);
}

/* Make `to` a copy of the first `length` tokens of `from`, which are at least those that it has computed. */
OC_FUNCTION void oc_copy_sequence(oc_caches *caches, oc_sequence *to, const oc_sequence *from, int64_t length) {
    memcpy(to->tokens, from->tokens, (size_t)length * sizeof *to->tokens);
    to->length = length;
    oc_share_prefix(caches, to, from, from->computed);
}

/* Return the bytes of the new pages that computing the tokens up to `end` would take. A window reuses its own. */
OC_FUNCTION size_t oc_bytes_to_reach(const oc_caches *caches, const oc_sequence *sequence, int64_t end) {
    size_t bytes = 0;
    for (int kind = OC_FULL_CACHE; kind <= OC_WINDOW_CACHE; kind++) {
        const int64_t last = kind == OC_WINDOW_CACHE ? oc_min(end, sequence->computed + OC_MAX_ROWS) : end;
        for (int64_t page = sequence->computed / OC_PAGE_LENGTH; page < oc_pages_for(last); page++)
            if (!oc_is_writable(&caches->pools[kind], sequence->pages[kind][page]))
                bytes += caches->pools[kind].page_bytes;
    }
    const oc_page_pool *states = &caches->pools[OC_STATE_CACHE];
    return oc_is_writable(states, sequence->state) ? bytes : bytes + states->page_bytes;
}

/* Give the sequence pages of its own for the tokens that it is about to compute, up to `end`. */
OC_FUNCTION bool oc_prepare_to_write(oc_caches *caches, oc_sequence *sequence, int64_t end) {
    for (int kind = OC_FULL_CACHE; kind <= OC_WINDOW_CACHE; kind++) {
        if (!oc_has_cache(caches, kind)) continue;
        for (int64_t page = sequence->computed / OC_PAGE_LENGTH; page < oc_pages_for(end); page++)
            if (!oc_make_writable(&caches->pools[kind], &sequence->pages[kind][page])) return false;
    }
    if (!oc_has_cache(caches, OC_STATE_CACHE)) return true;
    oc_page_pool *states = &caches->pools[OC_STATE_CACHE];
    if (!oc_make_writable(states, &sequence->state)) return false;
    if (sequence->computed == 0) memset(oc_page_address(states, sequence->state), 0, states->page_bytes);
    return true;
}

OC_FUNCTION bool oc_is_same_source(const oc_source *first, const oc_source *second) {
    return first->size == second->size && (first->size == 0 || memcmp(first->bytes, second->bytes, first->size) == 0);
}

/* Return how many tokens two sequences begin with alike, up to `limit`. With other sources or factors, none count. */
OC_FUNCTION int64_t oc_common_length(const oc_sequence *first, const oc_sequence *second, int64_t limit) {
    if (first->encoded != second->encoded || first->starts_long != second->starts_long) return 0;
    limit = oc_min(limit, oc_min(first->length, second->length));
    int64_t length = 0;
    while (length < limit && first->tokens[length] == second->tokens[length]) length++;
    return length;
}

#endif

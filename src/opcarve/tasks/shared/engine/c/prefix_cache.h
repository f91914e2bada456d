/* The prefix cache keeps finished sequences and checkpoints, so that a prompt is computed only from where it is new.
 *
 * A checkpoint is a copy of a sequence in the middle of its prompt. It is needed where the caches cannot be cut back:
 * a recurrent state can only go on, and a sliding window frees what it has passed. */
#ifndef OC_PREFIX_CACHE_H
#define OC_PREFIX_CACHE_H

#include "sequence.h"

enum {
    OC_MAX_KEPT_SEQUENCES = 64,
    /* Checkpoints lie 8, 32, 128, ... tokens before a prompt's end. An edit then costs at most four times its distance
     * from the end. The nearest is for the next turn, whose template may drop the opening of this reply. */
    OC_NEAREST_CHECKPOINT = 8,
    OC_CHECKPOINT_SPACING = 4,
};

typedef struct {
    oc_sequence *newest; /* The list goes from the most to the least recently used. */
    int count;
} oc_prefix_cache;

OC_FUNCTION oc_sequence *oc_unlink(oc_prefix_cache *cache, oc_sequence **link) {
    oc_sequence *sequence = *link;
    *link = sequence->next;
    cache->count--;
    return sequence;
}

OC_FUNCTION void oc_link_as_newest(oc_prefix_cache *cache, oc_sequence *sequence) {
    sequence->next = cache->newest;
    cache->newest = sequence;
    cache->count++;
}

/* Free the least recently used sequence, and return whether there was one. */
OC_FUNCTION bool oc_evict_oldest(oc_caches *caches, oc_prefix_cache *cache) {
    oc_sequence **link = &cache->newest;
    if (!*link) return false;
    while ((*link)->next) link = &(*link)->next;
    oc_free_sequence(caches, oc_unlink(cache, link));
    return true;
}

OC_FUNCTION void oc_evict_all(oc_caches *caches, oc_prefix_cache *cache) {
    while (cache->newest) oc_free_sequence(caches, oc_unlink(cache, &cache->newest));
}

/* Return whether `first` can give another sequence all that `second` can. */
OC_FUNCTION bool oc_covers(const oc_caches *caches, const oc_sequence *first, const oc_sequence *second) {
    const int64_t common = oc_common_length(first, second, second->computed);
    return oc_reusable_length(caches, first, common) == second->computed && first->window_start <= second->window_start;
}

/* Keep a copy of a sequence as far as it has been computed. No kept sequence stays that another covers. */
OC_FUNCTION void oc_keep_copy(oc_caches *caches, oc_prefix_cache *cache, const oc_sequence *original) {
    oc_sequence *sequence = original->computed > 0 ? oc_new_sequence(original->computed) : NULL;
    if (!sequence) return;
    oc_copy_sequence(caches, sequence, original, original->computed);
    for (oc_sequence **link = &cache->newest; *link;) {
        if (oc_covers(caches, *link, sequence)) {
            oc_free_sequence(caches, sequence);
            sequence = oc_unlink(cache, link);
        } else if (oc_covers(caches, sequence, *link)) {
            oc_free_sequence(caches, oc_unlink(cache, link));
        } else {
            link = &(*link)->next;
        }
    }
    oc_link_as_newest(cache, sequence);
    if (cache->count > OC_MAX_KEPT_SEQUENCES) oc_evict_oldest(caches, cache);
}

/* Let a sequence take as much of its first `limit` tokens from `donor` as that has, if this is more than it has now. */
OC_FUNCTION bool oc_reuse_if_longer(oc_caches *caches, oc_sequence *sequence, const oc_sequence *donor, int64_t limit) {
    if (donor->computed <= sequence->computed) return false;
    const int64_t length = oc_reusable_length(caches, donor, oc_common_length(sequence, donor, limit));
    if (length <= sequence->computed) return false;
    oc_share_prefix(caches, sequence, donor, length);
    return true;
}

/* Give a sequence the longest kept prefix of all its tokens but the last, whose logits are needed. */
OC_FUNCTION void oc_reuse_kept_prefix(oc_caches *caches, oc_prefix_cache *cache, oc_sequence *sequence) {
    oc_sequence **best = NULL;
    for (oc_sequence **link = &cache->newest; *link; link = &(*link)->next)
        if (oc_reuse_if_longer(caches, sequence, *link, sequence->length - 1)) best = link;
    if (best) oc_link_as_newest(cache, oc_unlink(cache, best));
}

/* Return the next position at which to keep a checkpoint of a prompt, or else the sequence's length. Another prompt is
 * known to depart from this one at `branch_point`, as at the end of a system prompt. */
OC_FUNCTION int64_t oc_next_checkpoint(const oc_caches *caches, const oc_sequence *sequence, int64_t prompt_length,
                                       int64_t branch_point) {
    int64_t earliest = oc_max(sequence->computed + 1, OC_NEAREST_CHECKPOINT);
    if (!oc_has_cache(caches, OC_STATE_CACHE)) {
        const int64_t window = caches->model->window;
        if (!oc_has_cache(caches, OC_WINDOW_CACHE) || sequence->capacity < window + OC_PAGE_LENGTH)
            return sequence->length;
        /* Until its window slides, a checkpoint can be cut back to any length, so one serves for all of those. */
        const int64_t unslid = oc_min(window, prompt_length - 1);
        if (unslid >= earliest) return unslid;
    }
    int64_t next = branch_point >= earliest ? branch_point : sequence->length;
    for (int64_t distance = OC_NEAREST_CHECKPOINT; prompt_length - distance >= earliest;
         distance *= OC_CHECKPOINT_SPACING)
        next = oc_min(next, prompt_length - distance);
    return next;
}

#endif

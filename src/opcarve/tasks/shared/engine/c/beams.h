/* One step of beam search, by the rules of transformers' `generate`. A beam that forks is a copy of its sequence. */
#ifndef OC_BEAMS_H
#define OC_BEAMS_H

#include "request.h"

enum { OC_STOPS_WHEN_UNLIKELY, OC_STOPS_WHEN_FULL, OC_STOPS_WHEN_IMPOSSIBLE }; /* The values of early_stopping. */

/* A running beam with one more token. */
typedef struct {
    int64_t parent, token;
    float score;
    float rank; /* The candidates are chosen by this: the score, with noise when sampling. */
} oc_candidate;

/* Some candidates, by falling rank. */
typedef struct {
    oc_candidate *items;
    int64_t count, capacity;
} oc_candidates;

OC_INLINE float oc_rank_to_beat(const oc_candidates *best) {
    return best->count < best->capacity ? -INFINITY : best->items[best->count - 1].rank;
}

OC_FUNCTION void oc_insert_candidate(oc_candidates *best, oc_candidate candidate) {
    int64_t place = best->count < best->capacity ? best->count++ : best->count - 1;
    for (; place > 0 && candidate.rank > best->items[place - 1].rank; place--)
        best->items[place] = best->items[place - 1];
    best->items[place] = candidate;
}

/* Filter every beam's log-probabilities, and find the best candidates. Return why there are none, or null. */
OC_FUNCTION const char *oc_find_candidates(const oc_request *request, float *scratch, oc_candidates *best) {
    const oc_generator *model = request->model;
    const oc_generate_options *options = &request->options;
    const float temperature = (float)oc_temperature(model, options);
    for (int64_t parent = 0; parent < request->running; parent++) {
        const oc_beam *beam = &request->beams[parent];
        const oc_history history = oc_history_of(request, beam);
        const oc_logits logits = {beam->logits, model->vocabulary_size, scratch};
        oc_apply_rules(&history, logits);
        const float highest = oc_highest_logit(logits);
        if (isnan(highest)) return oc_obstacle_to_choice(highest);
        if (isfinite(highest) && temperature > 0)
            oc_apply_sampling_filters(options, logits, temperature, best->capacity / options->num_beams);
        if (isfinite(highest) && model->renormalizes) oc_log_softmax(logits);
        const int64_t first_draw = (history.generated * options->num_beams + parent) * logits.count;
        for (int64_t token = 0; token < logits.count; token++) {
            const float score = logits.values[token] + beam->score;
            float rank = score;
            /* The highest sums with Gumbel noise are a sample without replacement. */
            if (temperature > 0 && isfinite(score))
                rank -= logf((float)-log(oc_uniform(options->seed, first_draw + token)));
            if (rank > oc_rank_to_beat(best)) oc_insert_candidate(best, (oc_candidate){parent, token, score, rank});
        }
    }
    /* From here on a sample too goes by its scores. */
    const int64_t count = best->count;
    for (best->count = 0; best->count < count;) {
        oc_candidate candidate = best->items[best->count];
        candidate.rank = candidate.score;
        oc_insert_candidate(best, candidate);
    }
    return count > 0 || request->finished > 0 ? NULL : oc_obstacle_to_choice(-INFINITY);
}

OC_FUNCTION float oc_with_length_penalty(const oc_request *request, float score, int64_t length) {
    return score / (float)pow((double)length, request->options.length_penalty);
}

/* Make `to` a copy of a running beam's tokens and log-probabilities, which shares its caches. */
OC_FUNCTION void oc_copy_beam(oc_caches *caches, const oc_request *request, oc_beam *to, const oc_beam *from) {
    oc_copy_sequence(caches, to->sequence, from->sequence, from->sequence->length);
    const int64_t listed = (from->sequence->length - request->prompt_length) * (1 + request->options.logprobs);
    if (from->logprobs) memcpy(to->logprobs, from->logprobs, (size_t)listed * sizeof(oc_logprob));
}

/* Put a candidate among the finished beams, if it is one of the best num_beams so far. */
OC_FUNCTION void oc_finish_candidate(oc_caches *caches, oc_request *request, const oc_candidate *candidate,
                                     int reason) {
    oc_beam *finished = oc_finished_beams(request);
    const oc_beam *parent = &request->beams[candidate->parent];
    const float score = oc_with_length_penalty(request, candidate->score, oc_history_of(request, parent).generated + 1);
    const bool is_full = request->finished == request->options.num_beams;
    if (is_full && !(score > finished[request->finished - 1].score)) return;
    int64_t place = is_full ? request->finished - 1 : request->finished++;
    oc_beam beam = finished[place];
    oc_copy_beam(caches, request, &beam, parent);
    oc_uncache(caches, beam.sequence);
    oc_append_token(request, &beam, candidate->token, parent->logits);
    beam.score = score;
    beam.finish_reason = reason;
    for (; place > 0 && score > finished[place - 1].score; place--) finished[place] = finished[place - 1];
    finished[place] = beam;
}

/* Make these candidates the running beams. A parent's first child takes its place, and others the places left free. */
OC_FUNCTION void oc_advance_beams(oc_caches *caches, oc_request *request, const oc_candidate *chosen, int64_t count) {
    const int64_t places = request->options.num_beams;
    int64_t place_of[OC_MAX_ROWS];
    bool is_taken[OC_MAX_ROWS] = {false};
    for (int64_t child = 0; child < count; child++) {
        place_of[child] = is_taken[chosen[child].parent] ? OC_NOT_SET : chosen[child].parent;
        is_taken[chosen[child].parent] = true;
    }
    int64_t free_place = 0;
    for (int64_t child = 0; child < places; child++) {
        if (child < count && place_of[child] != OC_NOT_SET) continue;
        while (is_taken[free_place]) free_place++;
        oc_beam *beam = &request->beams[place_of[child] = free_place++];
        if (child < count) oc_copy_beam(caches, request, beam, &request->beams[chosen[child].parent]);
        else oc_uncache(caches, beam->sequence);
    }
    oc_beam ordered[places];
    for (int64_t child = 0; child < places; child++) {
        ordered[child] = request->beams[place_of[child]];
        if (child >= count) continue;
        oc_append_token(request, &ordered[child], chosen[child].token, request->beams[chosen[child].parent].logits);
        ordered[child].score = chosen[child].score;
    }
    memcpy(request->beams, ordered, sizeof ordered);
    request->running = count;
}

/* Return whether early_stopping ends the search, which it does only when there are num_beams finished ones. */
OC_FUNCTION bool oc_stops_early(oc_request *request) {
    const oc_generate_options *options = &request->options;
    if (request->finished < options->num_beams) return false;
    if (options->early_stopping == OC_STOPS_WHEN_FULL) return true;
    const oc_beam *best = request->beams;
    int64_t length = oc_history_of(request, best).generated;
    if (options->early_stopping == OC_STOPS_WHEN_IMPOSSIBLE && options->length_penalty > 0)
        length = best->sequence->capacity - request->prompt_length;
    return !(oc_with_length_penalty(request, best->score, length) >
             oc_finished_beams(request)[request->finished - 1].score);
}

/* Extend the beams of a request, which all have their log-probabilities. */
OC_FUNCTION void oc_search_beams(oc_caches *caches, oc_request *request, float *scratch) {
    const int64_t beams = request->options.num_beams;
    /* Even if every beam could end with every end token, enough candidates are left to go on. */
    oc_candidates best = {.capacity = oc_max(2, 1 + oc_list_length(request->options.eos_token_id)) * beams};
    best.items = malloc((size_t)best.capacity * sizeof *best.items);
    const char *obstacle =
        best.items ? oc_find_candidates(request, scratch, &best) : "cannot allocate memory for beams";
    if (obstacle) {
        oc_fail_request(caches, request, best.items ? OC_BAD_VALUE : OC_OUT_OF_MEMORY, obstacle);
        free(best.items);
        return;
    }
    int64_t going_on = 0;
    for (int64_t rank = 0; rank < best.count && going_on < beams; rank++) {
        const oc_candidate candidate = best.items[rank];
        const oc_history history = oc_history_of(request, &request->beams[candidate.parent]);
        const int reason = oc_finish_reason(&history, candidate.token);
        if (reason == OC_GOES_ON) best.items[going_on++] = candidate;
        else if (rank < beams) oc_finish_candidate(caches, request, &candidate, reason);
    }
    if (going_on > 0) oc_advance_beams(caches, request, best.items, going_on);
    request->has_ended = going_on == 0 || oc_stops_early(request);
    free(best.items);
}

#endif

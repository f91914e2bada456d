/* The scheduler of continuous batching: which rows run in a step, and what gives way when memory is short.
 *
 * Requests run in the order of their arrival, up to max_sequences. Each has a row for every beam that is decoding, and
 * prompts share the rest of the step in chunks. When the caches are full, kept sequences go first, and then the pages
 * of idle and newer requests, which are computed again later. The oldest always runs, so every request ends. */
#ifndef OC_SCHEDULER_H
#define OC_SCHEDULER_H

#include "engine.h"
#include "prompt_lookup.h"

enum {
    OC_WORTH_WAITING_FOR = 16, /* A prompt waits a step for so many tokens that another is about to compute. */
    OC_CHEAP_ROWS = 12,        /* Guesses fill a step up to these rows, which cost little beside reading the weights. */
};

/* Return whether a request is waiting for its caller: to be unpaused, or to be resumed after its logits hook. */
OC_FUNCTION bool oc_is_idle(const oc_request *request) { return request->is_paused || oc_has_all_logits(request); }

OC_INLINE bool oc_is_runnable(const oc_request *request) { return !request->has_ended && !oc_is_idle(request); }

/* Return whether all that a sequence has left to compute is its last token. */
OC_INLINE bool oc_is_decoding(const oc_sequence *sequence) { return sequence->computed == sequence->length - 1; }

/* Return whether no older request has rows in the step so far. */
OC_INLINE bool oc_comes_first(const oc_batch *batch, const oc_request *request) {
    return batch->span_count == 0 || batch->spans->request == request;
}

OC_FUNCTION bool oc_holds_pages(const oc_request *request) {
    for (int64_t place = 0; place < request->running; place++)
        if (request->beams[place].sequence->computed > 0 || request->beams[place].sequence->encoded) return true;
    return false;
}

/* Free a kept sequence, or else the pages of the newest idle request, or else those of the newest that came after this
 * one. Return whether there was anything to free. */
OC_FUNCTION bool oc_free_some_pages(oc_engine *engine, const oc_request *request) {
    if (oc_evict_oldest(&engine->caches, &engine->kept)) return true;
    oc_request *victim = NULL;
    bool is_newer = false;
    for (oc_request *other = engine->oldest; other; other = other->next) {
        const bool yields = (is_newer || oc_is_idle(other)) && oc_holds_pages(other);
        if (yields && (!victim || oc_is_idle(other) || !oc_is_idle(victim))) victim = other;
        is_newer |= other == request;
    }
    if (victim) oc_uncache_request(&engine->caches, victim);
    return victim != NULL;
}

/* Make room for all the tokens that a sequence has yet to compute, and return whether it may go on. */
OC_FUNCTION bool oc_make_room(oc_engine *engine, const oc_request *request, const oc_sequence *sequence, int64_t end) {
    const oc_caches *caches = &engine->caches;
    const size_t source_pages = sequence->encoded ? 0 : (size_t)oc_pages_for(request->source.positions);
    const size_t source_bytes = source_pages * caches->pools[OC_SOURCE_CACHE].page_bytes;
    while (oc_used_bytes(caches) + oc_bytes_to_reach(caches, sequence, end) + source_bytes > engine->cache_bytes)
        if (!oc_free_some_pages(engine, request)) return oc_comes_first(&engine->batch, request);
    return true;
}

/* Fail a request for which the system has no memory, unless older ones are running and will free theirs. */
OC_FUNCTION void oc_run_out_of_memory(oc_engine *engine, oc_request *request) {
    if (!oc_comes_first(&engine->batch, request)) return;
    engine->batch.span_count = engine->batch.rows = 0;
    const char *cause = "cannot allocate memory for the KV cache; free some, or give a shorter prompt or fewer beams";
    oc_fail_request(&engine->caches, request, OC_OUT_OF_MEMORY, cause);
}

/* Return the request's source if any sequence has it encoded, or else null. */
OC_FUNCTION oc_encoded *oc_find_encoded(const oc_engine *engine, const oc_source *source) {
    for (const oc_sequence *kept = engine->kept.newest; kept; kept = kept->next)
        if (kept->encoded && oc_is_same_source(&kept->encoded->source, source)) return kept->encoded;
    for (const oc_request *other = engine->oldest; other; other = other->next)
        for (const oc_beam *beam = other->beams; beam < other->beams + other->running; beam++) {
            oc_encoded *encoded = beam->sequence->encoded;
            if (encoded && oc_is_same_source(&encoded->source, source)) return encoded;
        }
    return NULL;
}

/* Encode a request's source for a sequence, and return whether that could be done. */
OC_FUNCTION bool oc_encode_for(oc_engine *engine, oc_request *request, oc_sequence *sequence) {
    oc_caches *caches = &engine->caches;
    /* Features are large, and are not given again once others have been. */
    if (caches->model->source_features) oc_evict_all(caches, &engine->kept);
    const int64_t pages = oc_pages_for(request->source.positions);
    const size_t bytes_offset = oc_round_up(sizeof(oc_encoded) + (size_t)pages * sizeof(int32_t), sizeof(int64_t));
    oc_encoded *encoded = malloc(bytes_offset + request->source.size);
    bool has_memory = encoded != NULL;
    if (encoded) {
        *encoded = (oc_encoded){.references = 1, .source = request->source};
        encoded->source.bytes = memcpy((char *)encoded + bytes_offset, request->source.bytes, request->source.size);
        for (int64_t page = 0; page < pages; page++) {
            encoded->pages[page] = OC_NO_PAGE;
            while (has_memory && !oc_make_writable(&caches->pools[OC_SOURCE_CACHE], &encoded->pages[page]))
                has_memory = oc_free_some_pages(engine, request);
        }
    }
    const int status = has_memory ? oc_run_encoder(engine->context, caches, &engine->batch, encoded) : OC_OUT_OF_MEMORY;
    if (status == OC_OK) oc_attend_to(caches, sequence, encoded);
    else if (status == OC_OUT_OF_MEMORY) oc_run_out_of_memory(engine, request);
    else oc_fail_request(caches, request, status, engine->context->error);
    oc_drop_encoded(caches, &encoded);
    return status == OC_OK;
}

/* Give a sequence the longest prefix that is cached anywhere, and note where it departs from one that is not. */
OC_FUNCTION void oc_reuse_prefix(oc_engine *engine, oc_request *request, oc_sequence *sequence) {
    oc_caches *caches = &engine->caches;
    const int64_t limit = sequence->length - 1;
    oc_reuse_kept_prefix(caches, &engine->kept, sequence);
    int64_t branch_point = 0;
    for (const oc_sequence *kept = engine->kept.newest; kept; kept = kept->next)
        branch_point = oc_max(branch_point, oc_common_length(sequence, kept, limit));
    for (const oc_request *other = engine->oldest; other; other = other->next) {
        const oc_sequence *donor = other->beams->sequence;
        if (other->has_ended || donor == sequence) continue;
        /* A running sequence's recurrent state is about to be updated in place. */
        if (!oc_has_cache(caches, OC_STATE_CACHE)) oc_reuse_if_longer(caches, sequence, donor, limit);
        branch_point = oc_max(branch_point, oc_common_length(sequence, donor, limit));
    }
    request->branch_point = branch_point;
}

/* Return whether this step already computes so much of a sequence's prompt that it should wait, and then reuse that. */
OC_FUNCTION bool oc_is_being_computed(const oc_batch *batch, const oc_sequence *sequence) {
    for (const oc_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        const oc_sequence *other = span->beam->sequence;
        const int64_t common = oc_common_length(sequence, other, sequence->length - 1);
        if (other->computed < common && common >= sequence->computed + OC_WORTH_WAITING_FOR) return true;
    }
    return false;
}

/* Let a sequence start from all that is cached for it: its encoded source, and the longest prefix of its tokens. */
OC_FUNCTION void oc_reuse_caches(oc_engine *engine, oc_request *request, oc_sequence *sequence) {
    oc_caches *caches = &engine->caches;
    const oc_generator *model = caches->model;
    if (model->recomputes_at_switch && !sequence->starts_long && sequence->length > model->rope_switch) {
        oc_cut_back(caches, sequence, 0);
        sequence->starts_long = true;
    }
    if (model->encode_inputs && !sequence->encoded)
        oc_attend_to(caches, sequence, oc_find_encoded(engine, &request->source));
    if (!oc_is_decoding(sequence)) oc_reuse_prefix(engine, request, sequence);
    oc_slide_window(caches, sequence);
}

/* Give a span its encoded source and the pages that it writes. If that cannot be done, its request waits or fails. */
OC_FUNCTION bool oc_reserve_memory(oc_engine *engine, const oc_span *span) {
    oc_caches *caches = &engine->caches;
    oc_request *request = span->request;
    oc_sequence *sequence = span->beam->sequence;
    if (!oc_make_room(engine, request, sequence, sequence->length + span->guesses)) return false;
    if (caches->model->encode_inputs && !sequence->encoded && !oc_encode_for(engine, request, sequence)) return false;
    while (!oc_prepare_to_write(caches, sequence, sequence->computed + span->rows)) {
        if (oc_free_some_pages(engine, request)) continue;
        oc_cut_back(caches, sequence, sequence->computed); /* An older request may need the pages that it did get. */
        oc_run_out_of_memory(engine, request);
        return false;
    }
    return true;
}

/* Add the next rows of a beam to the step: at most `max_rows`, of which at most `max_guesses` are guesses. A beam that
 * is decoding has its one row whatever these say. Return false if there is no memory for them. */
OC_FUNCTION bool oc_schedule_beam(oc_engine *engine, oc_request *request, oc_beam *beam, int64_t max_rows,
                                  int64_t max_guesses) {
    oc_batch *batch = &engine->batch;
    oc_sequence *sequence = beam->sequence;
    oc_reuse_caches(engine, request, sequence);
    max_rows = oc_min(max_rows, request->model->max_chunk);
    oc_span span = {.request = request, .beam = beam};
    if (oc_is_decoding(sequence)) {
        span.guesses = oc_guess(request, sequence, oc_min(max_guesses, max_rows - 1));
        span.rows = 1 + span.guesses;
    } else {
        if ((max_rows < 1 && batch->rows > 0) || oc_is_being_computed(batch, sequence)) return true;
        const int64_t checkpoint =
            oc_next_checkpoint(&engine->caches, sequence, request->prompt_length, request->branch_point);
        span.rows = oc_min(checkpoint - sequence->computed, oc_max(max_rows, 1));
        span.ends_at_checkpoint = sequence->computed + span.rows == checkpoint && checkpoint < sequence->length;
    }
    if (!oc_reserve_memory(engine, &span)) return false;
    if (request->cached_tokens == OC_NOT_SET) request->cached_tokens = sequence->computed;
    batch->spans[batch->span_count++] = span;
    batch->rows += span.rows;
    return true;
}

/* Return whether the step can take further rows, and of this request. */
OC_FUNCTION bool oc_can_join(const oc_engine *engine, const oc_request *request) {
    const oc_batch *batch = &engine->batch;
    if (batch->span_count == 0) return true;
    if (batch->rows == engine->max_rows || !request->model->is_batched) return false;
    return oc_comes_first(batch, request) || !(request->runs_alone || batch->spans->request->runs_alone);
}

OC_FUNCTION int64_t oc_decoding_beams(const oc_request *request) {
    return oc_is_decoding(request->beams->sequence) ? request->running : 0;
}

/* Fill the batch with the rows of the oldest requests. */
OC_FUNCTION void oc_schedule(oc_engine *engine) {
    oc_batch *batch = &engine->batch;
    batch->span_count = batch->rows = 0;
    /* A row is reserved for each later sequence that is decoding, so that a long prompt holds up no reply. */
    int64_t sequences = 0, reserved_rows = 0;
    oc_request *first_waiting = engine->oldest;
    for (; first_waiting; first_waiting = first_waiting->next) {
        if (!oc_is_runnable(first_waiting)) continue;
        if (sequences > 0 && sequences + first_waiting->options.num_beams > engine->max_sequences) break;
        sequences += first_waiting->options.num_beams;
        if (engine->caches.model->is_batched) reserved_rows += oc_decoding_beams(first_waiting);
    }
    const int64_t max_guesses = sequences ? OC_CHEAP_ROWS / sequences - 1 : 0;
    for (oc_request *request = engine->oldest; request != first_waiting; request = request->next) {
        if (!oc_is_runnable(request)) continue;
        reserved_rows = oc_max(reserved_rows - oc_decoding_beams(request), 0);
        for (oc_beam *beam = request->beams; beam < request->beams + request->running && !request->has_ended; beam++) {
            if (!oc_can_join(engine, request)) return;
            if (beam->has_logits) continue;
            const int64_t max_rows = engine->max_rows - batch->rows - reserved_rows;
            /* None may pass a request that waits for memory, which would take their pages again at the next step. */
            if (!oc_schedule_beam(engine, request, beam, max_rows, max_guesses) && !request->has_ended) return;
        }
    }
}

#endif

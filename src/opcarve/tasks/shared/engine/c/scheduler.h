/* One step of continuous batching: which rows run, what gives way when memory is short, and what becomes of the logits.
 *
 * Requests run in the order of their arrival, up to max_sequences. Each has a row for every beam that is decoding, and
 * prompts share the rest of the step in chunks. When the caches are full, kept sequences go first, and then the pages
 * of newer requests, which are computed again later. The oldest always runs, so every request ends. */
#ifndef OC_SCHEDULER_H
#define OC_SCHEDULER_H

#include "engine.h"
#include "prompt_lookup.h"

enum {
    OC_WORTH_WAITING_FOR = 16, /* A prompt waits a step for so many tokens that another is about to compute. */
    OC_CHEAP_ROWS = 12,        /* Guesses fill a step up to these rows, which cost little beside reading the weights. */
};

OC_INLINE bool oc_is_runnable(const oc_request *request) { return !request->has_ended && !request->is_paused; }

OC_FUNCTION bool oc_holds_pages(const oc_request *request) {
    for (int64_t place = 0; place < request->running; place++)
        if (request->beams[place].sequence->computed > 0 || request->beams[place].sequence->encoded) return true;
    return false;
}

/* Free some pages for a request, and return whether any were left to free. */
OC_FUNCTION bool oc_free_some_pages(oc_engine *engine, const oc_request *request) {
    if (oc_evict_oldest(&engine->caches, &engine->kept)) return true;
    oc_request *victim = NULL;
    bool is_newer = false;
    for (oc_request *other = engine->oldest; other; other = other->next) {
        const bool yields = (is_newer || other->is_paused) && oc_holds_pages(other);
        if (yields && (!victim || other->is_paused || !victim->is_paused)) victim = other;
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
        if (!oc_free_some_pages(engine, request))
            return engine->batch.span_count == 0 || engine->batch.spans->request == request;
    return true;
}

/* Fail a request for which the system has no memory, unless older ones are running and will free theirs. */
OC_FUNCTION void oc_run_out_of_memory(oc_engine *engine, oc_request *request) {
    if (engine->batch.span_count > 0 && engine->batch.spans->request != request) return;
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
    while (caches->model->source_features && oc_evict_oldest(caches, &engine->kept)) {
    }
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

/* Give a sequence the longest prefix that is cached anywhere, and note where it forks from one that is not. */
OC_FUNCTION void oc_reuse_prefix(oc_engine *engine, oc_request *request, oc_sequence *sequence) {
    oc_caches *caches = &engine->caches;
    const int64_t limit = sequence->length - 1;
    oc_reuse_kept_prefix(caches, &engine->kept, sequence);
    int64_t fork = 0;
    for (const oc_sequence *kept = engine->kept.newest; kept; kept = kept->next)
        fork = oc_max(fork, oc_common_length(sequence, kept, limit));
    for (const oc_request *other = engine->oldest; other; other = other->next) {
        const oc_sequence *donor = other->beams->sequence;
        if (other->has_ended || donor == sequence) continue;
        /* A running sequence's recurrent state is about to be updated in place. */
        if (!oc_has_cache(caches, OC_STATE_CACHE)) oc_reuse_if_longer(caches, sequence, donor, limit);
        fork = oc_max(fork, oc_common_length(sequence, donor, limit));
    }
    request->fork = fork;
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

/* Add the next rows of a beam to the step: at most `max_rows`, of which at most `max_guesses` are guesses. */
OC_FUNCTION void oc_schedule_beam(oc_engine *engine, oc_request *request, oc_beam *beam, int64_t max_rows,
                                  int64_t max_guesses) {
    oc_caches *caches = &engine->caches;
    const oc_generator *model = caches->model;
    oc_sequence *sequence = beam->sequence;
    if (model->recomputes_at_switch && !sequence->starts_long && sequence->length > model->rope_switch) {
        oc_cut_back(caches, sequence, 0);
        sequence->starts_long = true;
    }
    if (model->encode_inputs && !sequence->encoded)
        oc_attend_to(caches, sequence, oc_find_encoded(engine, &request->source));
    if (sequence->computed < sequence->length - 1) {
        oc_reuse_prefix(engine, request, sequence);
        if (oc_is_being_computed(&engine->batch, sequence)) return;
    }
    oc_slide_window(caches, sequence);

    const int64_t checkpoint = oc_next_checkpoint(caches, sequence, request->prompt_length, request->fork);
    const int64_t limit = sequence->computed + oc_min(max_rows, model->max_chunk);
    int64_t end = oc_min(checkpoint, limit);
    const bool is_decoding = sequence->computed == sequence->length - 1;
    const int64_t guesses = is_decoding ? oc_guess(request, sequence, oc_min(max_guesses, limit - end)) : 0;
    end += guesses;

    if (!oc_make_room(engine, request, sequence, sequence->length + guesses)) return;
    if (model->encode_inputs && !sequence->encoded && !oc_encode_for(engine, request, sequence)) return;
    while (!oc_prepare_to_write(caches, sequence, end)) {
        if (oc_free_some_pages(engine, request)) continue;
        oc_run_out_of_memory(engine, request);
        return;
    }
    if (request->cached_tokens == OC_NOT_SET) request->cached_tokens = sequence->computed;
    const int64_t rows = end - sequence->computed;
    engine->batch.spans[engine->batch.span_count++] =
        (oc_span){request, beam, rows, guesses, end == checkpoint && checkpoint < sequence->length};
    engine->batch.rows += rows;
}

/* Fill the batch with the rows of the oldest requests. */
OC_FUNCTION void oc_schedule(oc_engine *engine) {
    oc_batch *batch = &engine->batch;
    batch->span_count = batch->rows = 0;
    int64_t sequences = 0, decoding = 0;
    oc_request *end = engine->oldest;
    for (; end; end = end->next) {
        if (!oc_is_runnable(end)) continue;
        if (sequences > 0 && sequences + end->options.num_beams > engine->max_sequences) break;
        sequences += end->options.num_beams;
        if (end->beams->sequence->computed == end->beams->sequence->length - 1) decoding += end->running;
    }
    const int64_t max_guesses = sequences ? OC_CHEAP_ROWS / sequences - 1 : 0;
    for (oc_request *request = engine->oldest; request != end; request = request->next) {
        if (!oc_is_runnable(request)) continue;
        if (request->beams->sequence->computed == request->beams->sequence->length - 1) decoding -= request->running;
        for (oc_beam *beam = request->beams; beam < request->beams + request->running && !request->has_ended; beam++) {
            const int64_t free_rows = engine->max_rows - batch->rows;
            if (free_rows == 0 || (batch->span_count > 0 && !engine->caches.model->is_batched)) return;
            /* A row is left for each later sequence that is decoding, so that a long prompt holds up no reply. */
            const int64_t max_rows = engine->caches.model->is_batched ? free_rows - oc_max(decoding, 0) : free_rows;
            if (!beam->has_logits) oc_schedule_beam(engine, request, beam, oc_max(max_rows, 1), max_guesses);
        }
    }
}

/* Take a span's results: its tokens are cached, and each row of logits gives a token as long as the guesses hold. */
OC_FUNCTION void oc_take_results(oc_engine *engine, const oc_span *span, const float *logits) {
    oc_request *request = span->request;
    oc_sequence *sequence = span->beam->sequence;
    const bool has_logits = oc_wanted_rows(span) > 0;
    sequence->computed += span->rows - span->guesses;
    if (span->ends_at_checkpoint) oc_keep_copy(&engine->caches, &engine->kept, sequence);
    if (!has_logits) return;
    int64_t right = 0;
    while (oc_give_logits(&engine->caches, request, span->beam, logits + right * request->model->vocabulary_size)) {
        if (oc_searches_beams(request) || request->options.has_logits_hook) return;
        const int64_t guess = right < span->guesses ? sequence->tokens[sequence->length] : OC_NOT_SET;
        oc_choose_if_ready(engine, request);
        if (request->has_ended || sequence->tokens[sequence->length - 1] != guess) break;
        sequence->computed++;
        right++;
    }
    if (span->guesses > 0) oc_learn_from_guesses(request, right);
}

/* Compute one step, and return how many rows it had. */
OC_FUNCTION int64_t oc_step_requests(oc_engine *engine) {
    if (engine->is_stepping) oc_empty_caches(engine); /* A fork came during a step, and left the caches half written. */
    engine->is_stepping = true;
    oc_batch *batch = &engine->batch;
    oc_schedule(engine);
    const int status = batch->rows > 0 ? oc_run_decoder(engine->context, &engine->caches, batch) : OC_OK;
    int64_t wanted[OC_MAX_ROWS];
    for (int64_t index = 0; index < batch->span_count; index++) wanted[index] = oc_wanted_rows(&batch->spans[index]);
    for (int64_t index = 0, first_wanted = 0; index < batch->span_count; first_wanted += wanted[index++]) {
        const oc_span *span = &batch->spans[index];
        if (status != OC_OK) oc_fail_request(&engine->caches, span->request, status, engine->context->error);
        if (span->request->has_ended) continue;
        oc_take_results(engine, span, batch->logits + first_wanted * engine->caches.model->vocabulary_size);
    }
    /* Beams change places when they are extended, so that waits until no span refers to them. */
    for (int64_t index = 0; index < batch->span_count; index++)
        if (!batch->spans[index].request->options.has_logits_hook)
            oc_choose_if_ready(engine, batch->spans[index].request);
    engine->is_stepping = false;
    return batch->rows;
}

#endif

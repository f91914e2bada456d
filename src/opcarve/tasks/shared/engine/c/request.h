/* A request is a reply in progress. It has one beam, or with beam search several, each with a sequence of its own. */
#ifndef OC_REQUEST_H
#define OC_REQUEST_H

#include "filters.h"
#include "sequence.h"

typedef struct {
    oc_sequence *sequence;
    oc_logprob *logprobs;
    float *logits; /* The next token's. If log-probabilities are reported, a row of those follows. */
    bool has_logits;
    float score; /* With beam search, the sum of its log-probabilities. Once finished, that over the length penalty. */
    int finish_reason;
} oc_beam;

typedef struct oc_request {
    struct oc_request *next; /* The requests are listed from the oldest to the newest. */
    const oc_generator *model;
    oc_generate_options options;
    oc_source source;
    int64_t prompt_length; /* The decoder's tokens before the reply. */
    int64_t cached_tokens; /* This is OC_NOT_SET until its first rows are computed. */
    int64_t branch_point;  /* Where another prompt is known to depart from this one. */
    int64_t min_match;     /* How many tokens prompt lookup must match before it guesses. */
    bool is_paused, has_ended;
    bool runs_alone; /* A step that it shared has failed, so it shares its next with no other request. */
    int status;
    char error[240];
    /* Beam search has num_beams places for running beams, and then as many for finished ones, each best first. */
    int64_t places, running, finished;
    oc_beam beams[];
} oc_request;

OC_INLINE bool oc_searches_beams(const oc_request *request) { return request->options.num_beams > 1; }
OC_INLINE oc_beam *oc_finished_beams(oc_request *request) { return request->beams + request->options.num_beams; }

OC_FUNCTION oc_history oc_history_of(const oc_request *request, const oc_beam *beam) {
    const oc_sequence *sequence = beam->sequence;
    const int64_t generated = sequence->length - request->prompt_length;
    return (oc_history){request->model, &request->options, sequence->tokens, sequence->length, generated};
}

OC_FUNCTION void oc_free_request(oc_caches *caches, oc_request *request) {
    for (oc_beam *beam = request->beams; beam < request->beams + request->places; beam++) {
        oc_free_sequence(caches, beam->sequence);
        free(beam->logprobs);
        free(beam->logits);
    }
    free(request->source.bytes);
    free(request);
}

OC_FUNCTION bool oc_copy_source(const oc_generator *model, const oc_prompt *prompt, oc_source *source) {
    if (!model->encode_inputs) return true;
    source->positions = prompt->features ? model->source_positions : (int64_t)prompt->length;
    source->size = prompt->features ? (size_t)model->source_features * sizeof(float) : prompt->length * sizeof(int64_t);
    source->bytes = malloc(source->size);
    if (source->bytes)
        memcpy(source->bytes, prompt->features ? (const void *)prompt->features : prompt->tokens, source->size);
    return source->bytes != NULL;
}

/* Return a request for a prompt and options that have been checked, or null if there is no memory for it. */
OC_FUNCTION oc_request *oc_new_request(oc_caches *caches, const oc_prompt *prompt, const oc_generate_options *options) {
    const oc_generator *model = caches->model;
    const int64_t places = options->num_beams > 1 ? 2 * options->num_beams : 1;
    oc_request *request = calloc(1, sizeof *request + (size_t)places * sizeof(oc_beam));
    if (!request) return NULL;
    const int64_t own_length = oc_own_prompt_length(model, prompt);
    request->model = model;
    request->options = oc_settled_options(*options);
    request->prompt_length = own_length + (int64_t)prompt->continuation_length;
    request->cached_tokens = OC_NOT_SET;
    request->places = places;
    request->running = 1;

    const int64_t allowed = oc_allowed_tokens(&(oc_history){model, options, NULL, request->prompt_length, 0});
    const int64_t max_tokens = oc_max(1, oc_min(allowed, model->context_length - request->prompt_length));
    bool is_whole = oc_copy_source(model, prompt, &request->source);
    for (oc_beam *beam = request->beams; is_whole && beam < request->beams + places; beam++) {
        beam->sequence = oc_new_sequence(request->prompt_length + max_tokens);
        if (options->logprobs >= 0)
            beam->logprobs = malloc((size_t)(max_tokens * (1 + options->logprobs)) * sizeof(oc_logprob));
        is_whole = beam->sequence && (beam->logprobs || options->logprobs < 0);
    }
    if (!is_whole) {
        oc_free_request(caches, request);
        return NULL;
    }

    oc_sequence *sequence = request->beams->sequence;
    const int64_t *own_tokens = model->max_source_tokens ? &model->start_token : prompt->tokens;
    memcpy(sequence->tokens, own_tokens, (size_t)own_length * sizeof(int64_t));
    for (size_t index = 0; index < prompt->continuation_length; index++)
        sequence->tokens[(size_t)own_length + index] = prompt->continuation[index];
    sequence->length = request->prompt_length;
    sequence->starts_long = model->rope_switch && own_length > model->rope_switch;
    return request;
}

/* Give up all that a request has in the caches. It is computed again when its turn comes. */
OC_FUNCTION void oc_uncache_request(oc_caches *caches, oc_request *request) {
    for (int64_t place = 0; place < request->places; place++) oc_uncache(caches, request->beams[place].sequence);
}

/* End a request with an error. What it computed may be spoilt, so none of that is kept. */
OC_FUNCTION void oc_fail_request(oc_caches *caches, oc_request *request, int status, const char *cause) {
    request->status = oc_explain((oc_message){request->error, sizeof request->error}, status, "%s", cause);
    request->has_ended = true;
    oc_uncache_request(caches, request);
}

/* Give a beam the logits that the model has computed for it. Return whether the request can go on. */
OC_FUNCTION bool oc_give_logits(oc_caches *caches, oc_request *request, oc_beam *beam, const float *computed) {
    const int64_t count = request->model->vocabulary_size;
    const size_t row_bytes = (size_t)count * sizeof(float);
    if (!beam->logits) beam->logits = malloc(beam->logprobs ? 2 * row_bytes : row_bytes);
    if (!beam->logits) {
        oc_fail_request(caches, request, OC_OUT_OF_MEMORY, "cannot allocate memory for logits; free some");
        return false;
    }
    const oc_logits logits = {memcpy(beam->logits, computed, row_bytes), count, NULL};
    if (!isfinite(oc_highest_logit(logits))) {
        const char *cause = "the logits are not finite, as when a float16 KV cache overflows; build in float32";
        oc_fail_request(caches, request, OC_BAD_VALUE, cause);
        return false;
    }
    if (beam->logprobs) oc_log_softmax((oc_logits){memcpy(beam->logits + count, computed, row_bytes), count, NULL});
    if (oc_searches_beams(request)) oc_log_softmax(logits);
    return beam->has_logits = true;
}

/* Return whether every running beam has its logits, so that the next tokens can be chosen. */
OC_FUNCTION bool oc_has_all_logits(const oc_request *request) {
    for (int64_t place = 0; place < request->running; place++)
        if (!request->beams[place].has_logits) return false;
    return !request->has_ended;
}

/* Write a token's log-probability, and after it those of the `count` likeliest tokens. */
OC_FUNCTION void oc_list_logprobs(oc_logprob *listed, int64_t count, const float *logprobs, int64_t vocabulary_size,
                                  int64_t chosen) {
    *listed++ = (oc_logprob){(int32_t)chosen, logprobs[chosen]};
    for (int64_t place = 0; place < count; place++) listed[place] = (oc_logprob){OC_NOT_SET, -INFINITY};
    for (int64_t token = 0; count > 0 && token < vocabulary_size; token++) {
        int64_t place = count - 1;
        if (!(logprobs[token] > listed[place].logprob)) continue;
        for (; place > 0 && logprobs[token] > listed[place - 1].logprob; place--) listed[place] = listed[place - 1];
        listed[place] = (oc_logprob){(int32_t)token, logprobs[token]};
    }
}

/* Append a token to a beam. It was chosen from `logits`, which are the beam's own or its parent's. */
OC_FUNCTION void oc_append_token(const oc_request *request, oc_beam *beam, int64_t token, const float *logits) {
    oc_sequence *sequence = beam->sequence;
    const int64_t alternatives = request->options.logprobs, count = request->model->vocabulary_size;
    if (beam->logprobs) {
        oc_logprob *listed = beam->logprobs + (sequence->length - request->prompt_length) * (1 + alternatives);
        oc_list_logprobs(listed, alternatives, logits + count, count, token);
    }
    sequence->tokens[sequence->length++] = token;
    beam->has_logits = false;
}

/* Choose the next token of a request without beam search. */
OC_FUNCTION void oc_extend_reply(oc_caches *caches, oc_request *request, float *scratch) {
    oc_beam *beam = request->beams;
    const oc_history history = oc_history_of(request, beam);
    int64_t token = 0;
    const char *obstacle =
        oc_choose_token(&history, (oc_logits){beam->logits, request->model->vocabulary_size, scratch}, &token);
    if (obstacle) {
        oc_fail_request(caches, request, OC_BAD_VALUE, obstacle);
        return;
    }
    beam->finish_reason = oc_finish_reason(&history, token);
    oc_append_token(request, beam, token, beam->logits);
    request->has_ended = beam->finish_reason != OC_GOES_ON;
}

OC_FUNCTION int oc_read_reply(oc_context *context, oc_request *request, size_t number, oc_reply *reply) {
    if (request->status != OC_OK) return oc_refuse(context, request->status, "%s", request->error);
    const bool has_finished_beams = request->has_ended && oc_searches_beams(request);
    const size_t count = (size_t)(has_finished_beams ? request->finished : request->running);
    if (number >= count)
        return oc_refuse(context, OC_BAD_ARGUMENT, "the request has %zu beams; read one of those", count);
    const oc_beam *beam = (has_finished_beams ? oc_finished_beams(request) : request->beams) + number;
    *reply = (oc_reply){
        .tokens = beam->sequence->tokens + request->prompt_length,
        .length = (size_t)(beam->sequence->length - request->prompt_length),
        .logprobs = beam->logprobs,
        .logits = oc_has_all_logits(request) ? beam->logits : NULL,
        .beams = count,
        .cached_tokens = (size_t)oc_max(request->cached_tokens, 0),
        .ending = beam->finish_reason,
        .score = beam->score,
    };
    return OC_OK;
}

#endif

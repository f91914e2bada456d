/* The chain of logits filters, in the order of transformers' logits processors, and the choice of a token. */
#ifndef OC_FILTERS_H
#define OC_FILTERS_H

#include "options.h"
#include "stop_strings.h"

/* The decoder has `length` tokens, of which the last `generated` are the reply so far. */
typedef struct {
    const oc_generator *model;
    const oc_generate_options *options;
    const int64_t *tokens;
    int64_t length, generated;
} oc_history;

/* Return how many tokens max_new_tokens, or else the model's max_length, allows the whole reply. */
OC_FUNCTION int64_t oc_allowed_tokens(const oc_history *history) {
    if (history->options->max_new_tokens >= 0) return history->options->max_new_tokens;
    return history->model->max_length - (history->length - history->generated);
}

OC_FUNCTION int oc_finish_reason(const oc_history *history, int64_t token) {
    if (oc_is_listed(history->options->eos_token_id, token)) return OC_END_TOKEN;
    if (oc_completes_stop_string(history->options, history->tokens, history->length, token)) return OC_STOP_STRING;
    if (history->generated + 1 >= oc_allowed_tokens(history)) return OC_MAX_TOKENS;
    return history->length + 1 >= history->model->context_length ? OC_CONTEXT_FULL : OC_GOES_ON;
}

OC_FUNCTION void oc_apply_biases_and_penalties(const oc_history *history, oc_logits logits) {
    const oc_generate_options *options = history->options;
    for (size_t index = 0; index < options->sequence_bias_count; index++) {
        const oc_bias *bias = &options->sequence_bias[index];
        if (oc_ends_in_all_but_last(history->tokens, history->length, bias->tokens, (int64_t)bias->length))
            logits.values[bias->tokens[bias->length - 1]] += (float)bias->bias;
    }
    if (options->repetition_penalty != 1)
        oc_penalise_repeats(logits, history->tokens, history->length, (float)options->repetition_penalty);
    if (options->presence_penalty != 0 || options->frequency_penalty != 0)
        oc_penalise_presence(logits, history->tokens + history->length - history->generated, history->generated,
                             (float)options->presence_penalty, (float)options->frequency_penalty);
}

/* Apply all the filters that come before those of sampling. */
OC_FUNCTION void oc_apply_rules(const oc_history *history, oc_logits logits) {
    const oc_generator *model = history->model;
    const oc_generate_options *options = history->options;
    const int64_t *tokens = history->tokens;
    const int64_t length = history->length, generated = history->generated;
    oc_apply_biases_and_penalties(history, logits);
    const int64_t ngram = options->no_repeat_ngram_size;
    for (int64_t start = 0; ngram > 0 && ngram <= length - start; start++)
        oc_forbid_completion(logits, tokens, length, tokens + start, ngram);
    for (const int64_t *word = model->bad_words; *word != OC_END_OF_LIST; word += *word + 1) {
        const bool is_end_token = *word == 1 && oc_is_listed(options->eos_token_id, word[1]);
        if (!is_end_token) oc_forbid_completion(logits, tokens, length, word + 1, *word);
    }
    const bool is_too_short =
        options->min_new_tokens < 0 ? length < model->min_length : generated < options->min_new_tokens;
    if (is_too_short) oc_forbid(logits, options->eos_token_id);
    if (length == 1) oc_force(logits, (const int64_t[]){options->forced_bos_token_id, OC_END_OF_LIST});
    if (generated + 1 >= oc_allowed_tokens(history)) oc_force(logits, model->forced_last);
    oc_forbid(logits, model->suppressed);
    const bool first_is_forced = length - generated == 1 && options->forced_bos_token_id != OC_NOT_SET;
    if (generated == (first_is_forced ? 1 : 0)) oc_forbid(logits, model->suppressed_first);
}

/* Apply the temperature, top_k, top_p and min_p, which leave at least the `keep` likeliest tokens. */
OC_FUNCTION void oc_apply_sampling_filters(const oc_generate_options *options, oc_logits logits, float temperature,
                                           int64_t keep) {
    oc_divide_logits(logits, temperature);
    const float highest = oc_highest_logit(logits);
    const float kept = keep > 1 ? oc_top_k_threshold(logits, oc_min(keep, logits.count)) : highest;
    if (options->top_k > 0 && options->top_k < logits.count)
        oc_forbid_below(logits, fminf(kept, oc_top_k_threshold(logits, options->top_k)));
    if (options->top_p < 1) oc_forbid_below(logits, fminf(kept, oc_top_p_threshold(logits, highest, options->top_p)));
    if (options->min_p > 0) oc_forbid_below(logits, fminf(kept, highest + logf((float)options->min_p)));
}

/* Return why no token can be chosen from filtered logits whose highest is this, or null. */
OC_FUNCTION const char *oc_obstacle_to_choice(float highest) {
    if (isnan(highest)) return "the logits are NaN; build the model in float32, or check its weights and the biases";
    if (highest > -INFINITY) return NULL;
    return "the options and the model's rules together forbid every token; loosen one, such as min_new_tokens";
}

/* Filter the logits in place, and choose the next token. Return why that cannot be done, or null. */
OC_FUNCTION const char *oc_choose_token(const oc_history *history, oc_logits logits, int64_t *token) {
    oc_apply_rules(history, logits);
    const float highest = oc_highest_logit(logits);
    const float temperature = (float)oc_temperature(history->model, history->options);
    const char *obstacle = oc_obstacle_to_choice(highest);
    if (obstacle) return obstacle;
    *token = oc_first_token_with(logits, highest);
    if (temperature > 0 && highest < INFINITY) {
        oc_apply_sampling_filters(history->options, logits, temperature, 1);
        *token = oc_draw_token(logits, *token, history->options->seed, history->generated);
    }
    return NULL;
}

/* Choose a token from a caller's own logits. */
OC_FUNCTION int oc_choose_for_caller(oc_context *context, const oc_history *history, float *values, int64_t *token) {
    const oc_generator *model = history->model;
    int status = oc_check_options(oc_last_error(context), model, history->options);
    if (status == OC_OK)
        status = oc_check_tokens(oc_last_error(context), model, "the prompt", history->tokens, history->length);
    if (status != OC_OK) return status;
    if (history->generated < 0 || history->generated >= history->length)
        return oc_refuse(context, OC_BAD_SIZE, "the prompt has no tokens; give some text");
    float *scratch = malloc((size_t)oc_max(model->vocabulary_size, history->length) * sizeof(float));
    if (!scratch) return oc_refuse(context, OC_OUT_OF_MEMORY, "cannot allocate memory to choose a token");
    const char *obstacle = oc_choose_token(history, (oc_logits){values, model->vocabulary_size, scratch}, token);
    free(scratch);
    return obstacle ? oc_refuse(context, OC_BAD_VALUE, "%s", obstacle) : OC_OK;
}

#endif

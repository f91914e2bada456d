/* Checks a request's prompt and options, and settles what they leave open. */
#ifndef OC_OPTIONS_H
#define OC_OPTIONS_H

#include <time.h>

#include "generator.h"
#include "sampling.h"

enum { OC_MAX_LOGPROBS = 100 };

/* The place for the text of a refusal. */
typedef struct {
    char *text;
    size_t capacity;
} oc_message;

OC_INLINE oc_message oc_last_error(oc_context *context) { return (oc_message){context->error, sizeof context->error}; }

__attribute__((format(printf, 3, 4))) OC_FUNCTION int oc_explain(oc_message message, int status, const char *format,
                                                                 ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(message.text, message.capacity, format, values);
    va_end(values);
    return status;
}

/* Return the temperature to sample at, or 0 for greedy decoding. */
OC_FUNCTION double oc_temperature(const oc_generator *model, const oc_generate_options *options) {
    if (options->temperature == OC_NOT_SET) return options->do_sample ? model->defaults.temperature : 0;
    const bool is_turned_off = model->defaults.do_sample && !options->do_sample;
    return is_turned_off ? 0 : options->temperature;
}

/* Return the options, with a new seed if they set none, and an empty list for any that is null. */
OC_FUNCTION oc_generate_options oc_settled_options(oc_generate_options options) {
    static const int64_t no_tokens[] = {OC_END_OF_LIST};
    if (!options.eos_token_id) options.eos_token_id = no_tokens;
    if (options.seed != (uint64_t)OC_NOT_SET) return options;
    static atomic_uint calls; /* This tells apart calls within one tick of the clock. */
    struct timespec now = {0};
#ifndef __wasm__ /* A module has no clock, so its JavaScript gives a seed. */
    timespec_get(&now, TIME_UTC);
#endif
    const uint64_t nanoseconds = (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
    options.seed = oc_splitmix(oc_splitmix(nanoseconds) + (uintptr_t)&now) + atomic_fetch_add(&calls, 1);
    return options;
}

OC_FUNCTION int64_t oc_list_length(const int64_t *list) {
    int64_t length = 0;
    while (list && list[length] != OC_END_OF_LIST) length++;
    return length;
}

OC_FUNCTION int oc_check_tokens(oc_message message, const oc_generator *model, const char *owner, const int64_t *tokens,
                                int64_t length) {
    if (length > 0 && !tokens) return oc_explain(message, OC_BAD_ARGUMENT, "%s has null for its tokens", owner);
    for (int64_t index = 0; index < length; index++)
        if (tokens[index] < 0 || tokens[index] >= model->vocabulary_size)
            return oc_explain(message, OC_BAD_VALUE,
                              "%s has the token %" PRId64 "; give only the model's, 0 to %" PRId64, owner,
                              tokens[index], model->vocabulary_size - 1);
    return OC_OK;
}

OC_FUNCTION int oc_check_ranges(oc_message message, const oc_generator *model, const oc_generate_options *options) {
    /* Within these, logits can be multiplied and divided by a factor in float32. */
    const double least_factor = 1e-9, largest_factor = 1e9;
    const double temperature =
        options->temperature == OC_NOT_SET || options->temperature == 0 ? 1 : options->temperature;
    const double max_new_tokens = options->max_new_tokens == OC_NOT_SET ? 1 : (double)options->max_new_tokens;
    const struct {
        const char *name, *range;
        double value, low, high;
    } checks[] = {
        {"max_new_tokens", "1 or more", max_new_tokens, 1, INFINITY},
        {"min_new_tokens", "0 or more", (double)options->min_new_tokens, OC_NOT_SET, INFINITY},
        {"no_repeat_ngram_size", "0 or more", (double)options->no_repeat_ngram_size, 0, INFINITY},
        {"top_k", "1 or more, or 0 for all tokens", (double)options->top_k, 0, INFINITY},
        {"repetition_penalty", "a number from 1e-9 to 1e9", options->repetition_penalty, least_factor, largest_factor},
        {"temperature", "0, or a number from 1e-9 to 1e9", temperature, least_factor, largest_factor},
        {"top_p", "a number from 0 to 1", options->top_p, 0, 1},
        {"min_p", "a number from 0 to 1", options->min_p, 0, 1},
        {"num_beams", "1 to 256", (double)options->num_beams, 1, OC_MAX_ROWS},
        {"early_stopping", "0, 1, or 2 for never", (double)options->early_stopping, 0, 2},
        {"forced_bos_token_id", "one of the model's tokens", (double)options->forced_bos_token_id, OC_NOT_SET,
         (double)model->vocabulary_size - 1},
        {"logprobs", "0 to 100", (double)options->logprobs, OC_NOT_SET, OC_MAX_LOGPROBS},
        {"prompt_lookup_num_tokens", "0 or more", (double)options->prompt_lookup_num_tokens, 0, INFINITY},
        {"length_penalty", "a number from -100 to 100", options->length_penalty, -100, 100},
        {"presence_penalty", "a number from -1e9 to 1e9", options->presence_penalty, -largest_factor, largest_factor},
        {"frequency_penalty", "a number from -1e9 to 1e9", options->frequency_penalty, -largest_factor, largest_factor},
    };
    for (size_t index = 0; index < sizeof checks / sizeof *checks; index++)
        if (!(checks[index].value >= checks[index].low && checks[index].value <= checks[index].high))
            return oc_explain(message, OC_BAD_ARGUMENT, "%s is %g; give %s", checks[index].name, checks[index].value,
                              checks[index].range);
    return OC_OK;
}

OC_FUNCTION int oc_check_options(oc_message message, const oc_generator *model, const oc_generate_options *options) {
    int status = oc_check_ranges(message, model, options);
    if (status == OC_OK)
        status = oc_check_tokens(message, model, "eos_token_id", options->eos_token_id,
                                 oc_list_length(options->eos_token_id));
    for (size_t index = 0; status == OC_OK && index < options->sequence_bias_count; index++) {
        const oc_bias *bias = options->sequence_bias ? &options->sequence_bias[index] : NULL;
        if (!bias || bias->length < 1 || isnan(bias->bias))
            return oc_explain(message, OC_BAD_ARGUMENT, "a bias has no tokens or no number; give it both");
        status = oc_check_tokens(message, model, "a bias", bias->tokens, (int64_t)bias->length);
    }
    if (status != OC_OK) return status;

    const oc_generate_options *defaults = &model->defaults;
    const bool has_stop_strings = options->stop_strings && *options->stop_strings;
    const bool has_other_strings = options->stop_strings != defaults->stop_strings;
    if (has_stop_strings &&
        (!options->token_texts || (has_other_strings && options->token_texts == defaults->token_texts)))
        return oc_explain(message, OC_BAD_ARGUMENT, "stop_strings are found in the texts of tokens; give token_texts");
    const bool has_filter =
        options->top_k != defaults->top_k || options->top_p != defaults->top_p || options->min_p != defaults->min_p;
    if (has_filter && options->temperature == OC_NOT_SET && !options->do_sample && !defaults->do_sample)
        return oc_explain(message, OC_BAD_ARGUMENT,
                          "top_k, top_p and min_p apply only to sampling; give a temperature or do_sample as well");
    return OC_OK;
}

/* Return how many tokens the decoder has before the continuation. */
OC_INLINE int64_t oc_own_prompt_length(const oc_generator *model, const oc_prompt *prompt) {
    return model->max_source_tokens ? 1 : (int64_t)prompt->length;
}

/* Refuse a prompt that leaves no room for a reply, a token that the model lacks, or an option out of its range. */
OC_FUNCTION int oc_check_request(oc_message message, const oc_generator *model, const oc_prompt *prompt,
                                 const oc_generate_options *options) {
    if (!prompt || !prompt->tokens || prompt->length < 1)
        return oc_explain(message, OC_BAD_SIZE, "the prompt has no tokens; give some text");
    if (!prompt->features != !model->source_features)
        return oc_explain(message, OC_BAD_ARGUMENT,
                          "the model takes %" PRId64 " floats as its features; give just those",
                          model->source_features);
    const int64_t longest = model->max_source_tokens ? model->max_source_tokens : model->context_length - 1;
    if (prompt->length > (size_t)longest)
        return oc_explain(message, OC_BAD_SIZE,
                          "the prompt has %zu tokens, and a context window of %" PRId64 " takes %" PRId64
                          " before a reply; shorten it, or build with a larger --max-length",
                          prompt->length, model->context_length, longest);
    const int64_t own_length = oc_own_prompt_length(model, prompt);
    if (prompt->continuation_length > (size_t)(model->context_length - own_length))
        return oc_explain(message, OC_BAD_SIZE,
                          "%zu tokens cannot follow %" PRId64 " in a context window of %" PRId64
                          "; give no more than fit",
                          prompt->continuation_length, own_length, model->context_length);
    if (!model->max_source_tokens && options->max_new_tokens < 0 && own_length >= model->max_length)
        return oc_explain(message, OC_BAD_SIZE,
                          "the prompt has %" PRId64 " tokens, and the model's max_length is %" PRId64
                          "; give max_new_tokens",
                          own_length, model->max_length);
    int status = oc_check_options(message, model, options);
    if (status == OC_OK)
        status = oc_check_tokens(message, model, "the prompt", prompt->tokens, (int64_t)prompt->length);
    if (status != OC_OK) return status;
    return oc_check_tokens(message, model, "the reply", prompt->continuation, (int64_t)prompt->continuation_length);
}

#endif

/* Choosing a reply's next token, and telling whether it is the last. The includer defines oc_generate_options. */
#ifndef OC_CHOICE_H
#define OC_CHOICE_H

#include <time.h>

#include "run.h"
#include "sampling.h"

enum { OC_NOT_SET = -1 }; /* This stands for a length, a temperature or a seed that the caller left open. */

/* What a build knows of its language model. */
typedef struct {
    int64_t vocabulary_size, context_length;
    int64_t max_chunk;         /* The most tokens that one call of `decode` takes. */
    bool is_trimmable;         /* If not, the model has a recurrent state, which can only go on or start anew. */
    int64_t max_source_length; /* This is 0 unless an encoder takes the prompt. */
    int64_t start_token;       /* With an encoder, the decoder begins with this. */
    int64_t min_length, max_length;
    const int64_t *end_tokens, *forced_first, *forced_last, *suppressed, *suppressed_first;
    const int64_t *bad_words;     /* Each word is its length, and then its tokens. */
    oc_generate_options defaults; /* These are the generation config's, its temperature included. */
} oc_generator;

/* A chosen token, and the finish reason. The values are those of the public enum NAME_ending. */
typedef struct {
    int64_t token;
    enum { OC_GOES_ON, OC_END_TOKEN, OC_MAX_TOKENS, OC_CONTEXT_FULL } finish_reason;
} oc_choice;

/* Return the temperature to sample at, or 0 for greedy decoding. */
OC_FUNCTION double oc_temperature(const oc_generator *model, const oc_generate_options *options) {
    if (options->temperature == OC_NOT_SET) return options->do_sample ? model->defaults.temperature : 0;
    const bool is_turned_off = model->defaults.do_sample && !options->do_sample;
    return is_turned_off ? 0 : options->temperature;
}

/* Return the options, with a new seed if they set none. */
OC_FUNCTION oc_generate_options oc_with_seed(oc_generate_options options) {
    static atomic_uint calls; /* This tells apart calls within one tick of the clock. */
    if (options.seed != (uint64_t)OC_NOT_SET) return options;
    struct timespec now = {0};
    timespec_get(&now, TIME_UTC);
    const uint64_t nanoseconds = (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
    options.seed = oc_splitmix(oc_splitmix(nanoseconds) + (uintptr_t)&now) + atomic_fetch_add(&calls, 1);
    return options;
}

/* Return whether logits can be multiplied and divided by this factor in float32. */
OC_FUNCTION bool oc_is_usable_factor(double factor) { return factor >= 1e-9 && factor <= 1e9; }

OC_FUNCTION int oc_check_options(oc_context *context, const oc_generator *model, const oc_generate_options *options) {
    const double temperature = options->temperature;
    const struct {
        const char *name, *range;
        double value;
        bool is_valid;
    } checks[] = {
        {"max_new_tokens", "1 or more", (double)options->max_new_tokens,
         options->max_new_tokens > 0 || options->max_new_tokens == OC_NOT_SET},
        {"min_new_tokens", "0 or more", (double)options->min_new_tokens, options->min_new_tokens >= OC_NOT_SET},
        {"no_repeat_ngram_size", "0 or more", (double)options->no_repeat_ngram_size,
         options->no_repeat_ngram_size >= 0},
        {"top_k", "1 or more, or 0 for all tokens", (double)options->top_k, options->top_k >= 0},
        {"repetition_penalty", "a number from 1e-9 to 1e9", options->repetition_penalty,
         oc_is_usable_factor(options->repetition_penalty)},
        {"temperature", "0, or a number from 1e-9 to 1e9", temperature,
         temperature == OC_NOT_SET || temperature == 0 || oc_is_usable_factor(temperature)},
        {"top_p", "a number from 0 to 1", options->top_p, options->top_p >= 0 && options->top_p <= 1},
        {"min_p", "a number from 0 to 1", options->min_p, options->min_p >= 0 && options->min_p <= 1},
    };
    for (size_t index = 0; index < sizeof checks / sizeof *checks; index++)
        if (!checks[index].is_valid)
            return oc_refuse(context, OC_BAD_ARGUMENT, "%s is %g; give %s", checks[index].name, checks[index].value,
                             checks[index].range);
    const oc_generate_options *defaults = &model->defaults;
    const bool has_filter =
        options->top_k != defaults->top_k || options->top_p != defaults->top_p || options->min_p != defaults->min_p;
    if (has_filter && temperature == OC_NOT_SET && !options->do_sample && !defaults->do_sample)
        return oc_refuse(context, OC_BAD_ARGUMENT,
                         "top_k, top_p and min_p apply only to sampling; give a temperature or do_sample as well");
    return OC_OK;
}

OC_FUNCTION int oc_check_tokens(oc_context *context, const oc_generator *model, const int64_t *tokens, int64_t length) {
    if (!tokens || length < 1) return oc_refuse(context, OC_BAD_SIZE, "the prompt has no tokens; give some text");
    for (int64_t index = 0; index < length; index++)
        if (tokens[index] < 0 || tokens[index] >= model->vocabulary_size)
            return oc_refuse(context, OC_BAD_VALUE,
                             "the prompt has the token %" PRId64 "; give only the model's, 0 to %" PRId64,
                             tokens[index], model->vocabulary_size - 1);
    return OC_OK;
}

/* Refuse a prompt that leaves no room for a reply, a token that the model lacks, or an option out of its range. */
OC_FUNCTION int oc_check_prompt(oc_context *context, const oc_generator *model, const int64_t *prompt, int64_t length,
                                const oc_generate_options *options) {
    if (!context || !options) return OC_BAD_ARGUMENT;
    const bool has_encoder = model->max_source_length > 0;
    const int64_t longest = has_encoder ? model->max_source_length : model->context_length - 1;
    if (length > longest)
        return oc_refuse(context, OC_BAD_SIZE,
                         "the prompt has %" PRId64 " tokens, and a context window of %" PRId64 " takes %" PRId64
                         " before a reply; shorten it, or build with a larger --max-length",
                         length, model->context_length, longest);
    if (!has_encoder && options->max_new_tokens < 0 && length >= model->max_length)
        return oc_refuse(context, OC_BAD_SIZE,
                         "the prompt has %" PRId64 " tokens, and the model's max_length is %" PRId64
                         "; give max_new_tokens",
                         length, model->max_length);
    const int status = oc_check_options(context, model, options);
    return status == OC_OK ? oc_check_tokens(context, model, prompt, length) : status;
}

/* Return whether the next token is the last that max_new_tokens, or else the model's max_length, allows.
 * Here and below the decoder has `length` tokens, of which the last `generated` are the reply so far. */
OC_FUNCTION bool oc_is_last_allowed(const oc_generator *model, int64_t length, int64_t generated,
                                    const oc_generate_options *options) {
    return options->max_new_tokens < 0 ? length + 1 >= model->max_length : generated + 1 >= options->max_new_tokens;
}

/* Apply the penalties and the generation config's rules, in the order of transformers' logits processors. */
OC_FUNCTION void oc_apply_rules(const oc_generator *model, oc_logits logits, const int64_t *tokens, int64_t length,
                                int64_t generated, const oc_generate_options *options) {
    if (options->repetition_penalty != 1)
        oc_penalise_repeats(logits, tokens, length, (float)options->repetition_penalty);
    const int64_t ngram = options->no_repeat_ngram_size;
    for (int64_t start = 0; ngram > 0 && ngram <= length - start; start++)
        oc_forbid_completion(logits, tokens, length, tokens + start, ngram);
    for (const int64_t *word = model->bad_words; *word != OC_END_OF_LIST; word += *word + 1)
        oc_forbid_completion(logits, tokens, length, word + 1, *word);
    const bool is_too_short =
        options->min_new_tokens < 0 ? length < model->min_length : generated < options->min_new_tokens;
    if (is_too_short) oc_forbid(logits, model->end_tokens);
    if (length == 1) oc_force(logits, model->forced_first);
    if (oc_is_last_allowed(model, length, generated, options)) oc_force(logits, model->forced_last);
    oc_forbid(logits, model->suppressed);
    const bool first_is_forced = length - generated == 1 && *model->forced_first != OC_END_OF_LIST;
    if (generated == (first_is_forced ? 1 : 0)) oc_forbid(logits, model->suppressed_first);
}

/* Apply the temperature, top_k, top_p and min_p, and draw a token. */
OC_FUNCTION int64_t oc_sample_token(oc_logits logits, int64_t greedy_token, int64_t generated, float temperature,
                                    const oc_generate_options *options) {
    for (int64_t token = 0; token < logits.count; token++) logits.values[token] /= temperature;
    const float highest = logits.values[greedy_token];
    if (options->top_k > 0 && options->top_k < logits.count)
        oc_forbid_below(logits, oc_top_k_threshold(logits, options->top_k));
    if (options->top_p < 1) oc_forbid_below(logits, oc_top_p_threshold(logits, highest, options->top_p));
    if (options->min_p > 0) oc_forbid_below(logits, highest + logf((float)options->min_p));
    return oc_draw_token(logits, greedy_token, options->seed, generated);
}

/* Filter the logits in `values` in place, and choose the token that follows `tokens`. */
OC_FUNCTION int oc_choose_token(oc_context *context, const oc_generator *model, float *values, const int64_t *tokens,
                                int64_t length, int64_t generated, const oc_generate_options *options,
                                oc_choice *choice) {
    if (!context || !values || !options) return OC_BAD_ARGUMENT;
    int status = oc_check_options(context, model, options);
    if (status == OC_OK) status = oc_check_tokens(context, model, tokens, length);
    if (status != OC_OK) return status;
    float *scratch = malloc((size_t)oc_max(model->vocabulary_size, length) * sizeof(float));
    if (!scratch) return oc_refuse(context, OC_OUT_OF_MEMORY, "cannot allocate memory to choose a token");
    const oc_logits logits = {values, model->vocabulary_size, scratch};

    oc_apply_rules(model, logits, tokens, length, generated, options);
    int64_t token = oc_greedy_token(logits);
    const float temperature = (float)oc_temperature(model, options);
    if (isnan(values[token]))
        status =
            oc_refuse(context, OC_BAD_VALUE, "the model's logits are NaN; build it in float32, or check its weights");
    else if (temperature > 0 && isfinite(values[token]))
        token = oc_sample_token(logits, token, generated, temperature, options);
    free(scratch);

    *choice = (oc_choice){token, OC_GOES_ON};
    if (oc_is_listed(model->end_tokens, token)) choice->finish_reason = OC_END_TOKEN;
    else if (oc_is_last_allowed(model, length, generated, options)) choice->finish_reason = OC_MAX_TOKENS;
    else if (length + 1 >= model->context_length) choice->finish_reason = OC_CONTEXT_FULL;
    return status;
}

#endif

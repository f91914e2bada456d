/* Prints a reply to the token 1 for each way of setting the options that test_decoder.py names, one a line. */
#include <inttypes.h>
#include <stdio.h>

#include "model.h"

static bool print_token(void *user, int64_t token, model_ending ending) {
    return printf("%" PRId64 "%c", token, ending == MODEL_GOES_ON ? ' ' : '\n') > 0;
}

static void reply(model_context *context, const model_generate_options *options) {
    if (model_generate(context, (int64_t[]){1}, 1, options, print_token, NULL) != MODEL_OK)
        puts(model_last_error(context));
}

int main(void) {
    model_context *context;
    if (model_open(&context, "model.weights", 1) != MODEL_OK) return 1;
    reply(context, NULL);

    model_generate_options options = model_generate_defaults();
    options.min_new_tokens = options.max_new_tokens = 20;
    options.top_k = 40;
    reply(context, &options);
    options.temperature = 1;
    reply(context, &options);
    reply(context, &options);
    options.seed = 0;
    reply(context, &options);
    options.temperature = 0;
    options.do_sample = true;
    reply(context, &options);
    model_close(context);
    return 0;
}

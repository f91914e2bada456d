/* Computes the replies to several prompts together. Each is printed as soon as it ends: its number, then its tokens. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

enum { MAX_PROMPTS = 64 };

/* Queue a request for a prompt such as "1 504 28". The library copies the tokens. */
static model_status submit(model_context *context, const char *text, const model_generate_options *options,
                           model_request **request) {
    static int64_t tokens[MODEL_CONTEXT_TOKENS + 1]; /* With one to spare, the library refuses a longer prompt. */
    model_prompt prompt = {.tokens = tokens};
    for (char *end; prompt.length <= MODEL_CONTEXT_TOKENS; text = end) {
        const int64_t token = strtoll(text, &end, 10);
        if (end == text) break;
        tokens[prompt.length++] = token;
    }
    return model_submit(context, &prompt, options, request);
}

static void print_reply(int number, const model_reply *reply) {
    printf("%d:", number);
    for (size_t index = 0; index < reply->length; index++) printf(" %" PRId64, reply->tokens[index]);
    printf("\n");
}

/* Step until every request has ended. A server would submit new ones between these steps. */
static model_status finish(model_context *context, model_request **requests, int count) {
    model_status status = MODEL_OK;
    for (int unfinished = count; status == MODEL_OK && unfinished > 0;) {
        status = model_step(context, /*rows=*/NULL);
        for (int number = 0; status == MODEL_OK && number < count; number++) {
            if (!requests[number]) continue;
            model_reply reply;
            status = model_read(context, requests[number], /*beam=*/0, &reply);
            if (status != MODEL_OK || reply.ending == MODEL_GOES_ON) continue;
            print_reply(number, &reply);
            status = model_release(context, &requests[number]); /* This sets it to null. */
            unfinished--;
        }
    }
    return status;
}

int main(int argc, char **argv) {
    const int count = argc - 3;
    if (count < 1 || count > MAX_PROMPTS) {
        fprintf(stderr, "usage: %s model.weights COUNT 'TOKEN...'...   (%d prompts at most)\n", argv[0], MAX_PROMPTS);
        return 2;
    }
    model_generate_options options = model_generate_defaults();
    options.max_new_tokens = strtoll(argv[2], NULL, 10);

    model_context *context;
    model_status status = model_open(&context, argv[1], /*threads=*/0);
    if (status != MODEL_OK) {
        fprintf(stderr, "%s: %s\n", argv[1], model_status_text(status));
        return 2;
    }
    model_request *requests[MAX_PROMPTS];
    for (int number = 0; status == MODEL_OK && number < count; number++)
        status = submit(context, argv[3 + number], &options, &requests[number]);
    if (status == MODEL_OK) status = finish(context, requests, count);
    if (status != MODEL_OK) fprintf(stderr, "%s\n", model_last_error(context));
    model_close(context); /* This frees the requests that are left. */
    return status == MODEL_OK ? 0 : 2;
}

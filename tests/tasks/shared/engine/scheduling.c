/* How the engine shares out rows and memory, for a decoder whose pages have 64 KiB. Run it in the build's folder.
 * The linker sends the engine's allocations through this file, so that any one of them can be made to fail.
 *
 *     ./scheduling SCENARIO */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define REQUIRE(condition)                                                                                             \
    if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)

enum { PAGE_BYTES = 64 << 10, MAX_PROMPT = 300 };

static model_context *context;
static long allocations_until_failure; /* None fails unless this is positive. */

static bool fails(void) { return --allocations_until_failure == 0; }

void *__real_malloc(size_t bytes), *__real_calloc(size_t count, size_t bytes), *__real_realloc(void *old, size_t bytes);
void *__wrap_malloc(size_t bytes) { return fails() ? NULL : __real_malloc(bytes); }
void *__wrap_calloc(size_t count, size_t bytes) { return fails() ? NULL : __real_calloc(count, bytes); }
void *__wrap_realloc(void *old, size_t bytes) { return fails() ? NULL : __real_realloc(old, bytes); }

static void reopen(model_limits limits) {
    model_close(context);
    REQUIRE(model_open(&context, "model.weights", 1) == MODEL_OK);
    REQUIRE(model_set_limits(context, &limits) == MODEL_OK);
}

/* Return the options of a reply with just so many tokens, one to a step. */
static model_generate_options exactly(int64_t tokens) {
    model_generate_options options = model_generate_defaults();
    options.min_new_tokens = options.max_new_tokens = tokens;
    options.stop_strings = NULL;
    options.prompt_lookup_num_tokens = 0;
    return options;
}

/* Return a request whose prompt repeats one token, or null if it was refused. */
static model_request *submit(int64_t token, size_t length, model_generate_options options) {
    int64_t tokens[MAX_PROMPT];
    for (size_t index = 0; index < length; index++) tokens[index] = token;
    model_request *request;
    model_submit(context, &(model_prompt){.tokens = tokens, .length = length}, &options, &request);
    return request;
}

static size_t step(void) {
    size_t rows;
    REQUIRE(model_step(context, &rows) == MODEL_OK);
    return rows;
}

static model_reply reply_of(model_request *request) {
    model_reply reply;
    REQUIRE(model_read(context, request, 0, &reply) == MODEL_OK);
    return reply;
}

/* Whichever allocation fails, at most one request does, and the others have their usual tokens. */
static void failed_allocations(void) {
    enum { REQUESTS = 3, TOKENS = 3, STEPS = 40 };
    int64_t expected[REQUESTS][TOKENS];
    for (long failing = 0; failing <= 1 || allocations_until_failure <= 0; failing++) {
        reopen((model_limits){0});
        allocations_until_failure = failing;
        model_request *requests[REQUESTS];
        for (int number = 0; number < REQUESTS; number++) {
            model_generate_options options = exactly(TOKENS);
            options.num_beams = 1 + number % 2;
            options.logprobs = number - 1;
            requests[number] = submit(5 + number, number ? 4 : 63, options);
        }
        for (int count = 0; count < STEPS; count++) step();
        int failures = 0;
        for (int number = 0; number < REQUESTS; number++) {
            model_reply reply;
            if (!requests[number] || model_read(context, requests[number], 0, &reply) == MODEL_OUT_OF_MEMORY) {
                failures++;
                continue;
            }
            reply = reply_of(requests[number]);
            REQUIRE(reply.length == TOKENS);
            if (failing == 0) memcpy(expected[number], reply.tokens, sizeof expected[number]);
            REQUIRE(memcmp(expected[number], reply.tokens, sizeof expected[number]) == 0);
        }
        REQUIRE(failures <= (failing > 0));
    }
}

/* Kept prefixes give their memory to a request that could not be submitted otherwise. */
static void submitting_without_memory(void) {
    reopen((model_limits){0});
    submit(5, 20, exactly(1));
    step();
    allocations_until_failure = 1;
    model_request *request = submit(5, 20, exactly(1));
    REQUIRE(request && step() == 20);
}

/* No request starts behind one that waits for memory, since that one would take its pages again at every step. */
static void waiting_for_memory(void) {
    reopen((model_limits){.cache_bytes = 5 * PAGE_BYTES});
    submit(5, 10, exactly(30));
    submit(6, 300, exactly(1));
    model_request *last = submit(7, 40, exactly(20));
    size_t rows = 0;
    while (reply_of(last).ending == MODEL_GOES_ON) rows += step();
    REQUIRE(rows == (10 + 29) + 300 + (40 + 19));
}

/* A reply has a row in every step, however many older prompts would fill it. */
static void decoding_behind_prompts(void) {
    reopen((model_limits){.max_step_rows = 8});
    model_request *prompts[] = {submit(5, 100, exactly(1)), submit(6, 100, exactly(1))};
    model_request *decoding = submit(7, 3, exactly(9));
    for (int number = 0; number < 2; number++) model_pause(context, prompts[number], true);
    step();
    for (int number = 0; number < 2; number++) model_pause(context, prompts[number], false);
    for (size_t length = 2; length <= 9; length++) REQUIRE(step() == 8 && reply_of(decoding).length == length);
}

/* A request whose logits wait for the caller gives up its turn. Otherwise model_generate would step for ever. */
static void waiting_for_the_hook(void) {
    reopen((model_limits){.max_sequences = 1, .cache_bytes = 1});
    model_generate_options hooked = exactly(2);
    hooked.has_logits_hook = true;
    model_request *waiting = submit(5, 10, hooked), *next = submit(6, 10, exactly(1));
    REQUIRE(step() == 10 && reply_of(waiting).logits);
    REQUIRE(step() == 10 && reply_of(next).length == 1);
    model_resume(context, waiting);
    REQUIRE(step() == 11 && reply_of(waiting).logits);
}

int main(int count, char **arguments) {
    const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {
        {"failed_allocations", failed_allocations},     {"submitting_without_memory", submitting_without_memory},
        {"waiting_for_memory", waiting_for_memory},     {"decoding_behind_prompts", decoding_behind_prompts},
        {"waiting_for_the_hook", waiting_for_the_hook},
    };
    for (size_t index = 0; count == 2 && index < sizeof scenarios / sizeof *scenarios; index++) {
        if (strcmp(arguments[1], scenarios[index].name) != 0) continue;
        scenarios[index].run();
        model_close(context);
        return 0;
    }
    return 2;
}

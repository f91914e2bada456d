/* A seeded property test of batch invariance, for any build that generates from tokens. Run it in the build's folder.
 *
 * Each job is first computed alone, from an empty cache, on one thread and without guesses. Then the jobs arrive at
 * random, in contexts with random threads and limits, while others are cancelled and paused and the cache is reset.
 * Every logit, token, log-probability and score must have the same bits.
 *
 *     ./invariance SEED ROUNDS */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { JOBS = 16, MAX_RUNNING = 9, MAX_NEW_TOKENS = 20, STEPS_PER_ROUND = 120, PAGE_BYTES_GUESS = 4096 };
enum { MAX_PROMPT = MODEL_CONTEXT_TOKENS - MAX_NEW_TOKENS < 700 ? MODEL_CONTEXT_TOKENS - MAX_NEW_TOKENS : 700 };

typedef struct {
    int64_t tokens[MAX_PROMPT];
    size_t length;
    model_generate_options options;
    uint64_t expected;
} job;

typedef struct {
    const job *job;
    model_request *request;
    uint64_t digest;
} running;

static uint64_t random_state;
static size_t cached_tokens, finished;

static size_t below(size_t end) {
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (size_t)(random_state >> 33) % end;
}

static void require(model_context *context, model_status status) {
    if (status == MODEL_OK) return;
    fprintf(stderr, "%s: %s\n", model_status_text(status), model_last_error(context));
    exit(1);
}

static void absorb(uint64_t *digest, const void *data, size_t bytes) {
    for (size_t index = 0; index < bytes; index++)
        *digest = (*digest ^ ((const uint8_t *)data)[index]) * 1099511628211u;
}

/* The prompts share beginnings of all lengths, and repeat themselves so that prompt lookup has something to guess. */
static void make_job(job *jobs, size_t number) {
    job *made = &jobs[number];
    made->length = 1 + below(number % 3 ? MAX_PROMPT / 4 : MAX_PROMPT);
    const size_t period = 2 + below(30), alphabet = number % 2 ? 3 : MODEL_VOCABULARY - 3;
    for (size_t index = 0; index < made->length; index++)
        made->tokens[index] =
            index >= period && below(12) ? made->tokens[index - period] : 3 + (int64_t)below(alphabet);
    const job *earlier = &jobs[below(number + 1)];
    const size_t shared = earlier->length < made->length ? earlier->length : made->length;
    memmove(made->tokens, earlier->tokens, (below(3) ? below(shared + 1) : shared) * sizeof(int64_t));

    static const int64_t few_tokens[] = {3, 4, 5};
    static const model_bias biases[] = {{few_tokens, 1, 30}, {few_tokens + 1, 1, 30}, {few_tokens + 2, 1, 30}};
    model_generate_options *options = &made->options;
    *options = model_generate_defaults();
    options->max_new_tokens = 1 + (int64_t)below(MAX_NEW_TOKENS);
    options->num_beams = number % 5 == 4 ? 3 : 1;
    options->has_logits_hook = number % 4 == 0;
    options->logprobs = 3;
    options->temperature = number % 3 == 1 ? 0.8 : 0;
    options->seed = number;
    if (number % 2) { /* Such a reply keeps to its prompt's few tokens, so some guesses are right and some wrong. */
        options->sequence_bias = biases;
        options->sequence_bias_count = 3;
    }
}

static void submit(model_context *context, running *slot, const job *chosen, int64_t guesses) {
    model_generate_options options = chosen->options;
    options.prompt_lookup_num_tokens = guesses;
    *slot = (running){chosen, NULL, 1};
    const model_prompt prompt = {.tokens = chosen->tokens, .length = chosen->length};
    require(context, model_submit(context, &prompt, &options, &slot->request));
}

/* Take in what a request has produced, and release it if it has ended. */
static bool has_ended(model_context *context, running *slot) {
    model_reply reply;
    require(context, model_read(context, slot->request, 0, &reply));
    if (reply.logits) {
        for (size_t beam = 0; beam < reply.beams; beam++) {
            require(context, model_read(context, slot->request, beam, &reply));
            absorb(&slot->digest, reply.logits, MODEL_VOCABULARY * sizeof(float));
        }
        require(context, model_resume(context, slot->request));
        require(context, model_read(context, slot->request, 0, &reply));
    }
    if (reply.ending == MODEL_GOES_ON) return false;
    for (size_t beam = 0; beam < reply.beams; beam++) {
        require(context, model_read(context, slot->request, beam, &reply));
        absorb(&slot->digest, reply.tokens, reply.length * sizeof *reply.tokens);
        absorb(&slot->digest, reply.logprobs, reply.length * 4 * sizeof *reply.logprobs);
        absorb(&slot->digest, &reply.score, sizeof reply.score);
    }
    cached_tokens += reply.cached_tokens;
    require(context, model_release(context, &slot->request));
    return true;
}

static uint64_t digest_alone(const job *chosen) {
    model_context *context;
    require(NULL, model_open(&context, "model.weights", 1));
    running slot;
    submit(context, &slot, chosen, 0);
    do require(context, model_step(context, NULL));
    while (!has_ended(context, &slot));
    model_close(context);
    return slot.digest;
}

static void set_random_limits(model_context *context) {
    const model_limits limits = {
        .max_sequences = below(3) ? 1 + below(MAX_RUNNING) : 0,
        .max_step_rows = below(2) ? 1 + below(below(2) ? 12 : 256) : 0,
        .cache_bytes = below(2) ? (size_t)PAGE_BYTES_GUESS << below(10) : 0,
    };
    require(context, model_set_limits(context, &limits));
}

static void run_round(const job *jobs) {
    model_context *context;
    require(NULL, model_open(&context, "model.weights", 1 + (int)below(3)));
    set_random_limits(context);
    running slots[MAX_RUNNING] = {{0}};
    for (int step = 0; step < STEPS_PER_ROUND; step++) {
        for (running *slot = slots; slot < slots + MAX_RUNNING; slot++) {
            if (!slot->request) {
                if (!below(4)) submit(context, slot, &jobs[below(JOBS)], (int64_t)below(11));
            } else if (!below(150)) {
                require(context, model_release(context, &slot->request));
            } else if (!below(4)) {
                require(context, model_pause(context, slot->request, !below(8)));
            } else if (has_ended(context, slot)) {
                finished++;
                if (slot->digest == slot->job->expected) continue;
                fprintf(stderr, "job %d differs at step %d\n", (int)(slot->job - jobs), step);
                exit(1);
            }
        }
        if (!below(100)) require(context, model_reset(context));
        if (!below(40)) set_random_limits(context);
        require(context, model_step(context, NULL));
    }
    model_close(context); /* This frees the requests that are left. */
}

int main(int count, char **arguments) {
    if (count != 3) return 2;
    random_state = strtoull(arguments[1], NULL, 10);
    static job jobs[JOBS];
    for (size_t number = 0; number < JOBS; number++) {
        make_job(jobs, number);
        jobs[number].expected = digest_alone(&jobs[number]);
    }
    for (int round = atoi(arguments[2]); round > 0; round--) run_round(jobs);
    printf("%zu %zu\n", finished, cached_tokens);
    return 0;
}

/* Prints the ids of the tokens that follow the given ones, each as it comes, and the speed on stderr. */
#define _POSIX_C_SOURCE 200809L
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

typedef struct {
    int count;
    double first_time;
} progress_record;

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* The first token ends the prefill, so the speed is that of decode alone. */
static void print_speed(const progress_record *progress) {
    fprintf(stderr, "%.1f tokens a second\n", (progress->count - 1) / (seconds() - progress->first_time));
}

static bool print_token(void *user, int64_t token, model_ending ending) {
    progress_record *progress = user;
    if (progress->count++ == 0) progress->first_time = seconds();
    else if (ending != MODEL_GOES_ON) print_speed(progress);
    printf("%" PRId64 "\n", token);
    return fflush(stdout) == 0; /* False ends the reply. */
}

int main(int argc, char **argv) {
    static int64_t prompt[MODEL_CONTEXT_TOKENS];
    const int length = argc - 3;
    if (length < 1 || length > MODEL_CONTEXT_TOKENS) {
        fprintf(stderr, "usage: %s model.weights COUNT TOKEN...   (%d tokens at most)\n", argv[0],
                MODEL_CONTEXT_TOKENS);
        return 2;
    }
    for (int index = 0; index < length; index++) prompt[index] = strtoll(argv[3 + index], NULL, 10);
    model_generate_options options = model_generate_defaults();
    options.max_new_tokens = strtoll(argv[2], NULL, 10);

    model_context *context;
    model_status status = model_open(&context, argv[1], /*threads=*/0);
    if (status != MODEL_OK) {
        fprintf(stderr, "%s: %s\n", argv[1], model_status_text(status));
        return 2;
    }
    status = model_generate(context, prompt, (size_t)length, &options, print_token, &(progress_record){0, 0});
    if (status != MODEL_OK) fprintf(stderr, "%s\n", model_last_error(context));
    model_close(context);
    return status == MODEL_OK ? 0 : 2;
}

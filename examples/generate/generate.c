/* Greedy generation: prints the ids of the tokens that follow the given ones, and the speed on stderr. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "decoder.h"

enum { CONTEXT = 1024, CHUNK = 64 }; /* The upper ends of the build's --dynamic ranges. */

static int64_t tokens[CONTEXT + 1], positions[CONTEXT];
static bool visible[CONTEXT];
static float logits[DECODER_OUTPUT_COUNT];

/* Feeds tokens[first] up to tokens[end]. The context remembers the ones before them. */
static bool feed(decoder_context *context, int first, int end) {
    return decoder_set_size(context, "tokens:0", end - first) == DECODER_OK &&
           decoder_set_size(context, "positions:0", end - first) == DECODER_OK &&
           decoder_set_size(context, "visible:0", end) == DECODER_OK &&
           decoder_run(context, tokens + first, positions + first, visible, logits) == DECODER_OK;
}

static int64_t likeliest(void) {
    int64_t best = 0;
    for (int64_t token = 1; token < DECODER_OUTPUT_COUNT; token++)
        if (logits[token] > logits[best]) best = token;
    return best;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    const int prompt = argc - 3, wanted = argc > 2 ? atoi(argv[2]) : 0;
    if (prompt < 1 || wanted < 1 || wanted > CONTEXT - prompt) {
        fprintf(stderr, "usage: %s decoder.weights COUNT TOKEN...   (%d tokens in all at most)\n", argv[0], CONTEXT);
        return 2;
    }
    for (int at = 0; at < prompt; at++) tokens[at] = strtoll(argv[3 + at], NULL, 10);
    for (int at = 0; at < CONTEXT; at++) positions[at] = at, visible[at] = true;

    decoder_context *context;
    const decoder_status status = decoder_open(&context, argv[1], /*threads=*/0);
    if (status != DECODER_OK) {
        fprintf(stderr, "%s: %s\n", argv[1], decoder_status_text(status));
        return 2;
    }
    bool fine = true;
    for (int at = 0; fine && at < prompt; at += CHUNK) fine = feed(context, at, at + CHUNK < prompt ? at + CHUNK : prompt);
    const double start = seconds();
    for (int at = prompt; fine && at < prompt + wanted; at++) {
        tokens[at] = likeliest();
        printf("%lld\n", (long long)tokens[at]);
        fine = feed(context, at, at + 1);
    }
    if (fine) fprintf(stderr, "%.1f tokens a second\n", wanted / (seconds() - start));
    else fprintf(stderr, "%s\n", decoder_last_error(context));
    decoder_close(context);
    return fine ? 0 : 2;
}

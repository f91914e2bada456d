/* Gives a file to a build's runner as its input and as its weights, and copies it to FILE.read if it is an array.
 *
 * Compile it in the build's folder, beside good.npy. With -DWITH_LIBFUZZER, libFuzzer makes the files. */
#define main runner_main
#include "model_run.c"
#undef main

static void run(char *weights, char *input) {
    /* The checksum would stop damaged weights before they reach a kernel. */
    char *arguments[] = {"model_run", "--no-check-weights", "--threads", "1", "--weights", weights, input, "out.npy"};
    const int code = runner_main(sizeof arguments / sizeof *arguments, arguments);
    if (code != 0 && code != 2) abort();
}

static void try_file(char *path) {
    char copy[256];
    oc_array array = {0};
    snprintf(copy, sizeof copy, "%s.read", path);
    if (!oc_npy_read(path, &array) && oc_npy_write(copy, &array)) abort();
    free(array.data);
    run("model.weights", path);
    run(path, "good.npy");
}

#ifdef WITH_LIBFUZZER
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    FILE *file = fopen("case", "wb");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file) != 0) abort();
    try_file("case");
    return 0;
}
#else
int main(int argc, char **argv) {
    for (int index = 1; index < argc; index++) {
        puts(argv[index]); /* After a crash, the last line names the file. */
        fflush(stdout);
        try_file(argv[index]);
    }
    return 0;
}
#endif

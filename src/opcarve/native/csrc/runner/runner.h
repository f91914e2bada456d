/* The command NAME_run, which runs a model on .npy files.
 *
 * The including file defines the table of entries, and OC_MODEL(suffix), which gives a name of the model's C API. */
#ifndef OC_RUNNER_H
#define OC_RUNNER_H

#include "npy.h"

#if defined(_WIN32)
#define OC_SEPARATOR '\\'
OC_FUNCTION bool oc_executable_path(char *path, unsigned capacity) {
    return GetModuleFileNameA(NULL, path, capacity) != 0;
}
#elif defined(__APPLE__)
#include <mach-o/dyld.h>
#define OC_SEPARATOR '/'
OC_FUNCTION bool oc_executable_path(char *path, uint32_t capacity) {
    return _NSGetExecutablePath(path, &capacity) == 0;
}
#else
#include <unistd.h>
#define OC_SEPARATOR '/'
OC_FUNCTION bool oc_executable_path(char *path, size_t capacity) {
    return readlink("/proc/self/exe", path, capacity) >= 0;
}
#endif

enum { OC_EXIT_BAD_INPUT = 2, OC_RUNNER_MAX_PATH = 4096 };

/* An input or an output of an entry. */
typedef struct {
    const char *name, *dtype;
    char kind; /* As in oc_array. */
    int item_bytes, rank;
    bool owned;                    /* The context owns this output, because its size depends on the data. */
    const int64_t *shape;          /* An input's lengths. A dynamic axis has -1 less its slot. */
    const int64_t *scale, *offset; /* A dynamic axis has the length scale * size + offset. */
} oc_runner_io;

typedef struct {
    const char *name;       /* Null for a model that was built alone. */
    const oc_runner_io *io; /* The inputs, and then the outputs. */
    int input_count, io_count, slot_count;
} oc_runner_entry;

#define OC_UNSET INT64_MIN

/* Prints a problem, after its subject if that is not empty, and returns the exit code. */
OC_FUNCTION int oc_runner_error(const char *subject, const char *problem) {
    fprintf(stderr, "%s%s%s\n", subject, *subject ? " " : "", problem);
    return OC_EXIT_BAD_INPUT;
}

OC_FUNCTION int oc_runner_usage(const char *command, const oc_runner_entry *entries, int entry_count) {
    fprintf(stderr, "usage: %s [--threads N] [--weights FILE] [--no-check-weights]", command);
    if (entries->name)
        fputs(" CALL...\nThe calls run in turn and share the model's state. Each is an entry and its files:", stderr);
    for (const oc_runner_entry *entry = entries; entry < entries + entry_count; entry++) {
        if (entry->name) fprintf(stderr, "\n  %s", entry->name);
        for (int index = 0; index < entry->io_count; index++)
            fprintf(stderr, " %s:%s.npy", index < entry->input_count ? "IN" : "OUT", entry->io[index].name);
    }
    fputs("\n", stderr);
    return OC_EXIT_BAD_INPUT;
}

/* Returns the entry that the arguments from `*next` on call, or null if they are not a call. `*next` moves past the
 * entry's name, which may be left out if there is only one entry. */
OC_FUNCTION const oc_runner_entry *oc_runner_parse_call(int argc, char **argv, int *next,
                                                        const oc_runner_entry *entries, int entry_count) {
    const int remaining = argc - *next;
    for (const oc_runner_entry *entry = entries; entry < entries + entry_count; entry++) {
        if (!entry->name || remaining == 0 || strcmp(argv[*next], entry->name) != 0) continue;
        ++*next;
        return remaining > entry->io_count ? entry : NULL;
    }
    const bool is_option = remaining > 0 && strncmp(argv[*next], "--", 2) == 0;
    return entry_count == 1 && remaining == entries->io_count && !is_option ? entries : NULL;
}

/* Reads an input, checks its type and shape, and sets the dynamic sizes that it is the first to give. `sizes` holds
 * what earlier inputs made each slot, or OC_UNSET. */
OC_FUNCTION int oc_runner_read_input(OC_MODEL(context) *context, const oc_runner_io *input, const char *path,
                                     oc_array *array, int64_t *sizes) {
    const char *problem = oc_npy_read(path, array);
    if (problem) return oc_runner_error(path, problem);
    if (array->kind != input->kind || array->item_bytes != input->item_bytes || array->rank != input->rank) {
        fprintf(stderr, "%s is not %s with %d axes, as the input %s must be\n", path, input->dtype, input->rank,
                input->name);
        return OC_EXIT_BAD_INPUT;
    }
    for (int axis = 0; axis < input->rank; axis++) {
        int64_t expected = input->shape[axis];
        if (expected < 0) {
            int64_t *size = &sizes[-1 - expected];
            if (*size == OC_UNSET) {
                char name[1024];
                snprintf(name, sizeof name, "%s:%d", input->name, axis);
                if (OC_MODEL(set_size)(context, name, array->shape[axis]) != 0)
                    return oc_runner_error("", OC_MODEL(last_error)(context));
                *size = (array->shape[axis] - input->offset[axis]) / input->scale[axis];
            }
            expected = *size * input->scale[axis] + input->offset[axis];
        }
        if (array->shape[axis] != expected) {
            fprintf(stderr, "%s has size %" PRId64 " on axis %d, but the input %s needs %" PRId64 "\n", path,
                    array->shape[axis], axis, input->name, expected);
            return OC_EXIT_BAD_INPUT;
        }
    }
    return 0;
}

/* Gives an output its type, and its shape and memory unless the context owns it. */
OC_FUNCTION int oc_runner_prepare_output(OC_MODEL(context) *context, const oc_runner_io *output, oc_array *array) {
    *array = (oc_array){.kind = output->kind, .item_bytes = output->item_bytes};
    if (output->owned) return 0;
    OC_MODEL(output_shape)(context, output->name, array->shape, &array->rank);
    const int64_t bytes = oc_array_bytes(array);
    array->data = bytes < 0 ? NULL : malloc((size_t)bytes + 1);
    return array->data ? 0 : oc_runner_error(output->name, "does not fit in memory; use smaller inputs");
}

/* Reads an entry's inputs, runs it, and writes its outputs. */
OC_FUNCTION int oc_runner_run(OC_MODEL(context) *context, const oc_runner_entry *entry, char **paths, oc_array *arrays,
                              void **buffers, int64_t *sizes) {
    const oc_runner_io *io = entry->io;
    for (int index = 0; index < entry->io_count; index++) {
        oc_array *array = &arrays[index];
        const int code = index < entry->input_count
                             ? oc_runner_read_input(context, &io[index], paths[index], array, sizes)
                             : oc_runner_prepare_output(context, &io[index], array);
        if (code != 0) return code;
        buffers[index] = array->data;
    }
    if (OC_MODEL(run_entry)(context, entry->name, buffers) != 0)
        return oc_runner_error("", OC_MODEL(last_error)(context));
    for (int index = entry->input_count; index < entry->io_count; index++) {
        oc_array array = arrays[index];
#ifdef OC_OWNS_OUTPUTS
        const void *data = array.data;
        if (io[index].owned) OC_MODEL(output)(context, io[index].name, &data, array.shape, &array.rank);
        array.data = (char *)data;
#endif
        const char *problem = oc_npy_write(paths[index], &array);
        if (problem) return oc_runner_error(paths[index], problem);
    }
    return 0;
}

/* Makes one call, and frees its arrays whatever the outcome. */
OC_FUNCTION int oc_runner_call(OC_MODEL(context) *context, const oc_runner_entry *entry, char **paths) {
    oc_array *arrays = calloc((size_t)entry->io_count + 1, sizeof *arrays);
    void **buffers = calloc((size_t)entry->io_count + 1, sizeof *buffers);
    int64_t *sizes = calloc((size_t)entry->slot_count + 1, sizeof *sizes);
    for (int slot = 0; sizes && slot < entry->slot_count; slot++) sizes[slot] = OC_UNSET;
    const int code = arrays && buffers && sizes ? oc_runner_run(context, entry, paths, arrays, buffers, sizes)
                                                : oc_runner_error("", "there is not enough memory");
    for (int index = 0; arrays && index < entry->io_count; index++) free(arrays[index].data);
    free(arrays);
    free(buffers);
    free(sizes);
    return code;
}

/* Writes the path of the file `name` that lies beside the command. `path` is 2 * OC_RUNNER_MAX_PATH bytes of zero. */
OC_FUNCTION void oc_path_beside_command(char *path, const char *command, const char *name) {
    if (!oc_executable_path(path, OC_RUNNER_MAX_PATH)) snprintf(path, OC_RUNNER_MAX_PATH, "%s", command);
    char *separator = strrchr(path, OC_SEPARATOR);
    snprintf(separator ? separator + 1 : path, OC_RUNNER_MAX_PATH, "%s", name);
}

/* This is the command's `main`. */
OC_FUNCTION int oc_runner(int argc, char **argv, const char *weights_name, const oc_runner_entry *entries,
                          int entry_count) {
    char default_weights[2 * OC_RUNNER_MAX_PATH] = {0};
    oc_path_beside_command(default_weights, argv[0], weights_name);
    const char *weights = default_weights;
    int threads = 0;
    bool check_weights = true;
    int next = 1;
    for (; next < argc; next++) {
        const char *option = argv[next];
        const char *value = argv[next + 1];
        if (strcmp(option, "--no-check-weights") == 0) check_weights = false;
        else if (value && strcmp(option, "--weights") == 0) weights = argv[++next];
        else if (value && strcmp(option, "--threads") == 0 && sscanf(value, "%8d", &threads) == 1) next++;
        else break;
    }

    /* Every call is parsed before the first one writes a file. */
    int parsed = next;
    do {
        const oc_runner_entry *entry = oc_runner_parse_call(argc, argv, &parsed, entries, entry_count);
        if (!entry) return oc_runner_usage(argv[0], entries, entry_count);
        parsed += entry->io_count;
    } while (parsed < argc);

    OC_MODEL(context) *context;
    const OC_MODEL(status) status = check_weights ? OC_MODEL(open)(&context, weights, threads)
                                                  : OC_MODEL(open_unchecked)(&context, weights, threads, 0);
    if (status != 0) {
        fprintf(stderr, "cannot open the model with %s: %s\n", weights, OC_MODEL(status_text)(status));
        return OC_EXIT_BAD_INPUT;
    }
    int code = 0;
    do {
        const oc_runner_entry *entry = oc_runner_parse_call(argc, argv, &next, entries, entry_count);
        code = oc_runner_call(context, entry, argv + next);
        next += entry->io_count;
    } while (code == 0 && next < argc);
    OC_MODEL(close)(context);
    return code;
}

#endif

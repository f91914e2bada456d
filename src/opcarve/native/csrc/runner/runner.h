/* A command that runs a model on .npy files. The including file defines OC_MODEL(name) and the table of entries. */
#ifndef OC_RUNNER_H
#define OC_RUNNER_H

#include "npy.h"

#if defined(_WIN32)
#define OC_SEPARATOR '\\'
OC_FUNCTION bool oc_own_path(char *path, unsigned room) { return GetModuleFileNameA(NULL, path, room) != 0; }
#elif defined(__APPLE__)
#include <mach-o/dyld.h>
#define OC_SEPARATOR '/'
OC_FUNCTION bool oc_own_path(char *path, uint32_t room) { return _NSGetExecutablePath(path, &room) == 0; }
#else
#include <unistd.h>
#define OC_SEPARATOR '/'
OC_FUNCTION bool oc_own_path(char *path, size_t room) { return readlink("/proc/self/exe", path, room) >= 0; }
#endif

typedef struct {
    const char *name, *dtype;
    char kind;
    int item_bytes, rank;
    bool owned;           /* An output whose size depends on the data. */
    const int64_t *shape; /* An input's fixed sizes. A dynamic one is -1 - its slot. */
    const int64_t *scale, *offset;
} oc_runner_io;

typedef struct {
    const char *name; /* Null for a model that was built alone. */
    const oc_runner_io *ports;
    int inputs, count, slots;
} oc_runner_entry;

#define OC_UNSET INT64_MIN

OC_FUNCTION int oc_complain(const char *subject, const char *problem) {
    fprintf(stderr, "%s%s%s\n", subject, *subject ? " " : "", problem);
    return 2;
}

OC_FUNCTION int oc_runner_usage(const char *command, const oc_runner_entry *entries, int entry_count) {
    fprintf(stderr, "usage: %s [--threads N] [--weights FILE] [--no-check-weights]", command);
    if (entries->name) fputs(" CALL...\nThe calls run in turn and share the model's state. Each is an entry and its files:", stderr);
    for (const oc_runner_entry *entry = entries; entry < entries + entry_count; entry++) {
        if (entry->name) fprintf(stderr, "\n  %s", entry->name);
        for (int port = 0; port < entry->count; port++)
            fprintf(stderr, " %s:%s.npy", port < entry->inputs ? "IN" : "OUT", entry->ports[port].name);
    }
    fputs("\n", stderr);
    return 2;
}

/* The entry that the arguments from `*next` on call, or null. `*next` moves past its name, which an only entry may omit. */
OC_FUNCTION const oc_runner_entry *oc_runner_called(int argc, char **argv, int *next, const oc_runner_entry *entries, int entry_count) {
    const int left = argc - *next;
    for (const oc_runner_entry *entry = entries; entry < entries + entry_count; entry++) {
        if (!entry->name || left == 0 || strcmp(argv[*next], entry->name) != 0) continue;
        ++*next;
        return left > entry->count ? entry : NULL;
    }
    return entry_count == 1 && left == entries->count && (left == 0 || strncmp(argv[*next], "--", 2) != 0) ? entries : NULL;
}

/* `sizes` holds what earlier inputs made each slot, or OC_UNSET. */
OC_FUNCTION int oc_runner_input(OC_MODEL(context) *context, const oc_runner_io *port, const char *path, oc_array *array, int64_t *sizes) {
    const char *problem = oc_npy_read(path, array);
    if (problem) return oc_complain(path, problem);
    if (array->kind != port->kind || array->item_bytes != port->item_bytes || array->rank != port->rank) {
        fprintf(stderr, "%s is not %s with %d axes, as the input %s must be\n", path, port->dtype, port->rank, port->name);
        return 2;
    }
    for (int axis = 0; axis < port->rank; axis++) {
        int64_t wanted = port->shape[axis];
        if (wanted < 0) {
            char name[1024];
            int64_t *size = &sizes[-1 - wanted];
            snprintf(name, sizeof name, "%s:%d", port->name, axis);
            if (*size == OC_UNSET && OC_MODEL(set_size)(context, name, array->shape[axis]) != 0)
                return oc_complain("", OC_MODEL(last_error)(context));
            if (*size == OC_UNSET) *size = (array->shape[axis] - port->offset[axis]) / port->scale[axis];
            wanted = *size * port->scale[axis] + port->offset[axis];
        }
        if (array->shape[axis] != wanted) {
            fprintf(stderr, "%s has size %" PRId64 " on axis %d, but the input %s needs %" PRId64 "\n", path, array->shape[axis], axis,
                    port->name, wanted);
            return 2;
        }
    }
    return 0;
}

OC_FUNCTION int oc_runner_run(OC_MODEL(context) *context, const oc_runner_entry *entry, char **paths, oc_array *arrays, void **buffers,
                              int64_t *sizes) {
    const oc_runner_io *ports = entry->ports;
    const int inputs = entry->inputs, count = entry->count;
    for (int port = 0; port < count; port++) {
        oc_array *array = &arrays[port];
        if (port < inputs) {
            if (oc_runner_input(context, &ports[port], paths[port], array, sizes) != 0) return 2;
        } else {
            *array = (oc_array){.kind = ports[port].kind, .item_bytes = ports[port].item_bytes};
            if (ports[port].owned) continue;
            OC_MODEL(output_shape)(context, ports[port].name, array->shape, &array->rank);
            array->data = oc_array_bytes(array) < 0 ? NULL : malloc((size_t)oc_array_bytes(array) + 1);
            if (!array->data) return oc_complain(ports[port].name, "does not fit in memory; use smaller inputs");
        }
        buffers[port] = array->data;
    }
    if (OC_MODEL(run_entry)(context, entry->name, buffers) != 0) return oc_complain("", OC_MODEL(last_error)(context));
    for (int port = inputs; port < count; port++) {
        oc_array array = arrays[port];
#ifdef OC_OWNS_OUTPUTS
        const void *data = array.data;
        if (ports[port].owned) OC_MODEL(output)(context, ports[port].name, &data, array.shape, &array.rank);
        array.data = (char *)data;
#endif
        const char *problem = oc_npy_write(paths[port], &array);
        if (problem) return oc_complain(paths[port], problem);
    }
    return 0;
}

OC_FUNCTION int oc_runner_call(OC_MODEL(context) *context, const oc_runner_entry *entry, char **paths) {
    oc_array *arrays = calloc((size_t)entry->count + 1, sizeof *arrays);
    void **buffers = calloc((size_t)entry->count + 1, sizeof *buffers);
    int64_t *sizes = calloc((size_t)entry->slots + 1, sizeof *sizes);
    for (int slot = 0; sizes && slot < entry->slots; slot++) sizes[slot] = OC_UNSET;
    int code = arrays && buffers && sizes ? oc_runner_run(context, entry, paths, arrays, buffers, sizes)
                                          : oc_complain("", "there is not enough memory");
    for (int port = 0; arrays && port < entry->count; port++) free(arrays[port].data);
    free(arrays);
    free(buffers);
    free(sizes);
    return code;
}

OC_FUNCTION int oc_runner(int argc, char **argv, const char *weights_name, const oc_runner_entry *entries, int entry_count) {
    /* By default the weights lie beside the command. */
    char beside[8192] = {0};
    if (!oc_own_path(beside, 4096)) snprintf(beside, 4096, "%s", argv[0]);
    char *slash = strrchr(beside, OC_SEPARATOR);
    snprintf(slash ? slash + 1 : beside, 4000, "%s", weights_name);
    const char *weights = beside;
    int threads = 0, next = 1;
    bool check_weights = true;
    for (; next < argc; next++) {
        const char *option = argv[next], *value = argv[next + 1];
        if (strcmp(option, "--no-check-weights") == 0) check_weights = false;
        else if (value && strcmp(option, "--weights") == 0) weights = argv[++next];
        else if (value && strcmp(option, "--threads") == 0 && sscanf(value, "%8d", &threads) == 1) next++;
        else break;
    }
    int checked = next; /* Every call is understood before the first one writes a file. */
    do {
        const oc_runner_entry *entry = oc_runner_called(argc, argv, &checked, entries, entry_count);
        if (!entry) return oc_runner_usage(argv[0], entries, entry_count);
        checked += entry->count;
    } while (checked < argc);

    OC_MODEL(context) *context;
    const OC_MODEL(status) status = check_weights ? OC_MODEL(open)(&context, weights, threads)
                                                  : OC_MODEL(open_unchecked)(&context, weights, threads, 0);
    if (status != 0) {
        fprintf(stderr, "cannot open the model with %s: %s\n", weights, OC_MODEL(status_text)(status));
        return 2;
    }
    int code = 0;
    do {
        const oc_runner_entry *entry = oc_runner_called(argc, argv, &next, entries, entry_count);
        code = oc_runner_call(context, entry, argv + next);
        next += entry->count;
    } while (code == 0 && next < argc);
    OC_MODEL(close)(context);
    return code;
}

#endif

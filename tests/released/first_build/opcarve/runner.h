/* A command that runs a model on .npy files. The including file defines OC_MODEL(name) and the table of ports. */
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
    const int64_t *shape; /* An input's fixed sizes. A dynamic one is -1 - its slot. */
    const int64_t *scale, *offset;
} oc_runner_port;

OC_FUNCTION int oc_complain(const char *subject, const char *problem) {
    fprintf(stderr, "%s%s%s\n", subject, *subject ? " " : "", problem);
    return 2;
}

OC_FUNCTION int oc_runner_usage(const char *command, const oc_runner_port *ports, int inputs, int count) {
    fprintf(stderr, "usage: %s [--threads N] [--weights FILE]", command);
    for (int port = 0; port < count; port++) fprintf(stderr, " %s:%s.npy", port < inputs ? "IN" : "OUT", ports[port].name);
    fputs("\n", stderr);
    return 2;
}

/* `sizes` holds what earlier inputs made each slot, or 0. */
OC_FUNCTION int oc_runner_input(OC_MODEL(context) *context, const oc_runner_port *port, const char *path, oc_array *array, int64_t *sizes) {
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
            if (!*size && OC_MODEL(set_size)(context, name, array->shape[axis]) != 0) return oc_complain("", OC_MODEL(last_error)(context));
            if (!*size) *size = (array->shape[axis] - port->offset[axis]) / port->scale[axis];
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

OC_FUNCTION int oc_runner_run(OC_MODEL(context) *context, const oc_runner_port *ports, int inputs, int count, char **paths,
                              oc_array *arrays, void **buffers, int64_t *sizes) {
    for (int port = 0; port < count; port++) {
        oc_array *array = &arrays[port];
        if (port < inputs) {
            if (oc_runner_input(context, &ports[port], paths[port], array, sizes) != 0) return 2;
        } else {
            *array = (oc_array){.kind = ports[port].kind, .item_bytes = ports[port].item_bytes};
            OC_MODEL(output_shape)(context, ports[port].name, array->shape, &array->rank);
            array->data = oc_array_bytes(array) < 0 ? NULL : malloc((size_t)oc_array_bytes(array) + 1);
            if (!array->data) return oc_complain(ports[port].name, "does not fit in memory; use smaller inputs");
        }
        buffers[port] = array->data;
    }
    if (OC_MODEL(run_buffers)(context, buffers) != 0) return oc_complain("", OC_MODEL(last_error)(context));
    for (int port = inputs; port < count; port++) {
        const char *problem = oc_npy_write(paths[port], &arrays[port]);
        if (problem) return oc_complain(paths[port], problem);
    }
    return 0;
}

OC_FUNCTION int oc_runner(int argc, char **argv, const char *weights_name, const oc_runner_port *ports, int inputs, int count, int slots) {
    /* By default the weights lie beside the command. */
    char beside[8192] = {0};
    if (!oc_own_path(beside, 4096)) snprintf(beside, 4096, "%s", argv[0]);
    char *slash = strrchr(beside, OC_SEPARATOR);
    snprintf(slash ? slash + 1 : beside, 4000, "%s", weights_name);
    const char *weights = beside;
    int threads = 0, next = 1;
    for (; next + 1 < argc && strncmp(argv[next], "--", 2) == 0; next += 2) {
        if (strcmp(argv[next], "--weights") == 0) weights = argv[next + 1];
        else if (strcmp(argv[next], "--threads") != 0 || sscanf(argv[next + 1], "%8d", &threads) != 1) break;
    }
    if (argc - next != count || (count && strncmp(argv[next], "--", 2) == 0)) return oc_runner_usage(argv[0], ports, inputs, count);

    OC_MODEL(context) *context;
    OC_MODEL(status) status = OC_MODEL(open)(&context, weights, threads);
    if (status != 0) {
        fprintf(stderr, "cannot open the model with %s: %s\n", weights, OC_MODEL(status_text)(status));
        return 2;
    }
    oc_array *arrays = calloc((size_t)count + 1, sizeof *arrays);
    void **buffers = calloc((size_t)count + 1, sizeof *buffers);
    int64_t *sizes = calloc((size_t)slots + 1, sizeof *sizes);
    int code = arrays && buffers && sizes ? oc_runner_run(context, ports, inputs, count, argv + next, arrays, buffers, sizes)
                                          : oc_complain("", "there is not enough memory");
    for (int port = 0; arrays && port < count; port++) free(arrays[port].data);
    free(arrays);
    free(buffers);
    free(sizes);
    OC_MODEL(close)(context);
    return code;
}

#endif

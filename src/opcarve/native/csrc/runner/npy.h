/* NumPy's .npy files, for the runner. Each function returns null, or what is wrong. */
#ifndef OC_NPY_H
#define OC_NPY_H

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
/* There, rename refuses a name that exists. */
OC_INLINE bool oc_replace(const char *from, const char *to) { return MoveFileExA(from, to, MOVEFILE_REPLACE_EXISTING); }
#else
OC_INLINE bool oc_replace(const char *from, const char *to) { return rename(from, to) == 0; }
#endif

#ifdef _WIN32 /* There a long has 32 bits, and ftell would stop at 2 GiB. */
#define oc_tell _ftelli64
#define oc_seek _fseeki64
#else
#define oc_tell ftell
#define oc_seek fseek
#endif

enum { OC_NPY_RANK = 64, OC_NPY_HEADER = 65535 };

typedef struct {
    char kind; /* 'f', 'c', 'i', 'u' or 'b' */
    int item_bytes, rank;
    int64_t shape[OC_NPY_RANK];
    char *data;
} oc_array;

/* -1 if there are too many to hold. */
OC_FUNCTION int64_t oc_array_bytes(const oc_array *array) {
    int64_t bytes = array->item_bytes;
    for (int axis = 0; axis < array->rank; axis++)
        if (array->shape[axis] < 0 || __builtin_mul_overflow(bytes, array->shape[axis], &bytes)) return -1;
    return bytes;
}

OC_FUNCTION const char *oc_npy_field(const char *header, const char *name) {
    const char *at = strstr(header, name);
    at = at ? strchr(at, ':') : NULL;
    return at ? at + 1 + strspn(at + 1, " ") : "";
}

OC_FUNCTION bool oc_npy_parse(const char *header, oc_array *array, bool *swapped, bool *fortran) {
    const char *type = oc_npy_field(header, "descr"), *at = oc_npy_field(header, "shape");
    if (strlen(type) < 6 || !strchr("<>|=", type[1]) || *at++ != '(') return false;
    const bool widest = strncmp(type + 2, "c16", 3) == 0;
    if (!strchr(type[2] == 'c' && !widest ? "8" : "1248", type[3]) || type[widest ? 5 : 4] != type[0]) return false;
    array->kind = type[2];
    array->item_bytes = widest ? 16 : type[3] - '0';
    *swapped = type[1] == '>';
    const char *order = oc_npy_field(header, "fortran_order");
    *fortran = strncmp(order, "True", 4) == 0;
    if (!*fortran && strncmp(order, "False", 5) != 0) return false;
    if (!strchr(array->item_bytes == 1 ? "biu" : "fciu", array->kind)) return false;
    for (array->rank = 0; *(at += strspn(at, " ,L")) != ')'; array->rank++) {
        char *end;
        if (array->rank == OC_NPY_RANK || *at < '0' || *at > '9') return false;
        array->shape[array->rank] = strtoll(at, &end, 10);
        at = end;
    }
    return true;
}

/* From the file's order of bytes and axes to C's. */
OC_FUNCTION void oc_npy_arrange(const oc_array *array, const char *from, int64_t bytes, bool swapped, bool fortran) {
    const int size = array->item_bytes, flip = swapped ? (array->kind == 'c' ? size / 2 : size) - 1 : 0;
    for (int64_t item = 0; item < bytes / size; item++) {
        int64_t source = fortran ? 0 : item, rest = item;
        for (int axis = array->rank - 1; fortran && axis >= 0; rest /= array->shape[axis--])
            source = source * array->shape[axis] + rest % array->shape[axis];
        for (int byte = 0; byte < size; byte++) array->data[item * size + byte] = from[source * size + (byte ^ flip)];
        if (array->kind == 'b') array->data[item] = array->data[item] != 0;
    }
}

OC_FUNCTION const char *oc_npy_read_from(FILE *file, oc_array *array) {
    unsigned char start[12] = {0};
    char header[OC_NPY_HEADER + 1] = {0};
    bool swapped, fortran;
    if (fread(start, 1, 10, file) != 10 || memcmp(start, "\x93NUMPY", 6) != 0) return "is not a .npy file; write it with numpy.save";
    if (start[6] > 1 && fread(start + 10, 1, 2, file) != 2) return "is truncated; write it again";
    const size_t length = start[8] | (size_t)start[9] << 8;
    if (start[10] || start[11] || fread(header, 1, length, file) != length || !oc_npy_parse(header, array, &swapped, &fortran))
        return "has a header that is damaged or not of plain numbers; write it with numpy.save";
    const int64_t bytes = oc_array_bytes(array), begin = oc_tell(file);
    if (bytes < 0 || oc_seek(file, 0, SEEK_END) != 0 || oc_tell(file) - begin < bytes || oc_seek(file, begin, SEEK_SET) != 0)
        return "is truncated; write it again";
    char *raw = malloc((size_t)bytes + 1);
    array->data = malloc((size_t)bytes + 1);
    const bool whole = raw && array->data && fread(raw, 1, (size_t)bytes, file) == (size_t)bytes;
    if (whole) oc_npy_arrange(array, raw, bytes, swapped, fortran);
    free(raw);
    return whole ? NULL : "does not fit in memory; use a smaller input";
}

OC_FUNCTION const char *oc_npy_read(const char *path, oc_array *array) {
    FILE *file = fopen(path, "rb");
    if (!file) return "cannot be opened; check its path";
    const char *problem = oc_npy_read_from(file, array);
    fclose(file);
    return problem;
}

/* The file appears whole or not at all. */
OC_FUNCTION const char *oc_npy_write(const char *path, const oc_array *array) {
    char header[128 + 24 * OC_NPY_RANK], draft[4200];
    int length = snprintf(header, 128, "{'descr': '<%c%d', 'fortran_order': False, 'shape': (", array->kind, array->item_bytes);
    for (int axis = 0; axis < array->rank; axis++) length += snprintf(header + length, 24, "%" PRId64 ",", array->shape[axis]);
    length += snprintf(header + length, 66, ")}%*s\n", 63 - (length + 12) % 64, "");
    const unsigned char start[10] = {0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, (unsigned char)length, (unsigned char)(length >> 8)};
    const size_t bytes = (size_t)oc_array_bytes(array);
    FILE *file = snprintf(draft, sizeof draft, "%s.part", path) < (int)sizeof draft ? fopen(draft, "wb") : NULL;
    bool written = file && fwrite(start, 10, 1, file) && fwrite(header, (size_t)length, 1, file) && fwrite(array->data, 1, bytes, file) == bytes;
    if (file) written = fclose(file) == 0 && written && oc_replace(draft, path);
    if (file && !written) remove(draft);
    return written ? NULL : "cannot be written; choose another place";
}

#endif

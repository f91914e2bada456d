/* Reads and writes NumPy's .npy files, for the runner. A function that returns a string returns null on success, and
 * otherwise the problem, worded to follow the file's name. */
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

/* On Windows, rename refuses a name that exists, and ftell stops at 2 GiB because a long has 32 bits. */
OC_INLINE bool oc_replace(const char *from, const char *to) { return MoveFileExA(from, to, MOVEFILE_REPLACE_EXISTING); }
#define oc_tell _ftelli64
#define oc_seek _fseeki64
#else
OC_INLINE bool oc_replace(const char *from, const char *to) { return rename(from, to) == 0; }
#define oc_tell ftell
#define oc_seek fseek
#endif

enum {
    OC_NPY_MAX_RANK = 64,
    OC_NPY_MAX_HEADER = 65535,
    OC_NPY_PREFIX_BYTES = 10, /* The magic string, the version, and the header's length in two bytes. */
    OC_NPY_ALIGNMENT = 64,    /* The header is padded so that the data starts at a multiple of this. */
};

typedef struct {
    char kind; /* 'f', 'c', 'i', 'u' or 'b' */
    int item_bytes, rank;
    int64_t shape[OC_NPY_MAX_RANK];
    char *data;
} oc_array;

/* Returns the size of the array's data, or -1 if that overflows. */
OC_FUNCTION int64_t oc_array_bytes(const oc_array *array) {
    int64_t bytes = array->item_bytes;
    for (int axis = 0; axis < array->rank; axis++)
        if (array->shape[axis] < 0 || __builtin_mul_overflow(bytes, array->shape[axis], &bytes)) return -1;
    return bytes;
}

/* Returns the text from the value of `key` in the header's dictionary on, or "" if there is no such key. */
OC_FUNCTION const char *oc_npy_field(const char *header, const char *key) {
    const char *match = strstr(header, key);
    const char *colon = match ? strchr(match, ':') : NULL;
    return colon ? colon + 1 + strspn(colon + 1, " ") : "";
}

/* Parses a quoted dtype, such as '<f4' or '>c16'. */
OC_FUNCTION bool oc_npy_parse_dtype(const char *text, oc_array *array, bool *is_big_endian) {
    if (strlen(text) < 6) return false;
    const char quote = text[0];
    const char byte_order = text[1];
    const char kind = text[2];
    const char size = text[3];
    const bool is_complex128 = strncmp(text + 2, "c16", 3) == 0;
    const char *allowed_sizes = kind == 'c' && !is_complex128 ? "8" : "1248";
    if (!strchr("<>|=", byte_order) || !strchr(allowed_sizes, size) || text[is_complex128 ? 5 : 4] != quote)
        return false;
    array->kind = kind;
    array->item_bytes = is_complex128 ? 16 : size - '0';
    *is_big_endian = byte_order == '>';
    return strchr(array->item_bytes == 1 ? "biu" : "fciu", kind) != NULL;
}

/* Parses a tuple of sizes. Python 2 wrote an L after each. */
OC_FUNCTION bool oc_npy_parse_shape(const char *text, oc_array *array) {
    if (*text++ != '(') return false;
    for (array->rank = 0;; array->rank++) {
        text += strspn(text, " ,L");
        if (*text == ')') return true;
        if (array->rank == OC_NPY_MAX_RANK || *text < '0' || *text > '9') return false;
        char *end;
        array->shape[array->rank] = strtoll(text, &end, 10);
        text = end;
    }
}

OC_FUNCTION bool oc_npy_parse(const char *header, oc_array *array, bool *is_big_endian, bool *is_fortran) {
    const char *order = oc_npy_field(header, "fortran_order");
    *is_fortran = strncmp(order, "True", 4) == 0;
    if (!*is_fortran && strncmp(order, "False", 5) != 0) return false;
    return oc_npy_parse_dtype(oc_npy_field(header, "descr"), array, is_big_endian) &&
           oc_npy_parse_shape(oc_npy_field(header, "shape"), array);
}

/* Returns where the element at row-major position `item` lies in Fortran order. */
OC_FUNCTION int64_t oc_fortran_position(const oc_array *array, int64_t item) {
    int64_t position = 0;
    for (int axis = array->rank - 1; axis >= 0; axis--) {
        position = position * array->shape[axis] + item % array->shape[axis];
        item /= array->shape[axis];
    }
    return position;
}

/* Copies the file's data into the array, as little-endian elements in row-major order. */
OC_FUNCTION void oc_npy_convert(const oc_array *array, const char *raw, int64_t bytes, bool is_big_endian,
                                bool is_fortran) {
    const int size = array->item_bytes;
    const int scalar_bytes = array->kind == 'c' ? size / 2 : size;
    const int flip = is_big_endian ? scalar_bytes - 1 : 0; /* XOR with this reverses the bytes of each scalar. */
    for (int64_t item = 0; item < bytes / size; item++) {
        const int64_t source = is_fortran ? oc_fortran_position(array, item) : item;
        for (int byte = 0; byte < size; byte++) array->data[item * size + byte] = raw[source * size + (byte ^ flip)];
        if (array->kind == 'b') array->data[item] = array->data[item] != 0;
    }
}

/* Returns whether at least `bytes` follow the file's position, which is left as it was. */
OC_FUNCTION bool oc_has_bytes_left(FILE *file, int64_t bytes) {
    const int64_t position = oc_tell(file);
    return oc_seek(file, 0, SEEK_END) == 0 && oc_tell(file) - position >= bytes &&
           oc_seek(file, position, SEEK_SET) == 0;
}

OC_FUNCTION const char *oc_npy_read_from(FILE *file, oc_array *array) {
    unsigned char prefix[OC_NPY_PREFIX_BYTES];
    if (fread(prefix, sizeof prefix, 1, file) != 1 || memcmp(prefix, "\x93NUMPY", 6) != 0)
        return "is not a .npy file; write it with numpy.save";
    const int version = prefix[6];
    const size_t length = prefix[8] | (size_t)prefix[9] << 8;
    uint16_t length_high_bits = 0; /* From version 2 on, the length has four bytes. */
    if (version > 1 && fread(&length_high_bits, sizeof length_high_bits, 1, file) != 1)
        return "is truncated; write it again";

    char header[OC_NPY_MAX_HEADER + 1] = {0};
    bool is_big_endian, is_fortran;
    if (length_high_bits || fread(header, 1, length, file) != length ||
        !oc_npy_parse(header, array, &is_big_endian, &is_fortran))
        return "has a header that is damaged or not of plain numbers; write it with numpy.save";

    const int64_t bytes = oc_array_bytes(array);
    if (bytes < 0 || !oc_has_bytes_left(file, bytes)) return "is truncated; write it again";
    char *raw = malloc((size_t)bytes + 1);
    array->data = malloc((size_t)bytes + 1);
    const bool is_read = raw && array->data && fread(raw, 1, (size_t)bytes, file) == (size_t)bytes;
    if (is_read) oc_npy_convert(array, raw, bytes, is_big_endian, is_fortran);
    free(raw);
    return is_read ? NULL : "does not fit in memory; use a smaller input";
}

/* Reads a file into `array`. The caller frees its data, even after a failure. */
OC_FUNCTION const char *oc_npy_read(const char *path, oc_array *array) {
    FILE *file = fopen(path, "rb");
    if (!file) return "cannot be opened; check its path";
    const char *problem = oc_npy_read_from(file, array);
    fclose(file);
    return problem;
}

OC_FUNCTION bool oc_npy_write_to(FILE *file, const oc_array *array) {
    enum { OPENING_BYTES = 128, BYTES_PER_AXIS = 24, CLOSING_BYTES = OC_NPY_ALIGNMENT + 4 };
    char header[OPENING_BYTES + BYTES_PER_AXIS * OC_NPY_MAX_RANK + CLOSING_BYTES];
    int length = snprintf(header, OPENING_BYTES, "{'descr': '<%c%d', 'fortran_order': False, 'shape': (", array->kind,
                          array->item_bytes);
    for (int axis = 0; axis < array->rank; axis++)
        length += snprintf(header + length, BYTES_PER_AXIS, "%" PRId64 ",", array->shape[axis]);
    const int unpadded = OC_NPY_PREFIX_BYTES + length + (int)strlen(")}\n");
    const int padding = (OC_NPY_ALIGNMENT - unpadded % OC_NPY_ALIGNMENT) % OC_NPY_ALIGNMENT;
    length += snprintf(header + length, CLOSING_BYTES, ")}%*s\n", padding, "");

    const unsigned char prefix[OC_NPY_PREFIX_BYTES] = {
        0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, (unsigned char)length, (unsigned char)(length >> 8)};
    const size_t bytes = (size_t)oc_array_bytes(array);
    return fwrite(prefix, sizeof prefix, 1, file) && fwrite(header, (size_t)length, 1, file) &&
           fwrite(array->data, 1, bytes, file) == bytes;
}

/* Writes an array under a temporary name and then renames it, so that the file appears whole or not at all. */
OC_FUNCTION const char *oc_npy_write(const char *path, const oc_array *array) {
    const char *problem = "cannot be written; choose another place";
    char temporary[4200];
    if (snprintf(temporary, sizeof temporary, "%s.part", path) >= (int)sizeof temporary) return problem;
    FILE *file = fopen(temporary, "wb");
    if (!file) return problem;
    const bool is_written = oc_npy_write_to(file, array);
    if (fclose(file) == 0 && is_written && oc_replace(temporary, path)) return NULL;
    remove(temporary);
    return problem;
}

#endif

/* The statuses that the C API returns. A model's header repeats these numbers under the model's own prefix. */
#ifndef OC_STATUS_H
#define OC_STATUS_H

#include "program.h"

enum {
    OC_OK,
    OC_BAD_ARGUMENT,
    OC_WEIGHTS_UNREADABLE,
    OC_WEIGHTS_DAMAGED,
    OC_WEIGHTS_MISMATCH,
    OC_UNSUPPORTED_CPU,
    OC_OUT_OF_MEMORY,
    OC_BAD_SIZE,
    OC_BAD_VALUE,
};

OC_FUNCTION const char *oc_status_text(int status) {
    switch (status) {
    case OC_OK: return "no error";
    case OC_BAD_ARGUMENT: return "an argument is null, misaligned, out of range or an unknown name";
    case OC_WEIGHTS_UNREADABLE: return "the weights file cannot be read; check its path and permissions";
    case OC_WEIGHTS_DAMAGED: return "the weights file is truncated, damaged or no weights file; copy it again";
    case OC_WEIGHTS_MISMATCH:
        return "the weights file is from another build; use one built with this library, or --like it";
    case OC_UNSUPPORTED_CPU: return "this CPU lacks instructions that the library uses; build it with a lower --cpu";
    case OC_OUT_OF_MEMORY: return "there is not enough memory; give more, or use smaller sizes";
    case OC_BAD_SIZE: return "a size is outside the range that the library was built for";
    case OC_BAD_VALUE: return "the inputs hold a value that the model cannot take";
    default: return "unknown status";
    }
}

#endif

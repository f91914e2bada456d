/* Loads the weights file, and keeps a writer such as `cp` from changing it while it is read.
 *
 * A small file is copied. A large one is mapped, so that contexts and processes share it. But a mapping shows what
 * is written to the file later, and reading past a new end kills the process. So a mapped file is read only between
 * oc_file_lock and oc_file_unlock. Windows itself refuses to truncate a mapped file, and WebAssembly has no files. */
#ifndef OC_FILE_H
#define OC_FILE_H

#include "pages.h"
#include "status.h"
#include "thread.h"

/* A file's length and modification time, by which a write is detected. */
typedef struct {
    size_t length;
    int64_t modified;
} oc_stamp;

typedef struct {
    char *bytes;
    oc_stamp stamp; /* The stamp from when the file was last known to hold the right bytes. */
    bool is_mapped; /* It is a POSIX mapping, which a writer can change. Only then are the fields below used. */
    bool leasable;
    int descriptor;
    long process; /* The process that opened the descriptor. */
} oc_file;

#if defined(__wasm__) || defined(_WIN32)

OC_FUNCTION oc_stamp oc_file_lock(oc_file *file) { return file->stamp; }
OC_FUNCTION bool oc_file_unlock(oc_file *file) { return true; }

#endif

#if defined(__wasm__)

OC_FUNCTION int oc_file_open(oc_file *file, const char *path) { return OC_WEIGHTS_UNREADABLE; }
OC_FUNCTION void oc_file_close(oc_file *file) {}

#elif defined(_WIN32)

OC_FUNCTION int oc_file_open(oc_file *file, const char *path) {
    /* A path is UTF-8, unless it cannot be: main's arguments come in the system's own code page. */
    enum { MAX_CHARACTERS = 4096 };
    wchar_t wide[MAX_CHARACTERS];
    if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, MAX_CHARACTERS) &&
        !MultiByteToWideChar(CP_ACP, 0, path, -1, wide, MAX_CHARACTERS))
        return OC_WEIGHTS_UNREADABLE;
    HANDLE handle = CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING,
                                FILE_ATTRIBUTE_NORMAL, NULL);
    if (handle == INVALID_HANDLE_VALUE) return OC_WEIGHTS_UNREADABLE;
    LARGE_INTEGER size;
    int status = OC_OK;
    if (!GetFileSizeEx(handle, &size)) status = OC_WEIGHTS_UNREADABLE;
    else if (size.QuadPart == 0) status = OC_WEIGHTS_DAMAGED;
    if (status == OC_OK) {
        /* The view keeps the mapping and the file open. */
        HANDLE mapping = CreateFileMappingA(handle, NULL, PAGE_READONLY, 0, 0, NULL);
        file->bytes = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0) : NULL;
        file->stamp.length = (size_t)size.QuadPart;
        if (mapping) CloseHandle(mapping);
        if (!file->bytes) status = OC_OUT_OF_MEMORY;
    }
    CloseHandle(handle);
    return status;
}

OC_FUNCTION void oc_file_close(oc_file *file) {
    if (file->bytes) UnmapViewOfFile(file->bytes);
}

#else

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

/* Locking a mapped file takes a few system calls, which would show in the run time of a model this small. */
enum { OC_MAX_COPIED_BYTES = 4 << 20 };
enum { OC_WRITER_TIMEOUT_MS = 1000 };

#ifdef __APPLE__
#define OC_MODIFIED st_mtimespec
#else
#define OC_MODIFIED st_mtim
#endif

/* The length is SIZE_MAX for anything but a regular file. */
OC_FUNCTION oc_stamp oc_stamp_of(int descriptor) {
    struct stat info;
    if (fstat(descriptor, &info) != 0 || !S_ISREG(info.st_mode)) return (oc_stamp){SIZE_MAX, 0};
    const uint64_t nanoseconds = (uint64_t)info.OC_MODIFIED.tv_sec * 1000000000 + (uint64_t)info.OC_MODIFIED.tv_nsec;
    return (oc_stamp){(size_t)info.st_size, (int64_t)nanoseconds};
}

OC_FUNCTION bool oc_file_unchanged(const oc_file *file) {
    const oc_stamp now = oc_stamp_of(file->descriptor);
    return now.length == file->stamp.length && now.modified == file->stamp.modified;
}

#ifdef __linux__
/* Under a lease, whoever opens the file to write must wait. Linux gives one to the file's owner and to root, unless
 * a writer has the file open. It tells of a waiting writer by a signal: SIGURG, unlike the default, ends nothing. */
OC_INLINE bool oc_take_lease(int descriptor) {
    return fcntl(descriptor, F_SETSIG, SIGURG) == 0 && fcntl(descriptor, F_SETLEASE, F_RDLCK) == 0;
}

/* Returns false if the system had already broken the lease, as it does when a writer has waited too long. */
OC_INLINE bool oc_end_lease(int descriptor) { return fcntl(descriptor, F_SETLEASE, F_UNLCK) == 0; }
#else
OC_INLINE bool oc_take_lease(int descriptor) { return false; }
OC_INLINE bool oc_end_lease(int descriptor) { return false; }
#endif

/* Opening a pipe must not wait for a writer. But a regular file under another's write lease, as Samba and NFS servers
 * take for their clients, is worth waiting for: the system ends the lease within `fs.lease-break-time`. */
OC_FUNCTION int oc_open_to_read(const char *path) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor >= 0 || errno != EWOULDBLOCK) return descriptor;
    do descriptor = open(path, O_RDONLY | O_CLOEXEC);
    while (descriptor < 0 && errno == EINTR);
    return descriptor;
}

/* A forked child shares its parent's open file, and so would end the parent's lease with its own. */
OC_FUNCTION void oc_file_reopen(oc_file *file) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file->descriptor);
    const int reopened = oc_open_to_read(path);
    file->process = oc_process_id();
    file->leasable = reopened >= 0;
    if (reopened < 0) return;
    close(file->descriptor);
    file->descriptor = reopened;
}

/* Keeps writers out, where a lease can be had, and returns the file's current stamp. */
OC_FUNCTION oc_stamp oc_file_lock(oc_file *file) {
    if (file->leasable && file->process != oc_process_id()) oc_file_reopen(file);
    for (int waited_ms = 0; file->leasable && !oc_take_lease(file->descriptor); waited_ms++) {
        /* A writer has the file open, and may be about to truncate it. After the timeout it counts as idle. */
        file->leasable = errno == EAGAIN && waited_ms < OC_WRITER_TIMEOUT_MS;
        usleep(1000);
    }
    return oc_stamp_of(file->descriptor);
}

/* Lets writers in again. Returns false if the bytes may have changed since oc_file_lock. */
OC_FUNCTION bool oc_file_unlock(oc_file *file) {
    return !file->is_mapped || (file->leasable && oc_end_lease(file->descriptor)) || oc_file_unchanged(file);
}

OC_FUNCTION int oc_file_copy(oc_file *file) {
    const size_t length = file->stamp.length;
    /* One huge page is quicker to get than a quarter of its size in small pages. */
    const bool takes_huge_page = length > OC_HUGE_PAGE / 4 && length < OC_HUGE_PAGE;
    file->bytes = oc_allocate(takes_huge_page ? OC_HUGE_PAGE : length);
    if (!file->bytes) return OC_OUT_OF_MEMORY;
    const bool is_complete = read(file->descriptor, file->bytes, length) == (ssize_t)length;
    return is_complete && oc_file_unchanged(file) ? OC_OK : OC_WEIGHTS_DAMAGED;
}

OC_FUNCTION int oc_file_map(oc_file *file) {
    file->bytes = mmap(NULL, file->stamp.length, PROT_READ, MAP_PRIVATE, file->descriptor, 0);
    file->is_mapped = file->bytes != MAP_FAILED;
    if (!file->is_mapped) file->bytes = NULL;
    return file->is_mapped ? OC_OK : OC_OUT_OF_MEMORY;
}

/* Opens a file, and leaves it locked. `file` must start as zeros, and can be closed whatever the status. */
OC_FUNCTION int oc_file_open(oc_file *file, const char *path) {
    file->descriptor = oc_open_to_read(path);
    if (file->descriptor < 0) return OC_WEIGHTS_UNREADABLE;
    file->process = oc_process_id();
    file->leasable = oc_take_lease(file->descriptor);
    file->stamp = oc_stamp_of(file->descriptor);
    int status = OC_WEIGHTS_UNREADABLE;
    if (file->stamp.length <= OC_MAX_COPIED_BYTES) status = oc_file_copy(file);
    else if (file->stamp.length != SIZE_MAX) status = oc_file_map(file);
    if (!file->is_mapped) {
        oc_end_lease(file->descriptor); /* Closing would not end it, if another thread has just forked. */
        close(file->descriptor);
    }
    return status;
}

OC_FUNCTION void oc_file_close(oc_file *file) {
    if (file->is_mapped) {
        munmap(file->bytes, file->stamp.length);
        close(file->descriptor);
    } else {
        oc_release(file->bytes);
    }
}

#endif

#endif

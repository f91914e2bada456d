/* Counts the cores that this process may use, and keeps worker threads off their caller's core. */
#ifndef OC_CORES_H
#define OC_CORES_H

#include "thread.h"

#if defined(__wasm__) || !defined(__linux__)
OC_FUNCTION void oc_unbind_thread(oc_thread thread) {}
OC_FUNCTION int oc_current_core(void) { return -1; }
OC_FUNCTION void oc_leave_core(int core) {}
#endif

#if defined(__wasm__)

OC_FUNCTION int oc_usable_cores(void) { return 1; }

#elif defined(_WIN32)

OC_FUNCTION int oc_usable_cores(void) {
    DWORD_PTR allowed, all;
    return GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed ? __builtin_popcountll(allowed) : 1;
}

#elif !defined(__linux__)

OC_FUNCTION int oc_usable_cores(void) {
    const long cores = sysconf(_SC_NPROCESSORS_ONLN);
    return cores < 1 ? 1 : (int)cores;
}

#else

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>

#pragma weak dlsym /* Before glibc 2.34 it is in libdl, which a program without OpenMP need not link. */

/* Gets the cores that the calling thread may use. Returns false if they are not known.
 *
 * With OMP_PROC_BIND or OMP_PLACES, loading OpenMP binds the main thread to the first of its places, and every later
 * thread inherits that. The cores that the process was given are then all the places together. */
OC_FUNCTION bool oc_allowed_cores(cpu_set_t *allowed) {
    if (sched_getaffinity(0, sizeof *allowed, allowed) != 0) return false;
    if (!dlsym) return true;
    int (*place_core_count)(int) = (int (*)(int))dlsym(RTLD_DEFAULT, "omp_get_place_num_procs");
    void (*place_cores)(int, int *) = (void (*)(int, int *))dlsym(RTLD_DEFAULT, "omp_get_place_proc_ids");
    cpu_set_t places = {0};
    for (int place = 0, count; place_core_count && place_cores && (count = place_core_count(place)) > 0; place++) {
        int cores[count];
        place_cores(place, cores);
        while (count--) CPU_SET((size_t)cores[count], &places);
        if (place == 0 && !CPU_EQUAL(&places, allowed)) break; /* Then the host chose these cores itself. */
        *allowed = places;
    }
    return true;
}

/* Frees a new thread from the place to which OpenMP bound its creator. Where it bound none, no call is made that a
 * seccomp filter might forbid. Android has no such function before API 36. */
OC_FUNCTION void oc_unbind_thread(oc_thread thread) {
#ifndef __ANDROID__
    cpu_set_t current, allowed;
    if (sched_getaffinity(0, sizeof current, &current) == 0 && oc_allowed_cores(&allowed) &&
        !CPU_EQUAL(&current, &allowed))
        pthread_setaffinity_np(thread, sizeof allowed, &allowed);
#endif
}

OC_FUNCTION int oc_current_core(void) { return sched_getcpu(); }

/* Moves the calling thread off this core, if it is there and may use another. It stays free to come back.
 * Linux often wakes a thread on its waker's core, and in a virtual machine can leave both there for seconds.
 * Under a seccomp filter the thread stays: systemd's `~@resources` kills a process that sets its affinity, and nothing
 * tells what a filter forbids. */
OC_FUNCTION void oc_leave_core(int core) {
    cpu_set_t allowed;
    if (core != oc_current_core() || prctl(PR_GET_SECCOMP) > 0) return;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    CPU_CLR((size_t)core, &allowed);
    if (sched_setaffinity(0, sizeof allowed, &allowed) != 0) return;
    CPU_SET((size_t)core, &allowed);
    sched_setaffinity(0, sizeof allowed, &allowed);
}

enum { OC_MAX_PATH = 4096 };

/* Reads up to two numbers from one of a cgroup's files, and leaves unchanged any that the file lacks. Returns false
 * if there is no such file. */
OC_FUNCTION bool oc_read_cgroup_file(const char *mount, const char *group, const char *name, long *first,
                                     long *second) {
    char path[OC_MAX_PATH];
    if (snprintf(path, sizeof path, "%s%s/%s", mount, group, name) >= (int)sizeof path) return false;
    FILE *file = fopen(path, "re");
    if (!file) return false;
    const int count = fscanf(file, "%ld %ld", first, second);
    (void)count;
    fclose(file);
    return true;
}

/* Returns `cores`, or fewer if this cgroup or an ancestor has a quota. Only one cgroup version's files exist. */
OC_FUNCTION long oc_cgroup_cores(const char *mount, char *group, long cores) {
    long quota, period, unused;
    /* A container may see its group's path from the host's root, though only its own part is mounted. */
    while (*group && !oc_read_cgroup_file(mount, group, ".", &unused, &unused)) group = strchrnul(group + 1, '/');
    for (;;) {
        quota = period = 0;
        oc_read_cgroup_file(mount, group, "cpu.max", &quota, &period);
        oc_read_cgroup_file(mount, group, "cpu.cfs_quota_us", &quota, &unused);
        oc_read_cgroup_file(mount, group, "cpu.cfs_period_us", &period, &unused);
        if (quota > 0 && period > 0 && quota / period < cores) cores = quota / period;
        char *parent = strrchr(group, '/');
        if (!parent) return cores;
        *parent = 0;
    }
}

#ifndef OC_SYSTEM_ROOT
#define OC_SYSTEM_ROOT "" /* A test puts a tree of its own here. */
#endif

/* Returns `cores`, or fewer under a CPU quota. A line of /proc/self/cgroup is ID:CONTROLLERS:PATH. Version 2 has the
 * ID 0, and version 1 has a mount for each controller. */
OC_FUNCTION long oc_quota_cores(long cores) {
    FILE *list = fopen(OC_SYSTEM_ROOT "/proc/self/cgroup", "re");
    if (!list) return cores;
    char id[16], controllers[256], group[OC_MAX_PATH];
    while (fscanf(list, " %15[0-9]%255[^/]%4095[^\n]", id, controllers, group) == 3) {
        const char *cpu = strstr(controllers + 1, "cpu");
        while (cpu && cpu[3] != ',' && cpu[3] != ':') cpu = strstr(cpu + 1, "cpu"); /* Skips cpuset and cpuacct. */
        if (cpu) cores = oc_cgroup_cores(OC_SYSTEM_ROOT "/sys/fs/cgroup/cpu", group, cores);
        else if (id[0] == '0') cores = oc_cgroup_cores(OC_SYSTEM_ROOT "/sys/fs/cgroup", group, cores);
    }
    fclose(list);
    return cores;
}

OC_FUNCTION int oc_usable_cores(void) {
    cpu_set_t allowed;
    const long available = oc_allowed_cores(&allowed) ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
    const long cores = oc_quota_cores(available);
    return cores < 1 ? 1 : (int)cores;
}

#endif

#endif

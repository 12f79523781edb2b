/* Preloaded into bindfs, which makes it a file system that fails on demand.
 * While the file that FAULTS names holds "ERRNO KIND", calls of that kind fail: all, write or link. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int fails(const char *kinds) {
    FILE *file = fopen(getenv("FAULTS"), "r");
    if (!file) return 0;
    int number;
    char kind[8];
    int found = fscanf(file, "%d %7s", &number, kind) == 2 && strstr(kinds, kind);
    fclose(file);
    if (found) errno = number;
    return found;
}

#define WRAP(type, name, kinds, parameters, arguments) \
    type name parameters { return fails(kinds) ? (type)-1 : ((type(*) parameters)dlsym(RTLD_NEXT, #name))arguments; }

WRAP(int, __lxstat64, "all", (int version, const char *path, struct stat64 *status), (version, path, status))
WRAP(int, lstat64, "all", (const char *path, struct stat64 *status), (path, status))
WRAP(int, __open64_2, "all", (const char *path, int flags), (path, flags))
WRAP(ssize_t, pread64, "all", (int file, void *data, size_t size, off64_t at), (file, data, size, at))
WRAP(ssize_t, pwrite64, "all write", (int file, const void *data, size_t size, off64_t at), (file, data, size, at))
WRAP(int, fsync, "all", (int file), (file))
WRAP(int, mkdir, "all write", (const char *path, mode_t mode), (path, mode))
WRAP(int, link, "all write link", (const char *from, const char *to), (from, to))
WRAP(int, rename, "all", (const char *from, const char *to), (from, to))
WRAP(int, unlink, "all", (const char *path), (path))
WRAP(int, rmdir, "all", (const char *path), (path))

int open64(const char *path, int flags, ...) {
    __builtin_va_list rest;
    __builtin_va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? __builtin_va_arg(rest, mode_t) : 0;
    __builtin_va_end(rest);
    if (fails(flags & O_CREAT ? "all write" : "all")) return -1;
    return ((int (*)(const char *, int, ...))dlsym(RTLD_NEXT, "open64"))(path, flags, mode);
}

DIR *opendir(const char *path) { return fails("all") ? NULL : ((DIR * (*)(const char *)) dlsym(RTLD_NEXT, "opendir"))(path); }

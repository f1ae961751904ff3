/* Preloaded by slow_disk.py. Syncs wait side by side, as on a network disk. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int slowly(long call, int fd) {
    struct timespec left = {0, DELAY_MS * 1000000L};
    while (nanosleep(&left, &left) == -1 && errno == EINTR) {
    }
    return syscall(call, fd);
}

int fsync(int fd) { return slowly(SYS_fsync, fd); }
int fdatasync(int fd) { return slowly(SYS_fdatasync, fd); }

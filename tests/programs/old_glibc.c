// Calls the wrappers whose functions glibc 2.28 lacks, or has under another name, and uses a memory
// window, which an older rxe provider lacks. Prints glibc's version, or the check that failed.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <gnu/libc-version.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (puts("failed: " #condition), exit(1)))

static void CheckStat(const struct ibv_context* context) {
  const char* node = "/dev/infiniband/uverbs0";
  struct stat opened, named;
  CHECK(fstat(context->cmd_fd, &opened) == 0 && S_ISCHR(opened.st_mode));
  CHECK(stat(node, &named) == 0 && named.st_rdev == opened.st_rdev);
  CHECK(lstat(node, &named) == 0 && named.st_rdev == opened.st_rdev);
  CHECK(fstatat(AT_FDCWD, node, &named, 0) == 0 && named.st_rdev == opened.st_rdev);
  CHECK(stat("/", &named) == 0 && S_ISDIR(named.st_mode));
  CHECK(dlerror() == NULL);
}

static void CheckWindow(struct ibv_context* context) {
  struct ibv_pd* pd = ibv_alloc_pd(context);
  struct ibv_mw* window = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
  CHECK(window != NULL && window->pd == pd && window->rkey != 0);
  CHECK(ibv_dealloc_pd(pd) == EBUSY && ibv_dealloc_mw(window) == 0 && ibv_dealloc_pd(pd) == 0);
}

// A portable program looks for these at run time, and here finds the shim's.
static void CheckNewerFunctions(void) {
  int (*close_range)(unsigned, unsigned, int) = dlsym(RTLD_DEFAULT, "close_range");
  void (*closefrom)(int) = dlsym(RTLD_DEFAULT, "closefrom");
  pid_t (*fork_alone)(void) = dlsym(RTLD_DEFAULT, "_Fork");
  CHECK(dup2(1, 100) == 100 && close_range(100, 100, 0) == 0 && close(100) != 0);
  CHECK(dup2(1, 100) == 100 && (closefrom(100), close(100) != 0));
  const pid_t child = fork_alone();
  if (child == 0) _exit(7);
  int status = 0;
  CHECK(waitpid(child, &status, 0) == child && WEXITSTATUS(status) == 7);
}

int main(void) {
  CHECK(dlsym(RTLD_DEFAULT, "no such symbol") == NULL && dlerror() != NULL);
  struct ibv_device** devices = ibv_get_device_list(NULL);
  CHECK(devices != NULL && devices[0] != NULL);
  struct ibv_context* context = ibv_open_device(devices[0]);
  CHECK(context != NULL);
  CheckStat(context);
  CheckWindow(context);
  CheckNewerFunctions();
  printf("glibc %s\n", gnu_get_libc_version());
  return 0;
}

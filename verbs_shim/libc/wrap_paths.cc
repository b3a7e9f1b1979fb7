#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>

#include "verbs_shim/core/support.h"
#include "verbs_shim/libc/paths.h"

// Wrappers for libc's functions that take a path, under every name that programs link to.
namespace verbsd::shim {
namespace {

mode_t ModeArgument(int flags, va_list rest) {
  return (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
}

// In these helpers, `next` calls libc's function with the path that it is given.
int Open(const char* path, auto next) {
  if (const auto node = DeviceNode::At(path)) return node->Open();
  return next(Redirected(path));
}

// /dev/null stands in for a device: it too is a character device that anyone may use.
auto QueryPath(const char* path, auto next) -> decltype(next(path)) {
  const auto node = DeviceNode::At(path);
  if (!node) return next(Redirected(path));
  return node->Exists() ? next("/dev/null") : FailWith(ENOENT);
}

int Stat(const char* path, auto* status, auto next) {
  const int result = QueryPath(path, next);
  if (const auto node = DeviceNode::At(path); node && result == 0) status->st_rdev = node->number();
  return result;
}

auto* NextVisible(DIR* dir, auto next) {
  for (;;) {
    auto* entry = next(dir);
    if (entry == nullptr) return entry;
    RenameToSortedOrder(dir, entry->d_name);
    if (!IsHidden(dir, entry->d_type, entry->d_name)) return entry;
  }
}

// libc's glob does not call the wrappers unless it is told to.
template <typename Found>
int Glob(const char* pattern, int flags, Found* found, auto read_entry, auto stat, auto lstat,
         auto next) {
  if (!IsEmulated(pattern) || (flags & GLOB_ALTDIRFUNC)) return next(flags);
  found->gl_opendir = [](const char* path) -> void* { return opendir(path); };
  found->gl_closedir = [](void* dir) { closedir(static_cast<DIR*>(dir)); };
  found->gl_readdir = read_entry;
  found->gl_stat = stat;
  found->gl_lstat = lstat;
  return next(flags | GLOB_ALTDIRFUNC);
}

// Removes the hidden entries from what scandir has found. Returns how many are left.
template <typename Entry>
int DropHidden(const char* path, Entry** entries, int count) {
  DIR* dir = IsEmulated(path) ? opendir(path) : nullptr;
  if (dir == nullptr) return count;
  int kept = 0;
  for (Entry* entry : std::span(entries, count)) {
    if (IsHidden(dir, entry->d_type, entry->d_name)) {
      std::free(entry);
    } else {
      entries[kept++] = entry;
    }
  }
  closedir(dir);
  return kept;
}

}  // namespace
}  // namespace verbsd::shim

using namespace verbsd;

#pragma GCC visibility push(default)
extern "C" {

char* __realpath_chk(const char* path, char* resolved, size_t size) noexcept;
ssize_t __readlink_chk(const char* path, char* out, size_t size, size_t room) noexcept;

// `suffix` is empty, or 64 for the large-file forms.
#define VERBSD_WRAP_PATHS(suffix)                                                                  \
  int open##suffix(const char* path, int flags, ...) {                                             \
    va_list rest;                                                                                  \
    va_start(rest, flags);                                                                         \
    const mode_t mode = shim::ModeArgument(flags, rest);                                           \
    va_end(rest);                                                                                  \
    return shim::Open(path,                                                                        \
                      [&](const char* to) { return VERBSD_NEXT(open##suffix)(to, flags, mode); }); \
  }                                                                                                \
  int openat##suffix(int dir, const char* path, int flags, ...) {                                  \
    va_list rest;                                                                                  \
    va_start(rest, flags);                                                                         \
    const mode_t mode = shim::ModeArgument(flags, rest);                                           \
    va_end(rest);                                                                                  \
    return shim::Open(                                                                             \
        path, [&](const char* to) { return VERBSD_NEXT(openat##suffix)(dir, to, flags, mode); });  \
  }                                                                                                \
  int __open##suffix##_2(const char* path, int flags) { return open##suffix(path, flags, 0); }     \
  int __openat##suffix##_2(int dir, const char* path, int flags) {                                 \
    return openat##suffix(dir, path, flags, 0);                                                    \
  }                                                                                                \
  FILE* fopen##suffix(const char* path, const char* mode) {                                        \
    return VERBSD_NEXT(fopen##suffix)(shim::Redirected(path), mode);                               \
  }                                                                                                \
  int __xstat##suffix(int, const char* path, struct stat##suffix* out) {                           \
    return stat##suffix(path, out);                                                                \
  }                                                                                                \
  int __lxstat##suffix(int, const char* path, struct stat##suffix* out) {                          \
    return lstat##suffix(path, out);                                                               \
  }                                                                                                \
  int __fxstatat##suffix(int, int dir, const char* path, struct stat##suffix* out, int flags) {    \
    return fstatat##suffix(dir, path, out, flags);                                                 \
  }                                                                                                \
  int stat##suffix(const char* path, struct stat##suffix* out) noexcept {                          \
    return shim::Stat(path, out, [&](const char* to) {                                             \
      return VERBSD_NEXT_STAT(stat##suffix, __xstat##suffix, to, out);                             \
    });                                                                                            \
  }                                                                                                \
  int lstat##suffix(const char* path, struct stat##suffix* out) noexcept {                         \
    return shim::Stat(path, out, [&](const char* to) {                                             \
      return VERBSD_NEXT_STAT(lstat##suffix, __lxstat##suffix, to, out);                           \
    });                                                                                            \
  }                                                                                                \
  int fstatat##suffix(int dir, const char* path, struct stat##suffix* out, int flags) noexcept {   \
    return shim::Stat(path, out, [&](const char* to) {                                             \
      return VERBSD_NEXT_STAT(fstatat##suffix, __fxstatat##suffix, dir, to, out, flags);           \
    });                                                                                            \
  }                                                                                                \
  dirent##suffix* readdir##suffix(DIR* dir) {                                                      \
    return shim::NextVisible(dir, VERBSD_NEXT(readdir##suffix));                                   \
  }                                                                                                \
  int scandir##suffix(const char* path, dirent##suffix*** out, int (*keep)(const dirent##suffix*), \
                      int (*order)(const dirent##suffix**, const dirent##suffix**)) {              \
    const int count = VERBSD_NEXT(scandir##suffix)(shim::Redirected(path), out, keep, order);      \
    return count > 0 ? shim::DropHidden(path, *out, count) : count;                                \
  }                                                                                                \
  int glob##suffix(const char* pattern, int flags, int (*on_error)(const char*, int),              \
                   glob##suffix##_t* found) noexcept {                                             \
    return shim::Glob(                                                                             \
        pattern, flags, found, [](void* dir) { return readdir##suffix(static_cast<DIR*>(dir)); },  \
        stat##suffix, lstat##suffix,                                                               \
        [&](int all) {                                                                             \
          return VERBSD_NEXT(glob##suffix, "GLIBC_2.27")(pattern, all, on_error, found);           \
        });                                                                                        \
  }                                                                                                \
  int nftw##suffix(const char* path, __nftw##suffix##_func_t visit, int descriptors, int flags) {  \
    return VERBSD_NEXT(nftw##suffix, "GLIBC_2.3.3")(shim::Redirected(path), visit, descriptors,    \
                                                    flags);                                        \
  }
VERBSD_WRAP_PATHS()
VERBSD_WRAP_PATHS(64)

int statx(int dir, const char* path, int flags, unsigned mask, struct statx* out) noexcept {
  const int result = shim::QueryPath(
      path, [&](const char* to) { return VERBSD_NEXT(statx)(dir, to, flags, mask, out); });
  if (const auto node = shim::DeviceNode::At(path); node && result == 0) {
    out->stx_rdev_major = major(node->number());
    out->stx_rdev_minor = minor(node->number());
  }
  return result;
}

int access(const char* path, int mode) noexcept {
  return shim::QueryPath(path, [&](const char* to) { return VERBSD_NEXT(access)(to, mode); });
}

int faccessat(int dir, const char* path, int mode, int flags) noexcept {
  return shim::QueryPath(
      path, [&](const char* to) { return VERBSD_NEXT(faccessat)(dir, to, mode, flags); });
}

int euidaccess(const char* path, int mode) noexcept {
  return shim::QueryPath(path, [&](const char* to) { return VERBSD_NEXT(euidaccess)(to, mode); });
}

int eaccess(const char* path, int mode) noexcept { return euidaccess(path, mode); }

// `ls -l` asks for these. `prefix` is empty, or l for the forms that do not follow a link.
#define VERBSD_WRAP_ATTRIBUTES(prefix)                                                             \
  ssize_t prefix##getxattr(const char* path, const char* name, void* out, size_t size) noexcept {  \
    return shim::QueryPath(                                                                        \
        path, [&](const char* to) { return VERBSD_NEXT(prefix##getxattr)(to, name, out, size); }); \
  }                                                                                                \
  ssize_t prefix##listxattr(const char* path, char* out, size_t size) noexcept {                   \
    return shim::QueryPath(                                                                        \
        path, [&](const char* to) { return VERBSD_NEXT(prefix##listxattr)(to, out, size); });      \
  }
VERBSD_WRAP_ATTRIBUTES()
VERBSD_WRAP_ATTRIBUTES(l)

int chdir(const char* path) noexcept { return VERBSD_NEXT(chdir)(shim::Redirected(path)); }

DIR* opendir(const char* path) { return shim::OpenDirectory(path); }

ssize_t readlink(const char* path, char* out, size_t size) noexcept {
  return shim::QueryPath(path,
                         [&](const char* to) { return VERBSD_NEXT(readlink)(to, out, size); });
}

ssize_t readlinkat(int dir, const char* path, char* out, size_t size) noexcept {
  return shim::QueryPath(
      path, [&](const char* to) { return VERBSD_NEXT(readlinkat)(dir, to, out, size); });
}

ssize_t __readlink_chk(const char* path, char* out, size_t size, size_t room) noexcept {
  return shim::QueryPath(
      path, [&](const char* to) { return VERBSD_NEXT(__readlink_chk)(to, out, size, room); });
}

char* canonicalize_file_name(const char* path) noexcept {
  return VERBSD_NEXT(canonicalize_file_name)(shim::Redirected(path));
}

char* realpath(const char* path, char* resolved) noexcept {
  // Before glibc 2.36, the next realpath is an old version that cannot allocate.
  if (resolved == nullptr) return canonicalize_file_name(path);
  return VERBSD_NEXT(realpath)(shim::Redirected(path), resolved);
}

char* __realpath_chk(const char* path, char* resolved, size_t size) noexcept {
  return VERBSD_NEXT(__realpath_chk)(shim::Redirected(path), resolved, size);
}

}  // extern "C"
#pragma GCC visibility pop

#include "verbs_shim/libc/paths.h"

#include <fcntl.h>
#include <sys/sysmacros.h>

#include <charconv>
#include <string_view>

#include "verbs_shim/verbs/cm_channel.h"
#include "verbs_shim/verbs/device.h"

namespace verbsd::shim {
namespace {

constexpr std::string_view kDeviceDir = "/dev/infiniband";
constexpr std::string_view kUverbs = "uverbs";
constexpr std::array<std::string_view, 4> kSysfsPrefixes{
    "/sys/class/infiniband", "/sys/class/misc/rdma_cm", "/sys/devices/virtual/infiniband",
    "/sys/devices/virtual/verbsd"};
constexpr const char* kUverbsClass = "/sys/class/infiniband_verbs";

// libc declares paths nonnull, but programs do pass null. `volatile` keeps the test for it.
bool StartsWith(const char* path, std::string_view prefix) {
  const char* volatile nullable = path;
  return nullable != nullptr && std::strncmp(path, prefix.data(), prefix.size()) == 0;
}

// Marks a descriptor of kUverbsClass whose listing is sorted. The flag has no effect on a
// directory, and the kernel keeps it, so the shim needs no record of the open listings.
constexpr int kSortedListingFlag = O_APPEND;

// Returns the N of "uverbsN", if it has at most five digits. A dirent is padded to a multiple of 8
// bytes, which gives the one for "uverbs0" room for any such name.
std::optional<unsigned> UverbsNumber(const char* name) {
  if (!StartsWith(name, kUverbs)) return std::nullopt;
  const char* end = name + strnlen(name, kUverbs.size() + 5);
  unsigned number = 0;
  const auto parsed = std::from_chars(name + kUverbs.size(), end, number);
  return parsed.ec == std::errc{} && *parsed.ptr == '\0' ? std::optional(number) : std::nullopt;
}

// Whether VERBSD_DEVICES lets this process see the device whose sysfs entry is `name` in `dir`.
bool IsEntryVisible(int dir, const char* name) {
  const char* list = abi::Setting("VERBSD_DEVICES");
  if (list == nullptr) return true;
  const Uninterrupted uninterrupted;
  // A uverbsN entry has the device's name in its `ibdev` file. Any other is named after the device.
  const int file = openat(dir, abi::MakeDirName(name, "/ibdev").data(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return abi::IsVisible(list, name);
  std::array<char, 128> line{};
  const ssize_t size = read(file, line.data(), line.size());
  close(file);
  return size > 0 && abi::IsVisible(list, {line.data(), static_cast<size_t>(size - 1)});
}

}  // namespace

bool IsEmulated(const char* path) {
  return StartsWith(path, kDeviceDir) ||
         (StartsWith(path, "/sys/") && std::ranges::any_of(kSysfsPrefixes, [&](auto prefix) {
            return StartsWith(path, prefix);
          }));
}

// The tree also has the listing of /dev/infiniband, in `dev`.
Redirected::Redirected(const char* path) : path_(path) {
  if (!IsEmulated(path)) return;
  in_tree_ = abi::DirName::Format("%s%s%s", RuntimeDir().data(),
                                  StartsWith(path, kDeviceDir) ? "/sys" : "", path);
  path_ = in_tree_.data();
}

std::optional<DeviceNode> DeviceNode::At(const char* path) {
  if (!StartsWith(path, kDeviceDir) || path[kDeviceDir.size()] != '/') return std::nullopt;
  const char* name = path + kDeviceDir.size();
  name += std::strspn(name, "/");
  if (*name == '\0' || *name == '.') return std::nullopt;
  return DeviceNode{name, UverbsNumber(name)};
}

bool DeviceNode::Exists() const {
  if (!uverbs_number) return std::strcmp(name, "rdma_cm") == 0;
  const Uninterrupted uninterrupted;
  const int dir = open(kUverbsClass, O_PATH | O_DIRECTORY | O_CLOEXEC);
  if (dir < 0) return false;
  const bool exists = faccessat(dir, name, F_OK, 0) == 0 && IsEntryVisible(dir, name);
  close(dir);
  return exists;
}

dev_t DeviceNode::number() const {
  return uverbs_number ? makedev(abi::kUverbsMajor, abi::kUverbsFirstMinor + *uverbs_number)
                       : CmChannel::kDeviceNumber;
}

int DeviceNode::Open() const {
  const Uninterrupted uninterrupted;
  if (!Exists()) return FailWith(ENOENT);
  return uverbs_number ? Device::Open(*uverbs_number) : CmChannel::Open();
}

DIR* OpenDirectory(const char* path) {
  const bool lists_devices = StartsWith(path, kUverbsClass);
  // A daemon that was killed leaves its sysfs tree behind.
  if (lists_devices && Connection().Open() != 0) {
    errno = ENODEV;
    return nullptr;
  }
  DIR* dir = VERBSD_NEXT(opendir)(Redirected(path));
  if (lists_devices && dir != nullptr) fcntl(dirfd(dir), F_SETFL, kSortedListingFlag);
  return dir;
}

// The k-th uverbs entry in the file system's order gets the name with the k-th smallest number.
void RenameToSortedOrder(DIR* dir, char* name) {
  if (!UverbsNumber(name) || !(fcntl(dirfd(dir), F_GETFL) & kSortedListingFlag)) return;
  const Uninterrupted uninterrupted;
  const int saved_errno = errno;
  const auto is_uverbs = [](const dirent* entry) { return UverbsNumber(entry->d_name) ? 1 : 0; };
  dirent** list = nullptr;
  const int count = scandirat(dirfd(dir), ".", &list, is_uverbs, nullptr);
  const std::span entries(list, std::max(count, 0));
  const auto kth = std::ranges::find(entries, std::string_view(name), &dirent::d_name);
  if (kth != entries.end()) {
    std::ranges::sort(entries, {}, [](const dirent* entry) { return UverbsNumber(entry->d_name); });
    std::memcpy(name, (*kth)->d_name, std::strlen((*kth)->d_name) + 1);
  }
  for (dirent* entry : entries) std::free(entry);
  std::free(list);
  errno = saved_errno;
}

bool IsHidden(DIR* dir, unsigned char type, const char* name) {
  if (type != DT_LNK && type != DT_UNKNOWN) return false;
  if (abi::Setting("VERBSD_DEVICES") == nullptr) return false;
  const int saved_errno = errno;
  std::array<char, 64> target{};
  const bool hidden = readlinkat(dirfd(dir), name, target.data(), target.size() - 1) > 0 &&
                      StartsWith(target.data(), abi::kDeviceLinkPrefix) &&
                      !IsEntryVisible(dirfd(dir), name);
  errno = saved_errno;
  return hidden;
}

}  // namespace verbsd::shim

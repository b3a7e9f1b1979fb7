#include "verbs_shim/libc/paths.h"

#include <fcntl.h>
#include <sys/sysmacros.h>

#include <charconv>
#include <string_view>

#include "verbs_shim/verbs/cm_channel.h"
#include "verbs_shim/verbs/device.h"

namespace verbsd::shim {
namespace {

constexpr std::string_view kDeviceFolder = "/dev/infiniband/";
constexpr std::string_view kUverbs = "uverbs";
constexpr const char* kUverbsClass = "/sys/class/infiniband_verbs";

// The C library promises the compiler that paths are not null, but programs do pass null.
bool StartsWith(const char* path, std::string_view prefix) {
  const char* volatile unpromised = path;
  return unpromised != nullptr && std::strncmp(path, prefix.data(), prefix.size()) == 0;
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

}  // namespace

Redirected::Redirected(const char* path) : path_(path) {
  if (!StartsWith(path, "/sys/class/infiniband") && !StartsWith(path, "/sys/class/misc/rdma_cm"))
    return;
  const int size = std::snprintf(buffer_.data(), buffer_.size(), "%s%s", RuntimeDir().data(), path);
  path_ = static_cast<size_t>(size) < buffer_.size() ? buffer_.data() : "";
}

std::optional<DeviceNode> DeviceNode::At(const char* path) {
  if (!StartsWith(path, kDeviceFolder)) return std::nullopt;
  return DeviceNode(path + kDeviceFolder.size());
}

DeviceNode::DeviceNode(const char* name) : name_(name), uverbs_(UverbsNumber(name)) {}

bool DeviceNode::Exists() const {
  if (!uverbs_) return std::strcmp(name_, "rdma_cm") == 0;
  const Uninterrupted uninterrupted;
  const int dir = open(kUverbsClass, O_PATH | O_DIRECTORY | O_CLOEXEC);
  if (dir < 0) return false;
  const bool exists = faccessat(dir, name_, F_OK, 0) == 0 && IsEntryVisible(dir, name_);
  close(dir);
  return exists;
}

dev_t DeviceNode::number() const {
  return uverbs_ ? makedev(abi::kUverbsMajor, abi::kUverbsFirstMinor + *uverbs_)
                 : CmChannel::kDeviceNumber;
}

int DeviceNode::Open() const {
  const Uninterrupted uninterrupted;
  if (!Exists()) return FailWith(ENOENT);
  return uverbs_ ? Device::Open(*uverbs_) : CmChannel::Open();
}

// A daemon that was killed leaves its tree behind.
bool MayList(const char* path) {
  return !StartsWith(path, kUverbsClass) || Connection().Open() == 0;
}

void MarkForSorting(const char* path, DIR* dir) {
  if (dir != nullptr && StartsWith(path, kUverbsClass)) {
    fcntl(dirfd(dir), F_SETFL, kSortedListingFlag);
  }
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
  if ((type != DT_LNK && type != DT_UNKNOWN) || abi::Setting("VERBSD_DEVICES") == nullptr)
    return false;
  const int saved_errno = errno;
  std::array<char, 64> target{};
  const bool hidden = readlinkat(dirfd(dir), name, target.data(), target.size() - 1) > 0 &&
                      StartsWith(target.data(), abi::kDeviceLinkPrefix) &&
                      !IsEntryVisible(dirfd(dir), name);
  errno = saved_errno;
  return hidden;
}

}  // namespace verbsd::shim

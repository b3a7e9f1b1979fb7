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

// This thread's listing of the uverbs class, and how many devices that has given.
[[gnu::tls_model("initial-exec")]] constinit thread_local struct {
  const DIR* dir = nullptr;
  unsigned devices = 0;
} listing;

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

DeviceNode::DeviceNode(const char* name) : name_(name) {
  if (!StartsWith(name, kUverbs)) return;
  const char* end = name + std::strlen(name);
  unsigned number = 0;
  const auto parsed = std::from_chars(name + kUverbs.size(), end, number);
  if (parsed.ec == std::errc{} && parsed.ptr == end) uverbs_ = number;
}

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

void OnListing(const char* path, const DIR* dir) {
  if (StartsWith(path, kUverbsClass)) {
    listing = {dir};
  } else if (dir == listing.dir) {
    listing = {};
  }
}

// Devices are numbered from 0 with no gaps, and padding gives any entry room for six digits.
void PutInOrder(const DIR* dir, char* name) {
  if (dir != listing.dir || !StartsWith(name, kUverbs)) return;
  char* digits = name + kUverbs.size();
  *std::to_chars(digits, digits + 5, listing.devices++).ptr = '\0';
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

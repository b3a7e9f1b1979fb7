#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "daemon/control/quotas.h"
#include "protocol/failure.h"

namespace verbsd::daemon {

// One context's objects of one kind, by handle. An object holds a shared_ptr to each object that it
// depends on, which makes Remove refuse those with EBUSY.
template <typename T>
class HandleTable {
 public:
  // `limit` is for this table. Each object is also added to `charge`.
  HandleTable(const char* kind, uint32_t limit, Charge charge)
      : kind_(kind), limit_(limit), charge_(std::move(charge)) {}

  size_t size() const { return objects_.size() - free_.size(); }
  // Returns one more than the highest handle that has been assigned or skipped.
  uint32_t extent() const { return first_ + static_cast<uint32_t>(objects_.size()); }
  // Makes an empty table assign no handle below `count`.
  void Skip(uint32_t count) { first_ = std::min(count, limit_); }

  // Returns the handle that Add will assign, and refuses if a limit has been reached.
  uint32_t NextHandle() const {
    if (first_ + size() == limit_) {
      Refuse(ENOMEM, "a context may have only ", limit_, " of ", kind_);
    }
    charge_.RequireRoom(1);
    return free_.empty() ? extent() : free_.back();
  }

  uint32_t Add(std::shared_ptr<T> object) {
    const uint32_t handle = NextHandle();
    charge_.Add(1);
    if (free_.empty()) {
      objects_.push_back(std::move(object));
    } else {
      objects_[handle - first_] = std::move(object);
      free_.pop_back();
    }
    return handle;
  }

  const std::shared_ptr<T>& Get(uint32_t handle) const {
    if (handle < first_ || handle >= extent() || !objects_[handle - first_]) {
      Refuse(ENOENT, "no ", kind_, " has handle ", handle);
    }
    return objects_[handle - first_];
  }

  // Refuses as Remove would.
  T& GetUnused(uint32_t handle) const {
    const std::shared_ptr<T>& object = Get(handle);
    if (object.use_count() > 1) Refuse(EBUSY, "the ", kind_, " is in use");
    return *object;
  }

  std::shared_ptr<T> Remove(uint32_t handle) {
    GetUnused(handle);
    free_.push_back(handle);
    charge_.Add(-1);
    return std::move(objects_[handle - first_]);
  }

  void ForEach(auto visit) const {
    for (uint32_t index = 0; index < objects_.size(); ++index) {
      if (objects_[index]) visit(first_ + index, objects_[index]);
    }
  }

  // Removes the object with the highest handle, and returns null if there is none. It is for
  // emptying the table: nothing can be added afterwards.
  std::shared_ptr<T> TakeLast() {
    if (size() == 0) return nullptr;
    for (; !objects_.back(); objects_.pop_back()) free_.pop_back();
    charge_.Add(-1);
    std::shared_ptr<T> last = std::move(objects_.back());
    objects_.pop_back();
    return last;
  }

 private:
  const char* kind_;
  uint32_t limit_;
  uint32_t first_ = 0;  // The handle of `objects_[0]`.
  Charge charge_;
  std::vector<std::shared_ptr<T>> objects_;
  std::vector<uint32_t> free_;
};

}  // namespace verbsd::daemon

#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <span>

#include "verbs_shim/core/connection.h"
#include "verbs_shim/core/files.h"
#include "verbs_shim/memory/regions.h"
#include "verbs_shim/verbs/queues.h"

namespace verbsd::shim {

// An open /dev/infiniband/uverbsN: passes commands to the daemon, and keeps the rings they create.
class Device final : public File {
 public:
  // As open(2).
  static int Open(unsigned number);

  // Null if the context has been closed, or is a parent's, whose rings this process does not have.
  static Device* Of(const ibv_context* context) {
    File* file = files.Get(context->cmd_fd);
    if (file == nullptr || file->kind() != Kind::kDevice) return nullptr;
    auto* device = static_cast<Device*>(file);
    return device->connection_.inherited() ? nullptr : device;
  }

  // An event descriptor has reached its end, so the daemon has gone. True if this is to be
  // reported on it as a fatal event, which happens once.
  static bool TakeFatalEvent(int fd);

  // The daemon cannot read the data of a request once the process has gone.
  static void OnExit();

  ~Device() override;

  int Execute(std::span<const uint8_t> written) override;

  Connection& connection() { return connection_; }
  Qp* Find(const ibv_qp& qp) const { return qps_.Get(qp.handle); }
  Cq* Find(const ibv_cq& cq) const { return cqs_.Get(cq.handle); }
  Srq* Find(const ibv_srq& srq) const { return srqs_.Get(srq.handle); }
  const Ah* Find(const ibv_ah& ah) const { return ahs_.Get(ah.handle); }

  // Has the worker look at a QP. A system call only if it is asleep.
  void RingDoorbell(uint32_t qp_handle);

 private:
  class Command;

  static constexpr size_t kMaxHandles = 1 << 16;
  static constexpr size_t kMaxRegions = 1 << 20;

  explicit Device(unsigned number);
  static void ForEach(auto visit);
  int Connect(unsigned number);
  void SendWhatIsPosted();
  int Dispatch(Command& command);
  int Forward(Command& command, uint64_t argument = 0, int fd = -1);
  bool Map(SharedMemory& memory, const Command& command);
  int Abandon();
  void TakeOver(ibv_context& context);

  int ReturnDescriptor(Command& command);
  int RegMr(Command& command);
  int CreateCq(Command& command);
  int ResizeCq(Command& command);
  int DestroyCq(Command& command);
  int CreateSrq(Command& command);
  int ModifySrq(Command& command);
  int CreateQp(Command& command);
  int DestroyQp(Command& command);
  int CreateAh(Command& command);
  template <typename T, size_t Capacity>
  int Keep(Table<T, Capacity>& table, uint32_t handle, T* object, uint32_t destroy_code);
  template <typename T, size_t Capacity>
  int Destroy(Table<T, Capacity>& table, uint32_t handle, Command& command);

  Connection connection_;
  PrivateFd arena_;
  PrivateFd doorbell_fd_;
  SharedMemory doorbells_;
  std::atomic<ino_t> async_events_inode_ = 0;

  Mutex mutex_;  // A handle can be given out again as soon as the daemon has answered.
  bool taken_over_ = false;
  Table<Region, kMaxRegions> mrs_;
  Table<Qp, kMaxHandles> qps_;
  Table<Cq, kMaxHandles> cqs_;
  Table<Srq, kMaxHandles> srqs_;
  Table<Ah, kMaxHandles> ahs_;
};

}  // namespace verbsd::shim

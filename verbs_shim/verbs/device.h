#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <optional>
#include <span>

#include "verbs_shim/core/connection.h"
#include "verbs_shim/core/files.h"
#include "verbs_shim/memory/regions.h"
#include "verbs_shim/verbs/arena_view.h"
#include "verbs_shim/verbs/domains.h"
#include "verbs_shim/verbs/doorbell.h"
#include "verbs_shim/verbs/queues.h"
#include "verbs_shim/verbs/xrc.h"

namespace verbsd::shim {

// An open /dev/infiniband/uverbsN. It forwards commands to the daemon and maps the rings that they
// create. Unless a comment says otherwise, a method that returns an int returns an errno.
class Device final : public File {
 public:
  // Returns a descriptor, or -1 and errno.
  static int Open(unsigned number);

  // Returns null if the context is closed, or is a parent's, whose rings are not mapped here.
  static Device* Of(const ibv_context* context) {
    File* file = files.Get(context->cmd_fd);
    if (file == nullptr || file->kind() != Kind::kDevice) return nullptr;
    auto* device = static_cast<Device*>(file);
    return device->connection_.inherited() ? nullptr : device;
  }

  // Call this before reading asynchronous events, which may be a forked child's first use of one.
  static void ReopenForEvents(int async_fd);

  // Has the daemon send all posted WRs, whose data it cannot read once the process has exited.
  static void OnExit();

  // Returns what the provider gets for an mmap, or null if the call is not its mapping of a ring.
  static void* BlankRing(int fd, size_t size, int flags);

  ~Device() override;

  int Write(int fd, std::span<const uint8_t> written) override;

  // Gives the context the shim's verbs, unless it has them.
  void InstallContextOps(ibv_context& context);

  Connection& connection() { return connection_; }
  Doorbell& doorbell() { return doorbell_; }
  bool is_checked() const { return checker_ != nullptr; }
  // Returns the errno with which an injected fault fails a call, or zero.
  int ErrorOf(abi::FastCall call) {
    const uint32_t calls = faulty_calls_->load(std::memory_order_relaxed);
    return (calls >> static_cast<unsigned>(call) & 1) != 0 ? AskAbout(call) : 0;
  }
  Qp* Find(const ibv_qp& qp) const { return qps_.Get(qp.handle); }
  Cq* Find(const ibv_cq& cq) const { return cqs_.Get(cq.handle); }
  Srq* Find(const ibv_srq& srq) const { return srqs_.Get(srq.handle); }
  const Ah* Find(const ibv_ah& ah) const { return ahs_.Get(ah.handle); }
  Xrcd* FindXrcd(uint32_t handle) const { return xrcds_.Get(handle); }
  // A parent domain is interchangeable with the PD that it was made from.
  bool AreOneDomain(const ibv_pd* a, const ibv_pd* b) const {
    return a == b || (a->context == b->context && PlainPd(a->handle) == PlainPd(b->handle));
  }

 private:
  class Command;

  static constexpr size_t kMaxHandles = 1 << 16;
  static constexpr size_t kMaxRegions = 1 << 20;

  explicit Device(unsigned number);
  static void ForEach(auto visit);
  int Connect(std::span<const uint8_t> inherited_handles = {});
  int Reopen(int fd);
  int TakeOverAsyncEvents(const Device& parents);
  int Execute(std::span<const uint8_t> written);
  void SendPostedWrs();
  int DispatchUnlocked(Command& command);
  int DispatchAndPurge(Command& command, uint32_t qp_handle);
  int Dispatch(Command& command);
  int DispatchLocked(Command& command);
  int AskAbout(abi::FastCall call);
  int Forward(Command& command, uint64_t argument = 0, int fd = -1);
  template <typename Queue>
  Queue* NewQueue(const Command& command);
  int MapResizedRing(void*& memory, const Command& command);
  uint32_t PlainPd(uint32_t handle) const;
  int Register(Command& command, std::optional<uint32_t> handle, uint64_t start, uint64_t length,
               uint32_t access);

  int ReturnDescriptor(Command& command);
  int AllocParentDomain(Command& command);
  int RegMr(Command& command);
  int ReregMr(Command& command);
  int CreateCq(Command& command);
  int ResizeCq(Command& command);
  int DestroyCq(Command& command);
  int CreateSrq(Command& command);
  int ModifySrq(Command& command);
  int CreateQp(Command& command);
  int OpenXrcd(Command& command);
  int CreateAh(Command& command);
  template <typename T, size_t Capacity>
  int AddObject(Table<T, Capacity>& table, uint32_t handle, T* object, uint32_t destroy_code);
  template <typename T, size_t Capacity>
  int Destroy(Table<T, Capacity>& table, uint32_t handle, Command& command);

  // checked_commands.cc
  int DispatchAndCheckEvents(Command& command);
  void Check(Command& command);
  void CheckNewQp(Command& command);
  void CheckNewSrq(Command& command);
  void CheckMr(uint32_t handle, const char* call, const CheckedMr::Spec& spec);
  void CheckChangedMr(const Command& command);

  const unsigned number_;
  int open_error_ = 0;  // If it is set, every command fails with it.
  Connection connection_;
  PrivateFd arena_;
  ArenaView arena_view_{arena_};
  Doorbell doorbell_;
  Placer placer_{connection_, arena_};
  const std::atomic<uint32_t>* faulty_calls_ = nullptr;
  std::unique_ptr<Checker> checker_;

  // A forked child needs these to reopen the device.
  int async_fd_ = -1;
  uint64_t async_serial_ = 0;
  abi::HandleCounts handles_{};

  Mutex mutex_;  // Spans a command and its table update, since the daemon reuses handles.
  bool ops_installed_ = false;
  bool pid_offered_ = false;
  Table<ParentDomain, kMaxHandles> parent_domains_;
  Table<Region, kMaxRegions> mrs_;
  Table<CheckedMr, kMaxRegions> checked_mrs_;
  Table<Qp, kMaxHandles> qps_;
  Table<Cq, kMaxHandles> cqs_;
  Table<Srq, kMaxHandles> srqs_;
  Table<Ah, kMaxHandles> ahs_;
  Table<Xrcd, kMaxHandles> xrcds_;
};

void InstallMrOps(verbs_context& context);

}  // namespace verbsd::shim

#pragma once

#include <rdma/ib_user_verbs.h>

#include <cstdint>
#include <memory>
#include <optional>

#include <absl/container/flat_hash_map.h>
#include <absl/container/node_hash_map.h>

#include "daemon/control/session.h"
#include "daemon/device/device.h"
#include "daemon/device/xrc_domains.h"
#include "daemon/fault/table.h"
#include "daemon/uverbs/handle_table.h"
#include "datapath/memory/page_filters.h"
#include "datapath/os/event_loop.h"
#include "datapath/queues/srq.h"
#include "datapath/worker/worker.h"

namespace verbsd::daemon {

// One ibv_context of one process. It serves the commands that libibverbs would write to
// /dev/infiniband/uverbsN. The commands for each kind of object have a file of their own.
class VerbsSession final : public Session, public Device::Observer, private FaultTable::Target {
 public:
  // Serves abi::Call::kOpenDevice.
  VerbsSession(EventLoop& loop, Device& device, datapath::Worker& worker,
               const config::Settings& settings, FaultTable& faults, Client client,
               Exchange& exchange);
  ~VerbsSession() override;

  void Handle(Exchange& exchange) override;
  std::optional<Duration> Dismantle() override;
  void CountObjects(ObjectCounts& counts) const override;
  void List(Listing& listing) const override;
  bool DependsOn(DeviceId device) const override { return device == device_.id(); }
  bool has_failed() const override { return has_failed_; }
  void OnPortEvent(ibv_event_type event) override;

 private:
  template <typename T>
  using WorkerOwned = datapath::WorkerOwned<T>;
  using Cq = WorkerOwned<datapath::Cq>;

  struct Pd {
    uint32_t domain = 0;       // What key checks compare: the handle of the plain PD.
    std::shared_ptr<Pd> base;  // Set for a parent domain.
  };
  struct Ah {
    std::shared_ptr<Pd> pd;
  };
  struct SharedPages {
    Charge region, memory;
    Mapping mapping;
  };
  // The pages of an MR that the daemon may no longer access (abi::Call::kRevokePages).
  struct Revocations {
    datapath::RevokedPages pages;
    Charge charge;
  };
  struct Mr {
    std::shared_ptr<Pd> pd;
    verbs::MemoryKey key{};
    uint32_t access = 0;
    uint64_t start = 0;
    uint64_t iova = 0;
    uint64_t length = 0;
    SharedPages shared_pages;
    std::unique_ptr<Revocations> revoked;  // Null until a page is revoked.
  };
  struct Mw {
    std::shared_ptr<Pd> pd;
    verbs::MemoryKey key{};
  };
  struct Channel {
    std::shared_ptr<datapath::EventPipe> pipe;
    std::optional<EventLoop::Watch> closed;
  };
  struct Xrcd {
    std::shared_ptr<XrcDomain> domain;
  };
  struct Srq {
    std::shared_ptr<Pd> pd;
    WorkerOwned<datapath::Srq> queue;
    // Only an XRC SRQ has these.
    std::shared_ptr<Xrcd> xrcd;
    std::shared_ptr<Cq> cq;
    WorkerOwned<datapath::XrcSrq> membership;
  };
  // The context shares such a QP with others, and has no rings for it. Its handle follows those of
  // all other QPs.
  struct XrcTarget {
    std::shared_ptr<Xrcd> xrcd;
    WorkerOwned<datapath::XrcTarget::Handle> handle;
    bool is_creator = false;
  };
  static constexpr uint32_t kFirstXrcTarget = verbs::kMaxQps;
  struct Attachment {
    Charge charge;
    Interface::Membership membership;
  };
  struct Qp {
    std::shared_ptr<Pd> pd;
    std::shared_ptr<Cq> send_cq, receive_cq;
    std::shared_ptr<Srq> srq;
    WorkerOwned<datapath::Qp> pair;
    absl::flat_hash_map<wire::IpAddress, Attachment> groups;
  };

  struct Command;
  void ServeCommand(Exchange& exchange);
  void RaisePortEvent(ibv_event_type event);
  static const Command* FindCommand(uint32_t code);
  // Responds to an extended command, whose caller says how large a response it understands.
  template <typename Response>
  void RespondExtended(Exchange& exchange, Response response) const {
    response.response_length =
        static_cast<uint32_t>(std::min(sizeof response, core_response_size_));
    exchange.Respond(response);
    exchange.response.resize(core_response_size_);
  }
  // Sends the posted WRs that use a key, or all of them. That may stall, so a command does it
  // before it changes anything.
  void CatchUp(const Pause& pause, std::optional<verbs::MemoryKey> key);
  // Returns whether it has destroyed all the objects that the worker uses.
  bool DestroyQueues(const Pause& pause, Time until, std::vector<Interface::Membership>& left);
  // Visits each table but that of the PDs, with its position in abi::HandleCounts.
  void ForEachTableButPds(auto visit);
  void InheritHandles(const abi::HandleCounts& counts);
  abi::HandleCounts CountHandles();
  // Tells the shim where an object's rings are.
  static void DescribeRings(Exchange& exchange, const datapath::Arena::Block& block,
                            const std::array<abi::RingLayout, 2>& rings);

  // device_commands.cc
  void GetContext(Exchange& exchange);
  void QueryDevice(Exchange& exchange);
  void QueryDeviceEx(Exchange& exchange);
  void QueryPort(Exchange& exchange);

  // Refuses unless the descriptor is of a process's file of that name in /proc.
  static UniqueFd TakeProcFile(Exchange& exchange, const char* name);

  // memory_commands.cc
  void AllocPd(Exchange& exchange);
  void AllocParentDomain(Exchange& exchange);
  void DeallocPd(Exchange& exchange);
  void RegMr(Exchange& exchange);
  void ReregMr(Exchange& exchange);
  void LocateRange(Exchange& exchange);
  void DeregMr(Exchange& exchange);
  void AllocMw(Exchange& exchange);
  void DeallocMw(Exchange& exchange);
  verbs::Region MakeRegion(Exchange& exchange, Mr& mr);
  SharedPages SharePages(const UniqueFd& file, size_t size) const;
  void UsePid(Exchange& exchange);
  void OnPlacementFailed(Exchange& exchange);
  void ChangePages(Exchange& exchange);
  void RevokePages(const Pause& pause, Mr& mr, abi::PageRange pages);

  // cq_commands.cc
  void CreateCompChannel(Exchange& exchange);
  void CreateCq(Exchange& exchange);
  void CreateCqEx(Exchange& exchange);
  void ResizeCq(Exchange& exchange);
  void ModifyCq(Exchange& exchange);
  void EnableTimestamps(Exchange& exchange);
  void DestroyCq(Exchange& exchange);
  ib_uverbs_create_cq_resp AddCq(Exchange& exchange, const ib_uverbs_ex_create_cq& command);

  // srq_commands.cc
  void CreateSrq(Exchange& exchange);
  void ModifySrq(Exchange& exchange);
  void QuerySrq(Exchange& exchange);
  void DestroySrq(Exchange& exchange);

  // qp_commands.cc
  void CreateQp(Exchange& exchange);
  void CreateQpEx(Exchange& exchange);
  void ModifyQp(Exchange& exchange);
  void QueryQp(Exchange& exchange);
  void DestroyQp(Exchange& exchange);
  ib_uverbs_create_qp_resp AddQp(Exchange& exchange, const ib_uverbs_ex_create_qp& command);
  datapath::Qp& PairOf(const Pause& pause, uint32_t handle) const;
  static wire::QpNumber NewQpNumber(const Pause& pause);

  // xrc_commands.cc
  void OpenXrcd(Exchange& exchange);
  void CloseXrcd(Exchange& exchange);
  void MakeXrcSrq(Exchange& exchange);
  void CreateXrcTarget(Exchange& exchange);
  void OpenQp(Exchange& exchange);
  void AddXrcTarget(Exchange& exchange, const Pause& pause, const ib_uverbs_open_qp& command,
                    datapath::XrcTarget& qp);
  void DestroyXrcTarget(Exchange& exchange, uint32_t index);

  // address_commands.cc
  wire::Flow ResolvePath(const ibv_ah_attr& address);
  void CreateAh(Exchange& exchange);
  void DestroyAh(Exchange& exchange);
  void AttachMcast(Exchange& exchange);
  void DetachMcast(Exchange& exchange);
  static void LeaveGroup(const Pause& pause, Qp& qp, const wire::IpAddress& group);

  // faults.cc
  const Client& client() const override { return client_; }
  Device& device() const override { return device_; }
  void SetFaults(const datapath::Faults& faults) override;
  size_t Strike(const datapath::FaultSpec& spec, std::optional<wire::QpNumber> trigger) override;
  void ForEachQp(auto visit);
  void GiveFaults(datapath::Qp& qp) const;
  static size_t FailQps(std::vector<datapath::Qp*> qps);
  size_t FailCqs(const std::vector<datapath::Cq*>& cqs);
  int ErrorOfCommand(uint32_t code, const char* name);
  void AskAboutCall(Exchange& exchange);

  EventLoop& loop_;
  Device& device_;
  datapath::Worker& worker_;
  const config::Settings& settings_;
  FaultTable& fault_table_;
  Client client_;
  static inline uint32_t next_number_ = 0;
  const uint32_t number_ = next_number_++;  // For listings.
  std::string name_;                        // The device and the process, for the log.
  size_t core_response_size_ = 0;
  std::optional<Time> next_hop_deadline_;  // Set while the shim repeats a command that awaits one.

  TestRun::Member membership_{client_, *this, name_};
  datapath::Faults faults_;
  bool port_is_faulted_ = false;  // The port is down for this context alone.
  bool has_failed_ = false;
  bool repeats_command_ = false;  // The shim was told to ask again, so the next call is not new.

  Charge context_charge_ = client_.ChargeFor(Resource::kContexts);
  Charge ring_memory_ = client_.ChargeFor(Resource::kRingMemory, 0);
  datapath::Arena arena_{[this](int64_t bytes) { ring_memory_.Add(bytes); }};
  WorkerOwned<datapath::Context> context_;
  absl::node_hash_map<uint64_t, Channel> channels_;  // By inode.
  HandleTable<Pd> pds_{"PD", verbs::kMaxPds, client_.ChargeFor(Resource::kPds, 0)};
  HandleTable<Ah> ahs_{"AH", verbs::kMaxAhs, client_.ChargeFor(Resource::kAhs, 0)};
  HandleTable<Mr> mrs_{"MR", verbs::kMaxMrs, client_.ChargeFor(Resource::kMrs, 0)};
  HandleTable<Mw> mws_{"MW", verbs::kMaxMws, client_.ChargeFor(Resource::kMws, 0)};
  HandleTable<Cq> cqs_{"CQ", verbs::kMaxCqs, client_.ChargeFor(Resource::kCqs, 0)};
  HandleTable<Srq> srqs_{"SRQ", verbs::kMaxSrqs, client_.ChargeFor(Resource::kSrqs, 0)};
  HandleTable<Qp> qps_{"QP", verbs::kMaxQps, client_.ChargeFor(Resource::kQps, 0)};
  HandleTable<Xrcd> xrcds_{"XRC domain", verbs::kMaxPds, client_.ChargeFor(Resource::kPds, 0)};
  HandleTable<XrcTarget> xrc_targets_{"XRC target QP", verbs::kMaxQps,
                                      client_.ChargeFor(Resource::kQps, 0)};
};

}  // namespace verbsd::daemon

#pragma once

#include <rdma/ib_user_verbs.h>

#include <cstdint>
#include <memory>
#include <optional>

#include <absl/container/flat_hash_map.h>
#include <absl/container/node_hash_map.h>

#include "daemon/control/session.h"
#include "daemon/device/device.h"
#include "daemon/uverbs/handle_table.h"
#include "datapath/memory/page_filters.h"
#include "datapath/os/event_loop.h"
#include "datapath/queues/srq.h"
#include "datapath/worker/worker.h"

namespace verbsd::daemon {

// One open device of one process: serves the commands that libibverbs would write to the kernel.
// The commands for each kind of object have a file of their own.
class VerbsSession final : public Session, public Device::Observer {
 public:
  struct Setup {
    EventLoop& loop;
    Device& device;
    datapath::Worker& worker;
    Peer peer;
    config::PollContext poll_context;
    bool adaptive_moderation;
  };

  // Serves abi::Call::kOpenDevice.
  VerbsSession(const Setup& setup, Exchange& exchange);
  VerbsSession(const VerbsSession&) = delete;
  VerbsSession& operator=(const VerbsSession&) = delete;
  ~VerbsSession() override;

  void Handle(Exchange& exchange) override;
  void AddTo(Census& census) const override;
  void List(Listing& listing) const override;
  bool DependsOn(DeviceId device) const override { return device == device_.id(); }
  void OnPortEvent(ibv_event_type event) override;

 private:
  template <typename T>
  using WorkerOwned = datapath::WorkerOwned<T>;
  using Cq = WorkerOwned<datapath::Cq>;

  struct Pd {};
  struct Ah {
    std::shared_ptr<Pd> pd;
  };
  struct SharedPages {
    Charge region, memory;
    Mapping mapping;
  };
  struct Holes {
    datapath::RevokedPages pages;
    Charge charge;
    size_t charged = 0;
  };
  struct Mr {
    std::shared_ptr<Pd> pd;
    verbs::MemoryKey key{};
    uint32_t access = 0;
    uint64_t length = 0;
    SharedPages shared_pages;
    std::unique_ptr<Holes> holes;  // Null until a page is revoked.
  };
  struct Mw {
    std::shared_ptr<Pd> pd;
    verbs::MemoryKey key{};
  };
  struct Channel {
    std::shared_ptr<datapath::EventPipe> pipe;
    std::optional<EventLoop::Watch> closed;
  };
  struct Srq {
    std::shared_ptr<Pd> pd;
    WorkerOwned<datapath::Srq> queue;
  };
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
  static const Command* FindCommand(uint32_t code);
  void ReadHeader(Exchange& exchange, const ib_uverbs_cmd_hdr& header);
  // For an extended command, whose caller says how much of the response it knows.
  template <typename Response>
  void RespondExtended(Exchange& exchange, Response response) const {
    response.response_length =
        static_cast<uint32_t>(std::min(sizeof response, core_response_size_));
    exchange.Respond(response);
    exchange.response.resize(core_response_size_);
  }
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
  void DeallocPd(Exchange& exchange);
  void RegMr(Exchange& exchange);
  void DeregMr(Exchange& exchange);
  void AllocMw(Exchange& exchange);
  void DeallocMw(Exchange& exchange);
  SharedPages SharePages(const UniqueFd& file, size_t size) const;
  void ChangePages(Exchange& exchange);
  void RevokePages(const Pause& pause, Mr& mr, abi::PageRange pages);

  // cq_commands.cc
  void CreateCompChannel(Exchange& exchange);
  void CreateCq(Exchange& exchange);
  void CreateCqEx(Exchange& exchange);
  void ResizeCq(Exchange& exchange);
  void ModifyCq(Exchange& exchange);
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

  // address_commands.cc
  void CreateAh(Exchange& exchange);
  void DestroyAh(Exchange& exchange);
  void AttachMcast(Exchange& exchange);
  void DetachMcast(Exchange& exchange);
  static void LeaveGroup(const Pause& pause, Qp& qp, const wire::IpAddress& group);

  EventLoop& loop_;
  Device& device_;
  datapath::Worker& worker_;
  Peer peer_;
  std::string name_;  // The device and the process, for the log.
  config::PollContext poll_context_;
  bool adaptive_moderation_;
  size_t core_response_size_ = 0;

  Charge context_charge_ = peer_.Take(Resource::kContexts);
  Charge ring_memory_ = peer_.Take(Resource::kRingMemory, 0);
  datapath::Arena arena_{[this](int64_t bytes) { ring_memory_.Add(bytes); }};
  std::optional<datapath::PageProtection> page_protection_;  // Once there is an on-demand region.
  WorkerOwned<datapath::Context> context_;
  absl::node_hash_map<uint64_t, Channel> channels_;  // By inode.
  HandleTable<Pd> pds_{"PD", verbs::kMaxPds, peer_.Take(Resource::kPds, 0)};
  HandleTable<Ah> ahs_{"AH", verbs::kMaxAhs, peer_.Take(Resource::kAhs, 0)};
  HandleTable<Mr> mrs_{"MR", verbs::kMaxMrs, peer_.Take(Resource::kMrs, 0)};
  HandleTable<Mw> mws_{"MW", verbs::kMaxMws, peer_.Take(Resource::kMws, 0)};
  HandleTable<Cq> cqs_{"CQ", verbs::kMaxCqs, peer_.Take(Resource::kCqs, 0)};
  HandleTable<Srq> srqs_{"SRQ", verbs::kMaxSrqs, peer_.Take(Resource::kSrqs, 0)};
  HandleTable<Qp> qps_{"QP", verbs::kMaxQps, peer_.Take(Resource::kQps, 0)};
};

}  // namespace verbsd::daemon

#include <cstring>
#include <mutex>

#include "verbs_shim/verbs/device.h"
#include "verbs_shim/verbs/queues.h"

// ibv_post_send, ibv_post_recv and the ibv_wr_* builders.
namespace verbsd::shim {
namespace {

// Builds send WRs in a QP's ring. Once a step has failed, the later ones do nothing.
class WrBuilder {
 public:
  explicit WrBuilder(ibv_qp* object)
      : object_(*object),
        device_(Device::Of(object->context)),
        qp_(device_ != nullptr ? device_->Find(*object) : nullptr) {}
  explicit WrBuilder(ibv_qp_ex* object) : WrBuilder(&object->qp_base) {}

  int error() const {
    if (qp_ != nullptr) return qp_->error;
    return object_.qp_type == IBV_QPT_XRC_RECV ? EINVAL : EIO;
  }

  void Start() {
    if (qp_ == nullptr) return;
    const int injected = device_->ErrorOf(abi::FastCall::kPostSend);
    qp_->send_lock.lock();
    qp_->building = nullptr;
    qp_->error = qp_->state() < IBV_QPS_RTS ? EINVAL : injected;
    if (device_->connection().lost()) qp_->error = EIO;
  }

  // Returns the entry to fill in, which is a scratch one if there was an error.
  abi::SendEntry& Add(uint64_t wr_id, unsigned opcode, unsigned flags) {
    if (error() != 0) return scratch_;
    qp_->building = nullptr;
    if (!Require(abi::HasOpcode(qp_->opcodes, opcode))) return scratch_;
    if (!qp_->checked || HasSlotOnANic()) qp_->building = qp_->sends.Add<abi::SendEntry>();
    if (qp_->building == nullptr) {
      qp_->error = device_->connection().CheckLost() ? EIO : ENOMEM;
      return scratch_;
    }
    return *qp_->building = {.wr_id = wr_id,
                             .opcode = static_cast<uint8_t>(opcode),
                             .flags = static_cast<uint8_t>(flags & ~IBV_SEND_INLINE)};
  }

  void SetList(const ibv_sge* list, size_t count) {
    if (!IsBuilding()) return;
    if (qp_->checked) qp_->checked->sends.CheckList(count);
    if (!Require(count <= qp_->max_send_sge)) return;
    auto* out = reinterpret_cast<ibv_sge*>(qp_->building + 1);
    for (size_t i = 0; i < count; ++i) out[i] = list[i];
    qp_->building->count = static_cast<uint16_t>(count);
  }

  void AppendInline(const void* data, size_t size) {
    if (!IsBuilding()) return;
    abi::SendEntry& entry = *qp_->building;
    if (!(entry.flags & IBV_SEND_INLINE)) entry.count = 0;
    if (qp_->checked && entry.opcode != IBV_WR_ATOMIC_WRITE) {
      qp_->checked->sends.CheckInline(entry.count + size);
    }
    const size_t room = qp_->max_inline_data - entry.count;
    if (!Require(abi::SendsData(entry.opcode) && size <= room)) return;
    if (size != 0) std::memcpy(reinterpret_cast<uint8_t*>(&entry + 1) + entry.count, data, size);
    entry.count = static_cast<uint16_t>(entry.count + size);
    entry.flags |= IBV_SEND_INLINE;
  }

  void SetDestination(const ibv_ah* object, uint32_t qp, uint32_t qkey) {
    if (!IsBuilding()) return;
    const bool usable = object != nullptr && device_->AreOneDomain(object->pd, object_.pd);
    const Ah* ah = usable ? device_->Find(*object) : nullptr;
    if (Require(ah != nullptr)) qp_->building->datagram = {ah->address, qp, qkey};
  }

  void SetSrq(uint32_t number) {
    if (IsBuilding() && qp_->building->opcode != IBV_WR_BIND_MW) {
      qp_->building->remote.srq = number & 0xffffff;
    }
  }

  void SetBinding(const ibv_mw* window, uint32_t new_key, const ibv_mw_bind_info& to) {
    constexpr unsigned kWindowAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                       IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC |
                                       IBV_ACCESS_ZERO_BASED;
    if (!IsBuilding()) return;
    if (!Require(window != nullptr && (to.mw_access_flags & ~kWindowAccess) == 0)) return;
    qp_->building->bind = {window->rkey,       new_key, to.mr != nullptr ? to.mr->lkey : 0,
                           to.mw_access_flags, to.addr, to.length};
  }

  enum class Keep : uint8_t { kNothing, kAllOrNothing, kAllBeforeError };

  // Hands the WRs to the worker, and returns the first error.
  int Finish(Keep keep) {
    if (qp_ == nullptr) return error();
    const int result = qp_->error;
    if (keep == Keep::kNothing || (result != 0 && keep == Keep::kAllOrNothing)) {
      qp_->sends.WithdrawAll();
    } else if (result != 0 && qp_->building != nullptr) {
      qp_->sends.WithdrawLast();
    }
    if (qp_->checked) ShowChecker();
    std::atomic<uint32_t>& notify = qp_->sends.header().notify;
    const bool ring = qp_->sends.Publish() && notify.load() != 0 && notify.exchange(0) != 0;
    qp_->send_lock.unlock();
    Doorbell::OnProgress();
    if (ring) device_->doorbell().Ring(object_.handle);
    return result;
  }

 private:
  bool Require(bool condition) {
    if (!condition) qp_->error = EINVAL;
    return condition;
  }
  bool IsBuilding() { return error() == 0 && Require(qp_->building != nullptr); }

  [[gnu::noinline]] bool HasSlotOnANic() {
    CheckedQueue& queue = qp_->checked->sends;
    if (queue.HasSlot(qp_->sends.unpublished())) return true;
    bool has_signalled = false;
    qp_->sends.ForEachUnpublished<abi::SendEntry>(
        [&](const auto& entry) { has_signalled |= (entry.flags & IBV_SEND_SIGNALED) != 0; });
    return queue.Overflow(qp_->sends.unpublished(), has_signalled);
  }
  [[gnu::noinline]] void ShowChecker() {
    qp_->sends.ForEachUnpublished<abi::SendEntry>(
        [&](auto& entry) { qp_->checked->sends.Post(entry); });
  }

  ibv_qp& object_;
  Device* device_;
  Qp* qp_;
  abi::SendEntry scratch_;
};

void AddRequest(WrBuilder& builder, const ibv_send_wr& wr, ibv_qp_type type) {
  abi::SendEntry& entry = builder.Add(wr.wr_id, wr.opcode, wr.send_flags);
  entry.immediate_or_key = wr.imm_data;
  switch (wr.opcode) {
    case IBV_WR_BIND_MW:
      return builder.SetBinding(wr.bind_mw.mw, wr.bind_mw.rkey, wr.bind_mw.bind_info);
    case IBV_WR_LOCAL_INV:
      return;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
      entry.remote = {.address = wr.wr.atomic.remote_addr,
                      .rkey = wr.wr.atomic.rkey,
                      .compare_or_add = wr.wr.atomic.compare_add,
                      .swap = wr.wr.atomic.swap};
      break;
    default:
      entry.remote = {.address = wr.wr.rdma.remote_addr, .rkey = wr.wr.rdma.rkey};
  }
  if (type == IBV_QPT_UD) {
    builder.SetDestination(wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey);
  } else if (type == IBV_QPT_XRC_SEND) {
    builder.SetSrq(wr.qp_type.xrc.remote_srqn);
  }

  if (!(wr.send_flags & IBV_SEND_INLINE) || !abi::SendsData(wr.opcode)) {
    return builder.SetList(wr.sg_list, static_cast<size_t>(wr.num_sge));
  }
  for (int i = 0; i < wr.num_sge; ++i) {
    builder.AppendInline(reinterpret_cast<const void*>(wr.sg_list[i].addr), wr.sg_list[i].length);
  }
}

int PostSend(ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  WrBuilder builder(qp);
  builder.Start();
  for (; wr != nullptr; wr = wr->next) {
    AddRequest(builder, *wr, qp->qp_type);
    if (builder.error() != 0) break;
  }
  if (bad_wr != nullptr) *bad_wr = wr;
  return builder.Finish(WrBuilder::Keep::kAllBeforeError);
}

// Binds a type 1 memory window, whose new key the provider chooses.
int BindWindow(ibv_qp* qp, ibv_mw* window, ibv_mw_bind* bind) {
  WrBuilder builder(qp);
  builder.Start();
  builder.Add(bind->wr_id, IBV_WR_BIND_MW, bind->send_flags);
  builder.SetBinding(window, ibv_inc_rkey(window->rkey), bind->bind_info);
  const int error = builder.Finish(WrBuilder::Keep::kAllOrNothing);
  if (error == 0) window->rkey = ibv_inc_rkey(window->rkey);
  return error;
}

// Leaves `wr` at the first WR that was not posted.
int AddReceives(ReceiveQueue& queue, ibv_recv_wr*& wr) {
  const std::lock_guard lock(queue.lock);
  int error = 0;
  for (; wr != nullptr; wr = wr->next) {
    const auto count = static_cast<uint32_t>(wr->num_sge);
    if (queue.checked != nullptr) queue.checked->CheckList(count);
    const bool has_slot =
        queue.checked == nullptr || queue.checked->HasSlot(0) || queue.checked->Overflow(0, true);
    auto* entry =
        count <= queue.max_sge && has_slot ? queue.ring.Add<abi::ReceiveEntry>() : nullptr;
    if (entry == nullptr) {
      error = count <= queue.max_sge ? ENOMEM : EINVAL;
      break;
    }
    *entry = {wr->wr_id, count};
    auto* out = reinterpret_cast<ibv_sge*>(entry + 1);
    for (uint32_t i = 0; i < count; ++i) out[i] = wr->sg_list[i];
    if (queue.checked != nullptr) queue.checked->Post(*entry);
  }
  queue.ring.Publish();
  return error;
}

int PostReceive(ibv_qp* object, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  Device* device = Device::Of(object->context);
  Qp* qp = device != nullptr ? device->Find(*object) : nullptr;
  int error = object->qp_type == IBV_QPT_XRC_RECV ? EINVAL : EIO;
  if (qp != nullptr && !device->connection().lost()) {
    const bool takes_receives = qp->receives.ring.attached() && qp->state() != IBV_QPS_RESET;
    error = takes_receives ? device->ErrorOf(abi::FastCall::kPostRecv) : EINVAL;
    if (error == 0) error = AddReceives(qp->receives, wr);
    // The worker must flush these WRs, and no packet will arrive to prompt it.
    if (qp->state() == IBV_QPS_ERR) device->doorbell().Ring(object->handle);
  }
  if (bad_wr != nullptr) *bad_wr = wr;
  return error;
}

int PostSharedReceive(ibv_srq* object, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  Device* device = Device::Of(object->context);
  Srq* srq = device != nullptr && !device->connection().lost() ? device->Find(*object) : nullptr;
  int error = srq != nullptr ? device->ErrorOf(abi::FastCall::kPostSrqRecv) : EIO;
  if (error == 0) error = AddReceives(srq->queue, wr);
  if (bad_wr != nullptr) *bad_wr = wr;
  return error;
}

// Starts a WR for one of the ibv_wr_* builders.
void BeginWr(ibv_qp_ex* qp, unsigned opcode, uint32_t immediate_or_key = 0,
             const decltype(abi::SendEntry::remote)& remote = {}) {
  WrBuilder builder(qp);
  abi::SendEntry& entry = builder.Add(qp->wr_id, opcode, qp->wr_flags);
  entry.immediate_or_key = immediate_or_key;
  entry.remote = remote;
}

void Flush(ibv_qp_ex* qp, uint32_t rkey, uint64_t address, size_t length, uint8_t type,
           uint8_t level) {
  BeginWr(qp, abi::kOpcodeFlush, 0, {address, rkey, type & 0xfU, level & 0xfU, 0, length});
}

void InstallWrBuilders(ibv_qp_ex& ex) {
  ex.wr_send = [](ibv_qp_ex* qp) { BeginWr(qp, IBV_WR_SEND); };
  ex.wr_send_imm = [](ibv_qp_ex* qp, __be32 data) { BeginWr(qp, IBV_WR_SEND_WITH_IMM, data); };
  ex.wr_send_inv = [](ibv_qp_ex* qp, uint32_t key) { BeginWr(qp, IBV_WR_SEND_WITH_INV, key); };
  ex.wr_local_inv = [](ibv_qp_ex* qp, uint32_t key) { BeginWr(qp, IBV_WR_LOCAL_INV, key); };
  ex.wr_rdma_read = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address) {
    BeginWr(qp, IBV_WR_RDMA_READ, 0, {address, rkey});
  };
  ex.wr_rdma_write = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address) {
    BeginWr(qp, IBV_WR_RDMA_WRITE, 0, {address, rkey});
  };
  ex.wr_rdma_write_imm = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, __be32 data) {
    BeginWr(qp, IBV_WR_RDMA_WRITE_WITH_IMM, data, {address, rkey});
  };
  ex.wr_atomic_cmp_swp = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, uint64_t compare,
                            uint64_t swap) {
    BeginWr(qp, IBV_WR_ATOMIC_CMP_AND_SWP, 0,
            {.address = address, .rkey = rkey, .compare_or_add = compare, .swap = swap});
  };
  ex.wr_atomic_fetch_add = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, uint64_t add) {
    BeginWr(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, 0,
            {.address = address, .rkey = rkey, .compare_or_add = add});
  };
  ex.wr_bind_mw = [](ibv_qp_ex* qp, ibv_mw* window, uint32_t key, const ibv_mw_bind_info* to) {
    BeginWr(qp, IBV_WR_BIND_MW);
    WrBuilder(qp).SetBinding(window, key, *to);
  };
}

void InstallWrSetters(ibv_qp_ex& ex) {
  ex.wr_set_ud_addr = [](ibv_qp_ex* qp, ibv_ah* ah, uint32_t number, uint32_t qkey) {
    WrBuilder(qp).SetDestination(ah, number, qkey);
  };
  ex.wr_set_xrc_srqn = [](ibv_qp_ex* qp, uint32_t number) { WrBuilder(qp).SetSrq(number); };
  ex.wr_set_sge = [](ibv_qp_ex* qp, uint32_t lkey, uint64_t address, uint32_t length) {
    const ibv_sge sge{address, length, lkey};
    WrBuilder(qp).SetList(&sge, 1);
  };
  ex.wr_set_sge_list = [](ibv_qp_ex* qp, size_t count, const ibv_sge* list) {
    WrBuilder(qp).SetList(list, count);
  };
  ex.wr_set_inline_data = [](ibv_qp_ex* qp, void* data, size_t size) {
    WrBuilder(qp).AppendInline(data, size);
  };
  ex.wr_set_inline_data_list = [](ibv_qp_ex* qp, size_t count, const ibv_data_buf* list) {
    WrBuilder builder(qp);
    for (size_t i = 0; i < count; ++i) builder.AppendInline(list[i].addr, list[i].length);
  };
}

}  // namespace

void InstallPostOps(ibv_context& context) {
  context.ops.post_send = PostSend;
  context.ops.post_recv = PostReceive;
  context.ops.post_srq_recv = PostSharedReceive;
  context.ops.bind_mw = BindWindow;
}

void InstallQpExOps(ibv_qp_ex& ex, uint64_t send_operations) {
  ex.wr_start = [](ibv_qp_ex* qp) { WrBuilder(qp).Start(); };
  ex.wr_complete = [](ibv_qp_ex* qp) {
    return WrBuilder(qp).Finish(WrBuilder::Keep::kAllOrNothing);
  };
  ex.wr_abort = [](ibv_qp_ex* qp) { WrBuilder(qp).Finish(WrBuilder::Keep::kNothing); };
  InstallWrBuilders(ex);
  InstallWrSetters(ex);

  // ibv_qp_ex has grown over time. A libibverbs that accepted an operation has the field for it.
  if (send_operations & IBV_QP_EX_WITH_ATOMIC_WRITE) {
    ex.wr_atomic_write = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, const void* word) {
      BeginWr(qp, IBV_WR_ATOMIC_WRITE, 0, {address, rkey});
      WrBuilder(qp).AppendInline(word, sizeof(uint64_t));
    };
  }
  constexpr uint64_t kWithFlush = 1 << 11;
  if (send_operations & kWithFlush) {
    auto* const flush = &Flush;
    std::memcpy(
        reinterpret_cast<uint8_t*>(&ex) + offsetof(ibv_qp_ex, wr_atomic_write) + sizeof flush,
        &flush, sizeof flush);
  }
}

}  // namespace verbsd::shim

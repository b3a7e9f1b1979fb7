#include <cstring>
#include <mutex>

#include "verbs_shim/verbs/device.h"
#include "verbs_shim/verbs/queues.h"

// ibv_post_send, ibv_post_recv and the ibv_wr_* builders.
namespace verbsd::shim {
namespace {

// Builds send requests in a QP's ring. Once a step has failed, the later ones do nothing.
class Sender {
 public:
  explicit Sender(ibv_qp* object)
      : object_(*object),
        device_(Device::Of(object->context)),
        qp_(device_ != nullptr ? device_->Find(*object) : nullptr) {}
  explicit Sender(ibv_qp_ex* object) : Sender(&object->qp_base) {}

  int error() const { return qp_ != nullptr ? qp_->error : EIO; }

  void Start() {
    if (qp_ == nullptr) return;
    qp_->send_lock.lock();
    qp_->building = nullptr;
    qp_->error = qp_->state() < IBV_QPS_RTS ? EINVAL : 0;
    if (device_->connection().lost()) qp_->error = EIO;
  }

  // Returns the entry to fill in, which is a scratch one if there was an error.
  abi::SendEntry& Add(uint64_t wr_id, unsigned opcode, unsigned flags) {
    if (error() != 0) return scratch_;
    qp_->building = nullptr;
    if (!Require(abi::HasOpcode(qp_->opcodes, opcode))) return scratch_;
    qp_->building = qp_->sends.Add<abi::SendEntry>();
    if (qp_->building == nullptr) {
      qp_->error = device_->connection().CheckLost() ? EIO : ENOMEM;
      return scratch_;
    }
    return *qp_->building = {.wr_id = wr_id,
                             .opcode = static_cast<uint8_t>(opcode),
                             .flags = static_cast<uint8_t>(flags & ~IBV_SEND_INLINE)};
  }

  void SetList(const ibv_sge* list, size_t count) {
    if (!IsBuilding() || !Require(count <= qp_->max_send_sge)) return;
    auto* out = reinterpret_cast<ibv_sge*>(qp_->building + 1);
    for (size_t i = 0; i < count; ++i) out[i] = list[i];
    qp_->building->count = static_cast<uint16_t>(count);
  }

  void AppendInline(const void* data, size_t size) {
    if (!IsBuilding()) return;
    abi::SendEntry& entry = *qp_->building;
    if (!(entry.flags & IBV_SEND_INLINE)) entry.count = 0;
    if (!Require(abi::SendsData(entry.opcode) && size <= qp_->max_inline_data - entry.count))
      return;
    if (size != 0) std::memcpy(reinterpret_cast<uint8_t*>(&entry + 1) + entry.count, data, size);
    entry.count = static_cast<uint16_t>(entry.count + size);
    entry.flags |= IBV_SEND_INLINE;
  }

  void SetDestination(const ibv_ah* object, uint32_t qp, uint32_t qkey) {
    if (!IsBuilding()) return;
    const Ah* ah = object != nullptr && object->pd == object_.pd ? device_->Find(*object) : nullptr;
    if (Require(ah != nullptr)) qp_->building->datagram = {ah->address, qp, qkey};
  }

  void SetBinding(const ibv_mw* window, uint32_t new_key, const ibv_mw_bind_info& to) {
    constexpr unsigned kWindowAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                       IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC |
                                       IBV_ACCESS_ZERO_BASED;
    if (!IsBuilding() || !Require(window != nullptr && (to.mw_access_flags & ~kWindowAccess) == 0))
      return;
    qp_->building->bind = {window->rkey,       new_key, to.mr != nullptr ? to.mr->lkey : 0,
                           to.mw_access_flags, to.addr, to.length};
  }

  enum class Keep : uint8_t { kNothing, kAllOrNothing, kAllBeforeError };

  // Hands the requests to the worker, and returns the first error.
  int Finish(Keep keep) {
    if (qp_ == nullptr) return EIO;
    const int result = qp_->error;
    if (keep == Keep::kNothing || (result != 0 && keep == Keep::kAllOrNothing)) {
      qp_->sends.WithdrawAll();
    } else if (result != 0 && qp_->building != nullptr) {
      qp_->sends.WithdrawLast();
    }
    std::atomic<uint32_t>& notify = qp_->sends.header().notify;
    const bool ring = qp_->sends.Publish() && notify.load() != 0 && notify.exchange(0) != 0;
    qp_->send_lock.unlock();
    if (ring) device_->RingDoorbell(object_.handle);
    return result;
  }

 private:
  bool Require(bool condition) {
    if (!condition) qp_->error = EINVAL;
    return condition;
  }
  bool IsBuilding() { return error() == 0 && Require(qp_->building != nullptr); }

  ibv_qp& object_;
  Device* device_;
  Qp* qp_;
  abi::SendEntry scratch_;
};

void AddRequest(Sender& sender, const ibv_send_wr& wr, bool datagram) {
  abi::SendEntry& entry = sender.Add(wr.wr_id, wr.opcode, wr.send_flags);
  entry.immediate_or_key = wr.imm_data;
  switch (wr.opcode) {
    case IBV_WR_BIND_MW:
      return sender.SetBinding(wr.bind_mw.mw, wr.bind_mw.rkey, wr.bind_mw.bind_info);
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
  if (datagram) sender.SetDestination(wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey);

  if (!(wr.send_flags & IBV_SEND_INLINE) || !abi::SendsData(wr.opcode)) {
    return sender.SetList(wr.sg_list, static_cast<size_t>(wr.num_sge));
  }
  for (int i = 0; i < wr.num_sge; ++i) {
    sender.AppendInline(reinterpret_cast<const void*>(wr.sg_list[i].addr), wr.sg_list[i].length);
  }
}

int PostSend(ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  Sender sender(qp);
  sender.Start();
  for (; wr != nullptr; wr = wr->next) {
    AddRequest(sender, *wr, qp->qp_type == IBV_QPT_UD);
    if (sender.error() != 0) break;
  }
  if (bad_wr != nullptr) *bad_wr = wr;
  return sender.Finish(Sender::Keep::kAllBeforeError);
}

// For a type 1 window, whose key the library chooses.
int BindWindow(ibv_qp* qp, ibv_mw* window, ibv_mw_bind* bind) {
  Sender sender(qp);
  sender.Start();
  sender.Add(bind->wr_id, IBV_WR_BIND_MW, bind->send_flags);
  sender.SetBinding(window, ibv_inc_rkey(window->rkey), bind->bind_info);
  const int error = sender.Finish(Sender::Keep::kAllOrNothing);
  if (error == 0) window->rkey = ibv_inc_rkey(window->rkey);
  return error;
}

// Leaves `wr` at the first request that was not posted.
int AddReceives(ReceiveQueue& queue, ibv_recv_wr*& wr) {
  const std::lock_guard lock(queue.lock);
  int error = 0;
  for (; wr != nullptr; wr = wr->next) {
    const auto count = static_cast<uint32_t>(wr->num_sge);
    auto* entry = count <= queue.max_sge ? queue.ring.Add<abi::ReceiveEntry>() : nullptr;
    if (entry == nullptr) {
      error = count <= queue.max_sge ? ENOMEM : EINVAL;
      break;
    }
    *entry = {wr->wr_id, count};
    auto* out = reinterpret_cast<ibv_sge*>(entry + 1);
    for (uint32_t i = 0; i < count; ++i) out[i] = wr->sg_list[i];
  }
  queue.ring.Publish();
  return error;
}

int PostReceive(ibv_qp* object, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  Device* device = Device::Of(object->context);
  Qp* qp = device != nullptr ? device->Find(*object) : nullptr;
  int error = EIO;
  if (qp != nullptr && !device->connection().lost()) {
    const bool takes_receives = qp->receives.ring.attached() && qp->state() != IBV_QPS_RESET;
    error = takes_receives ? AddReceives(qp->receives, wr) : EINVAL;
    // No packet will come to make the worker look, and these must be flushed.
    if (qp->state() == IBV_QPS_ERR) device->RingDoorbell(object->handle);
  }
  if (bad_wr != nullptr) *bad_wr = wr;
  return error;
}

int PostSharedReceive(ibv_srq* object, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  Device* device = Device::Of(object->context);
  Srq* srq = device != nullptr && !device->connection().lost() ? device->Find(*object) : nullptr;
  const int error = srq != nullptr ? AddReceives(srq->queue, wr) : EIO;
  if (bad_wr != nullptr) *bad_wr = wr;
  return error;
}

// The builders of ibv_wr_*.

void Begin(ibv_qp_ex* qp, unsigned opcode, uint32_t immediate_or_key = 0,
           const decltype(abi::SendEntry::remote)& remote = {}) {
  Sender sender(qp);
  abi::SendEntry& entry = sender.Add(qp->wr_id, opcode, qp->wr_flags);
  entry.immediate_or_key = immediate_or_key;
  entry.remote = remote;
}

void Flush(ibv_qp_ex* qp, uint32_t rkey, uint64_t address, size_t length, uint8_t type,
           uint8_t level) {
  Begin(qp, abi::kOpcodeFlush, 0, {address, rkey, type, level, length});
}

void TakeOverOperations(ibv_qp_ex& ex) {
  ex.wr_send = [](ibv_qp_ex* qp) { Begin(qp, IBV_WR_SEND); };
  ex.wr_send_imm = [](ibv_qp_ex* qp, __be32 data) { Begin(qp, IBV_WR_SEND_WITH_IMM, data); };
  ex.wr_send_inv = [](ibv_qp_ex* qp, uint32_t key) { Begin(qp, IBV_WR_SEND_WITH_INV, key); };
  ex.wr_local_inv = [](ibv_qp_ex* qp, uint32_t key) { Begin(qp, IBV_WR_LOCAL_INV, key); };
  ex.wr_rdma_read = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address) {
    Begin(qp, IBV_WR_RDMA_READ, 0, {address, rkey});
  };
  ex.wr_rdma_write = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address) {
    Begin(qp, IBV_WR_RDMA_WRITE, 0, {address, rkey});
  };
  ex.wr_rdma_write_imm = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, __be32 data) {
    Begin(qp, IBV_WR_RDMA_WRITE_WITH_IMM, data, {address, rkey});
  };
  ex.wr_atomic_cmp_swp = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, uint64_t compare,
                            uint64_t swap) {
    Begin(qp, IBV_WR_ATOMIC_CMP_AND_SWP, 0,
          {.address = address, .rkey = rkey, .compare_or_add = compare, .swap = swap});
  };
  ex.wr_atomic_fetch_add = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, uint64_t add) {
    Begin(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, 0,
          {.address = address, .rkey = rkey, .compare_or_add = add});
  };
  ex.wr_bind_mw = [](ibv_qp_ex* qp, ibv_mw* window, uint32_t key, const ibv_mw_bind_info* to) {
    Begin(qp, IBV_WR_BIND_MW);
    Sender(qp).SetBinding(window, key, *to);
  };
}

void TakeOverSetters(ibv_qp_ex& ex) {
  ex.wr_set_ud_addr = [](ibv_qp_ex* qp, ibv_ah* ah, uint32_t number, uint32_t qkey) {
    Sender(qp).SetDestination(ah, number, qkey);
  };
  ex.wr_set_sge = [](ibv_qp_ex* qp, uint32_t lkey, uint64_t address, uint32_t length) {
    const ibv_sge sge{address, length, lkey};
    Sender(qp).SetList(&sge, 1);
  };
  ex.wr_set_sge_list = [](ibv_qp_ex* qp, size_t count, const ibv_sge* list) {
    Sender(qp).SetList(list, count);
  };
  ex.wr_set_inline_data = [](ibv_qp_ex* qp, void* data, size_t size) {
    Sender(qp).AppendInline(data, size);
  };
  ex.wr_set_inline_data_list = [](ibv_qp_ex* qp, size_t count, const ibv_data_buf* list) {
    Sender sender(qp);
    for (const ibv_data_buf& part : std::span(list, count))
      sender.AppendInline(part.addr, part.length);
  };
}

}  // namespace

void TakeOverPosting(ibv_context& context) {
  context.ops.post_send = PostSend;
  context.ops.post_recv = PostReceive;
  context.ops.post_srq_recv = PostSharedReceive;
  context.ops.bind_mw = BindWindow;
}

void TakeOver(ibv_qp_ex& ex, uint64_t send_operations) {
  ex.wr_start = [](ibv_qp_ex* qp) { Sender(qp).Start(); };
  ex.wr_complete = [](ibv_qp_ex* qp) { return Sender(qp).Finish(Sender::Keep::kAllOrNothing); };
  ex.wr_abort = [](ibv_qp_ex* qp) { Sender(qp).Finish(Sender::Keep::kNothing); };
  TakeOverOperations(ex);
  TakeOverSetters(ex);

  // The structure has grown with rdma-core. A library that agreed to an operation has its field.
  if (send_operations & IBV_QP_EX_WITH_ATOMIC_WRITE) {
    ex.wr_atomic_write = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, const void* word) {
      Begin(qp, IBV_WR_ATOMIC_WRITE, 0, {address, rkey});
      Sender(qp).AppendInline(word, sizeof(uint64_t));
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

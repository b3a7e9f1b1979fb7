#include <mutex>

#include "verbs_shim/verbs/device.h"
#include "verbs_shim/verbs/queues.h"

// ibv_poll_cq, ibv_req_notify_cq, the polling of an ibv_cq_ex, and the clock of its timestamps.
namespace verbsd::shim {
namespace {

Cq* Find(const ibv_cq* object) {
  const Device* device = Device::Of(object->context);
  return device != nullptr ? device->Find(*object) : nullptr;
}

Cq* Find(ibv_cq_ex* object) { return Find(ibv_cq_ex_to_cq(object)); }

template <typename Entry>
int Dequeue(Cq& cq, int wanted, Entry* out) {
  int taken = 0;
  for (; taken < wanted; ++taken) {
    if (cq.consumer == cq.cached_producer) {
      cq.cached_producer = cq.ring.header().producer.load();
      if (cq.consumer == cq.cached_producer) break;
      cq.placer->PlaceAll();
    }
    out[taken] = *cq.ring.At<Entry>(cq.consumer++);
  }
  if (taken == 0) return 0;
  cq.ring.header().consumer.store(cq.consumer, std::memory_order_release);
  if (cq.checker != nullptr) [[unlikely]] {
    for (const ibv_wc& completion : std::span(out, taken)) cq.checker->OnCompletion(completion);
  }
  return taken;
}

// Call this after an empty poll. It returns false if the daemon has gone.
bool ShouldKeepPolling(const ibv_context* context) {
  Device* device = Device::Of(context);
  if (device == nullptr) return false;
  device->doorbell().OnEmptyPoll();
  return !device->connection().CheckLost();
}

int Poll(ibv_cq* object, int wanted, ibv_wc* out) {
  Device* device = Device::Of(object->context);
  Cq* cq = device != nullptr ? device->Find(*object) : nullptr;
  if (cq == nullptr) return -EIO;
  if (const int error = device->ErrorOf(abi::FastCall::kPollCq)) return -error;
  cq->lock.lock();
  const int taken = Dequeue(*cq, wanted, out);
  cq->lock.unlock();
  if (taken == 0) return ShouldKeepPolling(object->context) ? 0 : -EIO;
  Doorbell::OnProgress();
  return taken;
}

int Arm(ibv_cq* object, int solicited_only) {
  Cq* cq = Find(object);
  if (cq == nullptr || Device::Of(object->context)->connection().lost()) return EIO;
  if (const int error = Device::Of(object->context)->ErrorOf(abi::FastCall::kReqNotifyCq)) {
    return error;
  }
  Device::Of(object->context)->doorbell().OnArmed();
  const std::lock_guard lock(cq->arm_lock);
  cq->ring.header().notify.fetch_or(solicited_only ? abi::kArmedForSolicited : abi::kArmedForAny);
  return 0;
}

int NextPoll(ibv_cq_ex* object) {
  Cq* cq = Find(object);
  if (cq == nullptr) return EIO;
  if (Dequeue(*cq, 1, &cq->current) == 0) return ENOENT;
  object->wr_id = cq->current.wr_id;
  object->status = cq->current.status;
  return 0;
}

int StartPoll(ibv_cq_ex* object, ibv_poll_cq_attr* attributes) {
  Cq* cq = Find(object);
  if (cq == nullptr) return EIO;
  if (attributes != nullptr && attributes->comp_mask != 0) return EINVAL;
  if (const int error = Device::Of(object->context)->ErrorOf(abi::FastCall::kPollCq)) return error;
  cq->lock.lock();
  if (NextPoll(object) == 0) {
    Doorbell::OnProgress();
    return 0;
  }
  cq->lock.unlock();
  return ShouldKeepPolling(object->context) ? ENOENT : EIO;
}

void EndPoll(ibv_cq_ex* object) {
  if (Cq* cq = Find(object)) cq->lock.unlock();
}

template <typename Result, auto Field>
Result Read(ibv_cq_ex* object) {
  const Cq* cq = Find(object);
  return cq != nullptr ? cq->current.*Field : Result{};
}

// As on mlx5, the whole count is in tv_nsec, which is where programs look for it.
int ReadDeviceClock(ibv_context* /*context*/, ibv_values_ex* values) {
  if (values->comp_mask & ~IBV_VALUES_MASK_RAW_CLOCK) return EINVAL;
  if (values->comp_mask != 0) {
    values->raw_clock = {.tv_nsec = static_cast<long>(abi::NanosecondsOn(abi::kDeviceClock))};
  }
  return 0;
}

}  // namespace

// The remaining entries move towards the producer, since the shim owns only the consumer index.
void PurgeCompletions(Cq& cq, uint32_t qp_number, CheckedQueue* checked_srq) {
  const std::lock_guard lock(cq.lock);
  uint32_t kept = cq.cached_producer = cq.ring.header().producer.load();
  cq.placer->PlaceAll();
  for (uint32_t index = kept; index-- != cq.consumer;) {
    const auto entry = *cq.ring.At<abi::CompletionEntry>(index);
    if (entry.qp_num != qp_number) {
      *cq.ring.At<abi::CompletionEntry>(--kept) = entry;
    } else if (checked_srq != nullptr && (entry.opcode & IBV_WC_RECV)) {
      checked_srq->OnPurged(entry.wr_id);
    }
  }
  cq.consumer = kept;
  cq.ring.header().consumer.store(kept, std::memory_order_release);
}

void InstallPollOps(ibv_context& context) {
  context.ops.poll_cq = Poll;
  context.ops.req_notify_cq = Arm;
  verbs_get_ctx(&context)->query_rt_values = ReadDeviceClock;
}

void InstallCqExOps(ibv_cq_ex& cq) {
  if (cq.start_poll == StartPoll) return;
  cq.read_opcode = Read<ibv_wc_opcode, &ibv_wc::opcode>;
  cq.read_vendor_err = Read<uint32_t, &ibv_wc::vendor_err>;
  cq.read_byte_len = Read<uint32_t, &ibv_wc::byte_len>;
  cq.read_imm_data = Read<__be32, &ibv_wc::imm_data>;
  cq.read_qp_num = Read<uint32_t, &ibv_wc::qp_num>;
  cq.read_src_qp = Read<uint32_t, &ibv_wc::src_qp>;
  cq.read_wc_flags = Read<unsigned, &ibv_wc::wc_flags>;
  cq.read_slid = Read<uint32_t, &ibv_wc::slid>;
  cq.read_sl = Read<uint8_t, &ibv_wc::sl>;
  cq.read_dlid_path_bits = Read<uint8_t, &ibv_wc::dlid_path_bits>;
  cq.read_completion_ts = Read<uint64_t, &abi::CompletionEntry::device_time>;
  cq.read_completion_wallclock_ns = Read<uint64_t, &abi::CompletionEntry::wall_time>;
  cq.next_poll = NextPoll;
  cq.end_poll = EndPoll;
  cq.start_poll = StartPoll;
}

}  // namespace verbsd::shim

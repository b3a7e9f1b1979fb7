#include "verbs_shim/check/queues.h"

#include <cstdio>

namespace verbsd::shim {

using abi::Finding;

CheckedQueue::CheckedQueue(Checker& checker, const Spec& spec) : checker_(checker), spec_(spec) {
  (void)std::snprintf(name_.data(), name_.size(), "%s %#lx",
                      spec.kind == Kind::kShared ? "SRQ" : "QP", spec.name);
}

CheckedQueue::~CheckedQueue() {
  if (checker_.connection().inherited()) return;
  const CheckLock lock;
  Clear();
}

const char* CheckedQueue::call() const {
  return abi::kFastCallNames[static_cast<size_t>(spec_.kind)];
}

// A QP in the error state only flushes its WRs, and touches their buffers no more.
bool CheckedQueue::is_live() const {
  if (spec_.kind == Kind::kShared) {
    return std::ranges::any_of(users_, &CheckedQueue::is_live);
  }
  return *spec_.state >= IBV_QPS_RTR && *spec_.state != IBV_QPS_ERR;
}

bool CheckedQueue::HasSlot(uint32_t unposted) const {
  const CheckLock lock;
  return HasRoomFor(unposted);
}

bool CheckedQueue::HasRoomFor(uint32_t unposted) const {
  return !is_tracking_ || spec_.kind == Kind::kShared ||
         requests_ + unposted < std::max(spec_.depth, 1U);
}

// To post until ENOMEM is correct, provided that some completion will then make room.
bool CheckedQueue::Overflow(uint32_t unposted, bool has_signalled) {
  const CheckLock lock;
  if (HasRoomFor(unposted)) return true;  // Another thread has polled meanwhile.
  if (spec_.signals_all || has_signalled || signalled_ != 0) {
    if (!findings_.IsFirst(Finding::kNote)) return false;
    Report(checker_.connection(), Finding::kNote,
           "%s gives ENOMEM, as on a NIC: %s was created for %u WRs, and that many have not been "
           "polled",
           call(), name_.data(), spec_.depth);
    return false;
  }
  Report(checker_.connection(), Finding::kUnsignalled,
         "ibv_post_send: all %u slots of %s hold unsignalled WRs, which a NIC frees only when a "
         "later completion is polled: post at least one WR in %u with IBV_SEND_SIGNALED, and poll "
         "it",
         spec_.depth, name_.data(), spec_.depth);
  is_tracking_ = false;
  Clear();
  return true;
}

void CheckedQueue::CheckList(size_t count) {
  if (count <= spec_.max_sge || !findings_.IsFirst(Finding::kCapacity)) return;
  Report(checker_.connection(), Finding::kCapacity,
         "%s: a WR has %zu SGEs, and %s was created for %u: ask for as many in %s", call(), count,
         name_.data(), spec_.max_sge,
         std::array{"max_send_sge", "max_recv_sge", "max_sge"}[static_cast<size_t>(spec_.kind)]);
}

void CheckedQueue::CheckInline(size_t size) {
  if (size <= spec_.max_inline_data || !findings_.IsFirst(Finding::kCapacity)) return;
  Report(checker_.connection(), Finding::kCapacity,
         "ibv_post_send: a WR has %zu bytes of inline data, and %s was created for %u: ask for as "
         "many in max_inline_data",
         size, name_.data(), spec_.max_inline_data);
}

void CheckedQueue::Post(abi::SendEntry& entry) {
  if (entry.opcode == IBV_WR_BIND_MW && entry.bind.region_key != 0) {
    entry.bind.region_key ^= Checker::kLkeyBit;
  }
  const size_t count = (entry.flags & IBV_SEND_INLINE) ? 0 : entry.count;
  Add({.wr_id = entry.wr_id,
       .sges = {reinterpret_cast<ibv_sge*>(&entry + 1), count},
       .is_signalled = spec_.signals_all || (entry.flags & IBV_SEND_SIGNALED) != 0,
       .is_written = !abi::SendsData(entry.opcode)});
}

void CheckedQueue::Post(abi::ReceiveEntry& entry) {
  Add({entry.wr_id, {reinterpret_cast<ibv_sge*>(&entry + 1), entry.count}, true, true});
}

void CheckedQueue::Add(const Request& request) {
  const CheckLock lock;
  Buffers& buffers = checker_.buffers_;
  const bool is_flushed = spec_.kind != Kind::kShared && *spec_.state == IBV_QPS_ERR;
  for (size_t i = 0; i < std::max<size_t>(request.sges.size(), 1); ++i) {
    ibv_sge none{};
    ibv_sge& sge = i < request.sges.size() ? request.sges[i] : none;
    const uint32_t lkey = sge.lkey;
    abi::PageRange bytes;
    const char* fault =
        sge.length != 0 ? checker_.Translate(sge, spec_.pd, request.is_written, bytes) : nullptr;
    if (fault != nullptr && !is_flushed && findings_.IsFirst(Finding::kKey)) {
      Report(checker_.connection(), Finding::kKey,
             "%s: on %s, the lkey %#x for the %u bytes at %#lx (wr_id %#lx) %s", call(),
             name_.data(), lkey, sge.length, static_cast<uint64_t>(sge.addr), request.wr_id, fault);
    }
    if (!is_tracking_ || is_flushed) continue;
    Use* use = buffers.New();
    if (use == nullptr) {
      is_tracking_ = false;
      Clear();
      continue;
    }
    use->queue = this;
    use->wr_id = request.wr_id;
    use->key = sge.lkey;
    use->ends_request = i + 1 >= request.sges.size();
    use->is_signalled = request.is_signalled;
    use->is_written = request.is_written;
    Watch(*use, bytes);
    uses_.push_back(*use);
    ++unanswered_;
  }
  if (!is_tracking_ || is_flushed) return;
  ++requests_;
  if (!request.is_signalled) return;
  ++signalled_;
  if (spec_.cq != nullptr) ++spec_.cq->promised;
  CheckCq();
}

// A ping-pong may receive its answer into the buffer that it sends from. Who changed those bytes
// cannot be told, so they get no digest.
void CheckedQueue::Watch(Use& use, abi::PageRange bytes) {
  Buffers& buffers = checker_.buffers_;
  bool is_written = use.is_written;
  buffers.ForEach(bytes, [&](Use& other) {
    is_written |= other.is_written;
    if (use.is_written) other.digest.reset();
  });
  buffers.Watch(use, bytes);
  if (!is_written && !bytes.empty()) use.digest = buffers.Digest(bytes);
}

// A CQ may be smaller than its queues are deep, so only the WRs that are outstanding count. An
// SRQ's do if they can go to only one CQ.
void CheckedQueue::CheckCq() {
  const bool is_shared = spec_.kind == Kind::kShared;
  CheckedCq* cq = is_shared && !users_.empty() ? users_.front().spec_.cq : spec_.cq;
  if (cq == nullptr) return;
  const uint32_t promised = cq->promised + (is_shared ? signalled_ : 0);
  const auto has_other_cq = [&](const CheckedQueue& user) { return user.spec_.cq != cq; };
  if (promised <= cq->size || std::ranges::any_of(users_, has_other_cq) ||
      !cq->findings.IsFirst(Finding::kCq)) {
    return;
  }
  Report(checker_.connection(), Finding::kCq,
         "%s: with the WRs on %s, %u completions are due at CQ %p, which was created for %u and so "
         "may overflow: give it room for every receive and signalled send that can be outstanding",
         call(), name_.data(), promised, cq->object, cq->size.load());
}

void CheckedQueue::OnBufferGone(Use& use, const char* call, const char* how) {
  const Finding finding = spec_.kind == Kind::kSend ? Finding::kBuffer : Finding::kReceive;
  if (is_live() && findings_.IsFirst(finding)) {
    Report(checker_.connection(), finding,
           "%s: the %zu bytes at %#lx are %s while a %s WR (wr_id %#lx) on %s uses them: first "
           "poll its completion, or destroy the QP or move it to the error state",
           call, use.bytes.size(), use.bytes.begin, how,
           spec_.kind == Kind::kSend ? "send" : "receive", use.wr_id, name_.data());
  }
  checker_.buffers_.Unwatch(use);
}

void CheckedQueue::CheckUnchanged(Use& use) {
  if (use.is_written) return;
  const bool has_changed =
      use.digest && checker_.buffers_.Digest(use.bytes).value_or(*use.digest) != use.digest;
  if (has_changed && findings_.IsFirst(Finding::kBuffer)) {
    Report(checker_.connection(), Finding::kBuffer,
           "ibv_post_send: the %zu bytes at %#lx were changed while a send WR (wr_id %#lx) on %s "
           "used them: first poll its completion, or post it with IBV_SEND_INLINE",
           use.bytes.size(), use.bytes.begin, use.wr_id, name_.data());
  }
  checker_.buffers_.Unwatch(use);
}

// After an error, the rest of the queue is flushed.
void CheckedQueue::OnSendCompletion(const ibv_wc& completion) {
  if (completion.status != IBV_WC_SUCCESS) return Clear();
  while (signalled_ != 0 && !Retire(uses_.front())) {
  }
}

// The QPs of an SRQ can complete its WRs out of order.
void CheckedQueue::OnReceiveCompletion(uint64_t wr_id) {
  const auto found = std::ranges::find(uses_, wr_id, &Use::wr_id);
  if (found != uses_.end()) Retire(*found);
}

void CheckedQueue::OnPurged(uint64_t wr_id) {
  const CheckLock lock;
  OnReceiveCompletion(wr_id);
}

// Many programs take the peer's answer as proof that their message has left, and on every NIC it
// is. Which message is an answer is not known, so any will do.
void CheckedQueue::OnAnswered() {
  for (auto use = uses_.rbegin(); use != uses_.rend() && unanswered_ != 0; ++use, --unanswered_) {
    CheckUnchanged(*use);
  }
  unanswered_ = 0;
}

bool CheckedQueue::Retire(Use& first) {
  const bool is_signalled = first.is_signalled;
  auto next = uses_.iterator_to(first);
  for (bool has_ended = false; !has_ended;) {
    Use& use = *next;
    has_ended = use.ends_request;
    CheckUnchanged(use);
    next = uses_.erase(next);
    checker_.buffers_.Delete(use);
  }
  --requests_;
  if (is_signalled) --signalled_;
  if (is_signalled && spec_.cq != nullptr) --spec_.cq->promised;
  return is_signalled;
}

void CheckedQueue::Clear() {
  uses_.clear_and_dispose([&](Use* use) { checker_.buffers_.Delete(*use); });
  if (signalled_ != 0 && spec_.cq != nullptr) spec_.cq->promised -= signalled_;
  requests_ = signalled_ = unanswered_ = 0;
}

CheckedQp::CheckedQp(Checker& of, const CheckedQueue::Spec& send, const CheckedQueue::Spec& receive,
                     CheckedQueue* shared)
    : checker(of),
      sends(of, send),
      receives(of, receive),
      srq(shared),
      entry{{}, static_cast<uint32_t>(send.name), this} {
  const CheckLock lock;
  checker.qps_.insert(entry);
  if (srq != nullptr) srq->users_.push_back(receives);
}

CheckedQp::~CheckedQp() {
  if (checker.connection().inherited()) return;
  const CheckLock lock;
  checker.qps_.erase(checker.qps_.iterator_to(entry));
  if (srq != nullptr) srq->users_.erase(srq->users_.iterator_to(receives));
}

void CheckedQp::OnReset() {
  const CheckLock lock;
  sends.Clear();
  receives.Clear();
}

void CheckedQp::OnCompletion(const ibv_wc& completion) {
  if (!(completion.opcode & IBV_WC_RECV)) return sends.OnSendCompletion(completion);
  if (srq != nullptr) srq->CheckCq();  // It may have been filled before it had a QP.
  (srq != nullptr ? *srq : receives).OnReceiveCompletion(completion.wr_id);
  if (completion.status == IBV_WC_SUCCESS) sends.OnAnswered();
}

}  // namespace verbsd::shim

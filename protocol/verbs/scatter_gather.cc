#include "protocol/verbs/scatter_gather.h"

#include <algorithm>
#include <atomic>
#include <cstring>

namespace verbsd::verbs {
namespace {

// Checks the whole entry, and returns the location of an offset in it.
std::optional<Location> Translate(const Domain& domain, const ibv_sge& sge, uint64_t offset,
                                  unsigned access) {
  auto location = domain.keys.Local(domain.pd, MemoryKey{sge.lkey}, sge.addr, sge.length, access);
  if (location) location->address += offset;
  return location;
}

[[gnu::noinline]] ibv_wc_status ScatterEach(const Domain& domain, std::span<const ibv_sge> sges,
                                            uint64_t offset, const Pieces& data,
                                            WriteOptions options) {
  ibv_wc_status status = Scatter(domain, sges, offset, {data.first}, options);
  for (const Bytes piece : data.rest) {
    offset += piece.size();
    if (status == IBV_WC_SUCCESS) status = Scatter(domain, sges, offset, {piece}, options);
  }
  return status;
}

}  // namespace

// The fence keeps the compiler from reading the application's copy a second time.
ibv_sge Snapshot(const ibv_sge& shared) {
  const ibv_sge copy = shared;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return copy;
}

Gather::Gather(const Domain& domain, const SendRequest& request, uint32_t offset, uint32_t length)
    : domain_(domain), sges_(request.sges), posted_(true), skip_(offset), untranslated_(length) {
  if (!request.inline_data.empty()) ready_ = request.inline_data.subspan(offset, length);
}

Gather::Gather(const Domain& domain, const Location& from, uint32_t length)
    : domain_(domain), next_(from), unread_(length) {}

bool Gather::CopyTo(MutableBytes out) {
  while (!out.empty()) {
    if (ready_.empty() && !ReadMore()) return false;
    const size_t size = std::min(out.size(), ready_.size());
    std::memcpy(out.data(), ready_.data(), size);
    out = out.subspan(size);
    ready_ = ready_.subspan(size);
  }
  return true;
}

bool Gather::ReadMore() {
  if (unread_ == 0 && !TranslateNextSge()) return false;
  AddressSpace& memory = domain_.memory;
  ready_ = posted_ ? memory.ReadPosted(next_, unread_) : memory.Read(next_, unread_);
  next_.address += ready_.size();
  unread_ -= static_cast<uint32_t>(ready_.size());
  return !ready_.empty();
}

bool Gather::TranslateNextSge() {
  while (!sges_.empty()) {
    const ibv_sge sge = Snapshot(sges_.front());
    sges_ = sges_.subspan(1);
    if (skip_ >= sge.length) {
      skip_ -= sge.length;
      continue;
    }
    const auto location = Translate(domain_, sge, skip_, 0);
    if (!location) return false;
    next_ = *location;
    unread_ = std::min(sge.length - skip_, untranslated_);
    untranslated_ -= unread_;
    skip_ = 0;
    return true;
  }
  return false;
}

bool AreValid(const Domain& domain, std::span<const ibv_sge> sges, unsigned access) {
  return std::ranges::all_of(sges, [&](const ibv_sge& shared) {
    const ibv_sge sge = Snapshot(shared);
    return sge.length == 0 || Translate(domain, sge, 0, access).has_value();
  });
}

ibv_wc_status Scatter(const Domain& domain, std::span<const ibv_sge> sges, uint64_t offset,
                      const Pieces& data, WriteOptions options) {
  for (Bytes left = data.first; !left.empty(); sges = sges.subspan(1)) {
    if (sges.empty()) return IBV_WC_LOC_LEN_ERR;
    ibv_sge sge = Snapshot(sges.front());
    if (offset >= sge.length) {
      offset -= sge.length;
      continue;
    }
    if (!data.rest.empty() && data.size() > sge.length - offset) {
      return ScatterEach(domain, sges, offset, data, options);
    }
    const Pieces part{left.first(std::min<size_t>(left.size(), sge.length - offset)), data.rest};
    // As on rxe and siw, what the data does not reach may lie outside the region.
    sge.length = static_cast<uint32_t>(offset + part.size());
    const auto location = Translate(domain, sge, offset, IBV_ACCESS_LOCAL_WRITE);
    if (!location) return IBV_WC_LOC_PROT_ERR;
    domain.memory.Write(*location, part, options);
    left = left.subspan(part.first.size());
    offset = 0;
  }
  return IBV_WC_SUCCESS;
}

}  // namespace verbsd::verbs

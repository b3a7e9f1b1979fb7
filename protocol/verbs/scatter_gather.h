#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <span>
#include <utility>

#include "protocol/verbs/address_space.h"
#include "protocol/verbs/key_table.h"
#include "protocol/verbs/work_request.h"

namespace verbsd::verbs {

// Application memory as one protection domain may use it.
struct Domain {
  AddressSpace& memory;
  KeyTable& keys;
  uint32_t pd;
};

// These give the log the likely cause of an error completion.
inline constexpr const char* kBadGatherList =
    "the data to send is unmapped, or not within the region that its lkey names";
inline constexpr const char* kBadScatterList =
    "the buffer is unmapped, or not within a region of its lkey with IBV_ACCESS_LOCAL_WRITE";
inline constexpr const char* kShortReceive = "a message is longer than the receive posted for it";

// Copies an SGE out of a ring, where the application can change it at any time.
ibv_sge Snapshot(const ibv_sge& shared);

// Copies part of a message out of application memory, a packet at a time, in as few reads as it
// can. An object lasts for one burst, so each burst checks its keys again.
class Gather {
 public:
  // Gathers `length` bytes from `offset` in a WR's SGEs or inline data.
  Gather(const Domain& domain, const SendRequest& request, uint32_t offset, uint32_t length);
  // Gathers `length` bytes from a location whose key has been checked.
  Gather(const Domain& domain, const Location& from, uint32_t length);
  // Gathers bytes that have been read already.
  Gather(const Domain& domain, Bytes bytes) : domain_(domain), ready_(bytes) {}

  bool is_stalled() const { return domain_.memory.is_stalled(); }
  // False on a bad key, a fault or a stall.
  [[nodiscard]] bool CopyTo(MutableBytes out);
  // Returns the next bytes, which last until memory is read again. Empty where CopyTo fails.
  Bytes Next() { return !ready_.empty() || ReadMore() ? std::exchange(ready_, {}) : Bytes{}; }

 private:
  bool ReadMore();
  bool TranslateNextSge();

  const Domain& domain_;
  std::span<const ibv_sge> sges_;
  bool posted_ = false;
  uint32_t skip_ = 0;
  uint32_t untranslated_ = 0;
  Location next_;
  uint32_t unread_ = 0;  // The bytes left in the SGE that contains `next_`.
  Bytes ready_;
};

// Returns whether the keys of all the SGEs grant this access to them.
bool AreValid(const Domain& domain, std::span<const ibv_sge> sges, unsigned access);

// Writes `data` at `offset` in a scatter list. The caller flushes. Returns IBV_WC_SUCCESS,
// IBV_WC_LOC_LEN_ERR if the list is too short, or IBV_WC_LOC_PROT_ERR for a bad key.
[[nodiscard]] ibv_wc_status Scatter(const Domain& domain, std::span<const ibv_sge> sges,
                                    uint64_t offset, const Pieces& data, WriteOptions options = {});

}  // namespace verbsd::verbs

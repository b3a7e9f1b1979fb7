#include "daemon/diagnosis/size_search.h"

#include <algorithm>
#include <set>

namespace verbsd::daemon {

using namespace std::chrono_literals;

// Each round settles one more octal digit of the result.
std::vector<uint32_t> SizeSearch::NextRound() {
  constexpr uint32_t kEthernetMtu = 1500;
  const uint32_t max_rounds = !exact_ ? 6 : longest_ == 0 ? 3 : 12;
  if (is_settled() || rounds_++ >= max_rounds) return {};
  const uint32_t floor = std::max(longest_, kShort);
  std::set<uint32_t> sizes{floor, wanted_};
  if (exact_) {
    if (floor < kEthernetMtu) sizes.insert(kEthernetMtu);
    for (const uint32_t step : {1, 8, 64, 512, 4096}) {
      for (uint32_t digit = 1; digit < 8; ++digit) sizes.insert(floor + digit * step);
    }
  }
  return {std::make_reverse_iterator(sizes.upper_bound(wanted_)), sizes.rend()};
}

Duration SizeSearch::round_time() const { return exact_ ? 1100ms : 20ms; }

void SizeSearch::OnArrived(uint32_t size) {
  if (size > wanted_ || size < longest_) return;
  const bool was_floor = size == std::max(longest_, kShort);
  confirmations_ = was_floor ? confirmations_ + 1 : 0;
  longest_ = size;
}

bool SizeSearch::is_settled() const {
  return longest_ == wanted_ || confirmations_ >= (exact_ ? 2 : 4);
}

PathSizes SizeSearch::result() const {
  if (longest_ == wanted_ || !is_settled()) return {longest_};
  return {longest_, exact_ ? longest_ + 1 : wanted_};
}

}  // namespace verbsd::daemon

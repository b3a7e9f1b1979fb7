#pragma once

#include <algorithm>

#include "protocol/roce/cm/connection.h"
#include "protocol/wire/cm_mad.h"

// Between a connection's terms and the fields of the messages that carry them.
namespace verbsd::roce::cm {

// As Linux has them: an answer may take 4.3 seconds, and a message is sent again 15 times.
inline constexpr uint8_t kResponseTimeout = 20;
inline constexpr uint8_t kMaxRetries = 15;

// These leave the IDs, the GUID and the PSN to the caller.
wire::Req MakeReq(const Terms& terms, const Path& path);
wire::Rep MakeRep(const Terms& terms);

Terms TermsOf(const wire::Req& req);
Terms TermsOf(const wire::Rep& rep);
// `flow` leads back to the sender.
Path PathOf(const wire::Req& req, wire::Flow flow);
bool IsForRc(const wire::Req& req);

void SetPrivateData(auto& message, Bytes data) {
  std::ranges::copy(data.first(std::min(data.size(), message.private_data.size())),
                    message.private_data.begin());
}

// The wire does not say how much of it is meant, so this is all of it.
std::vector<uint8_t> PrivateDataOf(const auto& message) {
  return {message.private_data.begin(), message.private_data.end()};
}

}  // namespace verbsd::roce::cm

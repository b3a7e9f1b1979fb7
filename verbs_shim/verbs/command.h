#pragma once

#include <rdma/ib_user_verbs.h>

#include <algorithm>
#include <cstring>

#include "verbs_shim/verbs/device.h"

// What the files that handle a Device's commands share.
namespace verbsd::shim {

inline constexpr uint32_t kExtended = IB_USER_VERBS_CMD_FLAG_EXTENDED;

inline std::nullptr_t NullWith(int error) {
  errno = error;
  return nullptr;
}

// A command as libibverbs wrote it, and the daemon's reply.
class Device::Command {
 public:
  explicit Command(std::span<const uint8_t> written) : bytes(written) {}

  uint32_t code() const { return header.command; }
  bool extended() const { return (code() & kExtended) != 0; }

  // Checks the length against the header, which rejects a stray write that was meant for a file.
  bool is_well_formed() const {
    const size_t claimed = extended()
                               ? sizeof header + sizeof extension +
                                     (header.in_words + extension.provider_in_words) * size_t{8}
                               : header.in_words * size_t{4};
    return bytes.size() >= sizeof header && bytes.size() == claimed;
  }

  template <typename T>
  T body(size_t offset = 0) const {
    return Load<T>(bytes, sizeof header + (extended() ? sizeof extension : 0) + offset);
  }

  // Reads either form. A legacy body is the response's address, then the start of an extended one.
  template <typename T>
  T extended_body() const {
    return body<T>(extended() ? 0 : sizeof(uint64_t));
  }

  template <typename T>
  T response() const {
    return Load<T>(std::span(reply.body).first(reply.size));
  }

  template <typename T>
  void ChangeResponse(auto change) {
    T changed = response<T>();
    change(changed);
    std::memcpy(reply.body.data(), &changed, std::min(sizeof changed, reply.size));
  }

  // In both forms of command, the response's address comes straight after the first header.
  void DeliverResponse() const {
    const size_t room = extended() ? (header.out_words + extension.provider_out_words) * size_t{8}
                                   : header.out_words * size_t{4};
    if (room == 0) return;
    auto* out = reinterpret_cast<uint8_t*>(extension.response);
    std::memset(out, 0, room);
    std::memcpy(out, reply.body.data(), std::min(room, reply.size));
  }

  std::span<const uint8_t> bytes;
  ib_uverbs_cmd_hdr header = Load<ib_uverbs_cmd_hdr>(bytes);
  ib_uverbs_ex_cmd_hdr extension = Load<ib_uverbs_ex_cmd_hdr>(bytes, sizeof header);
  ReplyMessage reply;
};

// Stores a new object. If it is null or there is no room, the daemon's object is destroyed too.
template <typename T, size_t Capacity>
int Device::AddObject(Table<T, Capacity>& table, uint32_t handle, T* object,
                      uint32_t destroy_code) {
  if (object != nullptr && table.Set(handle, object) == 0) return 0;
  // The handle comes first for a PD, AH or MR, and after the response's address for the others.
  const struct {
    ib_uverbs_cmd_hdr header;
    std::array<uint32_t, 4> body;
  } bytes{{destroy_code, sizeof bytes / 4}, {handle, 0, handle, 0}};
  Command destroy(BytesOf(bytes));
  Forward(destroy);
  delete object;
  return ENOMEM;
}

// Executes a command, as the provider would if it had the verb. Returns an errno.
inline int Issue(const ibv_context* context, std::span<const uint8_t> command) {
  const Uninterrupted uninterrupted;
  const FileRef file(context->cmd_fd);
  return file ? file->Write(context->cmd_fd, command) : EIO;
}

// The same, for the body of a legacy command.
template <typename Body>
int Issue(const ibv_context* context, uint32_t code, const Body& body, uint16_t out_words = 0) {
  std::array<uint8_t, sizeof(ib_uverbs_cmd_hdr) + sizeof body> bytes;
  const ib_uverbs_cmd_hdr header{code, sizeof bytes / 4, out_words};
  std::memcpy(bytes.data(), &header, sizeof header);
  std::memcpy(bytes.data() + sizeof header, &body, sizeof body);
  return Issue(context, bytes);
}

template <typename Body, typename Response>
int IssueFor(const ibv_context* context, uint32_t code, Body body, Response& response) {
  body.response = reinterpret_cast<uint64_t>(&response);
  return Issue(context, code, body, sizeof response / 4);
}

}  // namespace verbsd::shim

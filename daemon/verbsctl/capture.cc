#include "config/values.h"
#include "daemon/verbsctl/capture_reader.h"

namespace verbsd::verbsctl {
namespace {

using datapath::CaptureRecord;

// Writes a pcapng file with one interface, in host byte order. libpcap cannot write the format, and
// DPDK's writer accepts only mbufs.
class PcapngWriter {
 public:
  PcapngWriter(int fd, const std::string& interface) : fd_(fd) {
    Begin(kSectionHeader);
    Append(kByteOrderMagic, uint16_t{1}, uint16_t{0}, kUnknownLength);
    AppendOption(kApplication, Text("verbsctl " VERBSD_VERSION));
    End();
    Begin(kInterfaceDescription);
    Append(kRawIp, uint16_t{0}, kNoSnapLength);
    AppendOption(kInterfaceName, Text(interface));
    AppendOption(kTimeResolution, AsBytes(kNanoseconds));
    End();
  }

  void Write(const CaptureRecord& record, Bytes packet) {
    using enum CaptureRecord::Kind;
    const auto time = static_cast<uint64_t>(record.unix_time_ns);
    const bool sent = record.kind == kSent || record.kind == kSegmentSent;
    Begin(kEnhancedPacket);
    Append(uint32_t{0}, static_cast<uint32_t>(time >> 32), static_cast<uint32_t>(time),
           static_cast<uint32_t>(packet.size()), record.full_size);
    AppendPadded(packet);
    AppendOption(kPacketFlags, AsBytes(sent ? kOutbound : kInbound));
    if (record.kind == kDropped) AppendOption(kComment, Text("dropped by verbsd"));
    End();
    if (buffer_.size() >= kBufferSize) Flush();
  }

  void Flush() {
    for (Bytes left = buffer_; !left.empty();) {
      left = left.subspan(CheckCall(write(fd_, left.data(), left.size()), "writing the capture"));
    }
    buffer_.clear();
  }

 private:
  static constexpr size_t kBufferSize = 1 << 18;
  // Block types.
  static constexpr uint32_t kSectionHeader = 0x0a0d0d0a, kInterfaceDescription = 1,
                            kEnhancedPacket = 6;
  // Option codes. kComment is valid in any block, and each of the others in one type of block.
  static constexpr uint16_t kComment = 1, kApplication = 4, kInterfaceName = 2, kTimeResolution = 9,
                            kPacketFlags = 2;
  // Field values.
  static constexpr uint32_t kByteOrderMagic = 0x1a2b3c4d, kNoSnapLength = 0, kInbound = 1,
                            kOutbound = 2, kEndOfOptions = 0;
  static constexpr int64_t kUnknownLength = -1;
  static constexpr uint16_t kRawIp = 101;
  static constexpr uint8_t kNanoseconds = 9;

  static Bytes Text(std::string_view text) {
    return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
  }

  void Append(const Plain auto&... fields) { (verbsd::Append(buffer_, AsBytes(fields)), ...); }
  void AppendPadded(Bytes bytes) {
    verbsd::Append(buffer_, bytes);
    buffer_.resize((buffer_.size() + 3) / 4 * 4);
  }
  void AppendOption(uint16_t code, Bytes value) {
    Append(code, static_cast<uint16_t>(value.size()));
    AppendPadded(value);
  }

  // A block has its total length at both ends, and End fills in both.
  void Begin(uint32_t type) {
    block_start_ = buffer_.size();
    Append(type, uint32_t{0});
  }
  void End() {
    const auto length = static_cast<uint32_t>(buffer_.size() - block_start_ + 2 * sizeof(uint32_t));
    Append(kEndOfOptions, length);
    std::ranges::copy(AsBytes(length), &buffer_[block_start_ + sizeof(uint32_t)]);
  }

  int fd_;
  std::vector<uint8_t> buffer_;
  size_t block_start_ = 0;
};

}  // namespace

int Capture(const Options& options) {
  const std::string& path = options.output;
  const bool to_file = path != "-";
  if (!to_file && isatty(STDOUT_FILENO) != 0) {
    throw config::UsageError(
        "a capture is not for a terminal: give -w FILE, or pipe it to `tshark -r -`");
  }
  CaptureReader reader(
      options, {.snap_length = options.snap_length.value_or(datapath::CaptureFilter::kAny)});

  // Only the owner may read the file, because it will hold rkeys and application data.
  const UniqueFd file(to_file ? CheckCall(creat(path.c_str(), 0600), "creating " + path) : -1);
  PcapngWriter writer(to_file ? file.get() : STDOUT_FILENO, *options.device);
  return reader.Follow(
      [&](const CaptureRecord& record, Bytes packet) { writer.Write(record, packet); },
      [&] { writer.Flush(); });
}

}  // namespace verbsd::verbsctl

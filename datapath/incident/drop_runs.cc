#include "datapath/incident/drop_runs.h"

#include <algorithm>

namespace verbsd::datapath {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxRuns = 16;

struct DropReason {
  PortCounter counter;
  Cause cause;
  const char* finding;
  // A few such packets are left over whenever a connection ends, or a burst overflows a buffer.
  bool is_often_harmless = false;
  std::optional<const char*> remedy;
};

// The reasons that are missing here are a normal part of recovery, or are a QpWatch's to report.
const DropReason* FindDropReason(PortCounter counter) {
  using enum PortCounter;
  using enum Cause;
  static constexpr auto kReasons = std::to_array<DropReason>({
      {kDropBadIcrc, kCorruption, "their ICRC is wrong, so they were changed on the way"},
      {kDropTruncated, kStrayPackets, "they are shorter than their headers"},
      {kDropBadIpHeader, kStrayPackets, "they are fragments, or have a bad IP header"},
      {kDropBadVersion, kStrayPackets, "their transport header has an unknown version"},
      {kDropBadOpcode, kStrayPackets, "their opcode is unknown"},
      {kDropBadLength, kStrayPackets, "their opcode does not allow their length"},
      {kDropBadPkey, kStrayPackets, "their P_Key is not the default one, 0xffff"},
      {kDropBadQkey, kStrayPackets, "their Q_Key is not the QP's"},
      {kDropWrongService, kStrayPackets, "they come from a QP of another type"},
      {kDropWrongPeer, kStrayPackets, "the QP is connected to another GID or QP"},
      {kDropShortReceive, kMisuse, "they are longer than the receive, less 40 bytes for the GRH"},
      {kDropBadMad, kStrayPackets, "they are for QP 1, and not of the size of a MAD", true},
      {kDropForeignAddress, kStrayPackets, "this interface does not have their address", false,
       "if another interface has it, run `sudo sysctl net.ipv4.conf.all.arp_ignore=1 "
       "net.ipv4.conf.all.arp_announce=2`"},
      {kDropUnknownQp, kStrayPackets, "there is no such QP", true},
      {kDropQpState, kStrayPackets, "the QP has not reached RTR, or has failed", true},
      {kDropUcBrokenMessage, kLoss, "the UC messages that they belong to were incomplete", true},
      {kDropClientStalled, kStalledMemory, "the program's memory was stalled"},
  });
  const auto* found = std::ranges::find(kReasons, counter, &DropReason::counter);
  return found != kReasons.end() ? found : nullptr;
}

}  // namespace

void DropRuns::Add(Key key, uint32_t packets, const Process* owner) {
  if (FindDropReason(key.reason) == nullptr) return;
  auto run = std::ranges::find(runs_, key, &Run::key);
  if (run == runs_.end() && runs_.size() >= kMaxRuns) {
    key = {.reason = key.reason};
    owner = nullptr;
    run = std::ranges::find(runs_, key, &Run::key);
  }
  if (run == runs_.end()) {
    run = runs_.insert(run, {.key = key, .first = loop_.now()});
    if (owner != nullptr) run->owner = *owner;
    report_.ArmBy(loop_.now() + 1s);
  }
  run->packets += packets;
  run->last = loop_.now();
}

// A sender that keeps retransmitting is in trouble, while leftovers all come at once.
void DropRuns::Report() {
  constexpr uint64_t kPersistentPackets = 4, kNotablePackets = 8;
  constexpr Duration kPersistentTime = 200ms;
  for (const Run& run : std::exchange(runs_, {})) {
    const auto& [sender, counter, qp] = run.key;
    const DropReason& reason = *FindDropReason(counter);
    const bool persists = !sender.is_unspecified() && run.packets >= kPersistentPackets &&
                          run.last - run.first >= kPersistentTime;
    const bool is_warning = persists || !reason.is_often_harmless;
    if (!is_warning && run.packets < kNotablePackets) continue;

    desk_.File({.kind = Incident::Kind::kDrops,
                .cause = reason.cause,
                .severity = is_warning ? Severity::kWarning : Severity::kInfo,
                .process = run.owner,
                .peer = sender,
                .subject = DropSubject(run.packets, sender, qp),
                .event = std::string(NameOf(counter)),
                .finding = reason.finding,
                .remedy = reason.remedy});
  }
}

}  // namespace verbsd::datapath

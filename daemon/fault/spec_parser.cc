#include "daemon/fault/spec_parser.h"

#include <cmath>
#include <cstring>
#include <map>
#include <ranges>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <absl/time/time.h>

#include "config/values.h"
#include "protocol/wire/bth.h"
#include "verbs_shim/abi/messages.h"
#include "verbs_shim/abi/testing.h"

namespace verbsd::daemon {
namespace {

using config::BadValue;
using datapath::FaultSpec;
using Kind = FaultSpec::Kind;

constexpr size_t kLongestSpec = 1024;

// These are in the order of ibv_wc_status, from its first error on.
// clang-format off
constexpr std::array kStatuses{
    "loc_len_err", "loc_qp_op_err", "loc_eec_op_err", "loc_prot_err", "wr_flush_err", "mw_bind_err",
    "bad_resp_err", "loc_access_err", "rem_inv_req_err", "rem_access_err", "rem_op_err",
    "retry_exc_err", "rnr_retry_exc_err", "loc_rdd_viol_err", "rem_inv_rd_req_err", "rem_abort_err",
    "inv_eecn_err", "inv_eec_state_err", "fatal_err", "resp_timeout_err", "general_err"};
constexpr std::array kCommands{
    "ibv_open_device", "ibv_query_device", "ibv_query_port", "ibv_alloc_pd", "ibv_dealloc_pd",
    "ibv_reg_mr", "ibv_rereg_mr", "ibv_dereg_mr", "ibv_alloc_mw", "ibv_dealloc_mw",
    "ibv_create_comp_channel", "ibv_create_cq", "ibv_resize_cq", "ibv_modify_cq", "ibv_destroy_cq",
    "ibv_create_srq", "ibv_modify_srq", "ibv_query_srq", "ibv_destroy_srq", "ibv_create_qp",
    "ibv_modify_qp", "ibv_query_qp", "ibv_destroy_qp", "ibv_create_ah", "ibv_destroy_ah",
    "ibv_attach_mcast", "ibv_detach_mcast", "ibv_open_xrcd", "ibv_close_xrcd", "ibv_open_qp",
    "rdma_create_id", "rdma_bind_addr", "rdma_resolve_addr", "rdma_resolve_route", "rdma_listen",
    "rdma_connect", "rdma_accept", "rdma_reject", "rdma_disconnect", "rdma_join_multicast"};
// clang-format on

// Also accepts the constant's name in C, which starts with `prefix`.
size_t ParseConstant(const std::string& text, const char* prefix,
                     std::span<const char* const> names) {
  return config::ParseChoice(std::string(absl::StripPrefix(absl::AsciiStrToLower(text), prefix)),
                             names);
}

double ParseProbability(const std::string& text) {
  absl::string_view digits = text;
  const bool has_unit = absl::ConsumeSuffix(&digits, "%");
  double number = 0;
  if (!absl::SimpleAtod(digits, &number) || std::isnan(number) || number < 0 || number > 100) {
    throw BadValue("takes a percentage from 0% to 100%, not '" + text + "'");
  }
  if (has_unit || number == 0) return number / 100;
  throw BadValue(absl::StrCat("takes a percentage, not '", text, "': did you mean ",
                              number < 1 ? number * 100 : number, "%?"));
}

Duration ParseDuration(const std::string& text) {
  absl::Duration parsed;
  const std::string word = absl::AsciiStrToLower(text);
  if (absl::ParseDuration(absl::StrReplaceAll(word, {{"min", "m"}, {"sec", "s"}, {"µ", "u"}}),
                          &parsed) &&
      parsed >= absl::ZeroDuration() && parsed <= absl::Hours(24)) {
    return absl::ToChronoNanoseconds(parsed);
  }
  uint32_t bare = 0;
  throw BadValue(
      absl::StrCat("takes a time with its unit, such as 50us or 2ms, up to 24h, not '", text, "'",
                   absl::SimpleAtoi(text, &bare) ? ": did you mean " + text + "ms?" : ""));
}

// The units are tc's, but for "bps", which there means bytes and everywhere else bits.
double ParseRate(const std::string& text) {
  static const std::map<std::string, double> kUnits{{"kbit", 1e3}, {"mbit", 1e6}, {"gbit", 1e9}};
  const std::string word =
      absl::StrReplaceAll(absl::AsciiStrToLower(text), {{"/s", ""}, {"bps", "bit"}, {" ", ""}});
  const std::string digits = word.substr(0, word.find_first_not_of("0123456789."));
  const auto unit = kUnits.find(word.substr(digits.size()));
  double count = 0;
  if (unit != kUnits.end() && absl::SimpleAtod(digits, &count) && count * unit->second >= 1e3 &&
      count * unit->second <= 1e13) {
    return count * unit->second;
  }
  throw BadValue("takes a rate such as 100Mbit or 2.5Gbit, from 1kbit up, not '" + text + "'");
}

int ParseErrno(const std::string& text) {
  std::vector<std::string> names;
  const std::string word = absl::AsciiStrToLower(text);
  for (int error = 1; error <= EHWPOISON; ++error) {
    const char* name = strerrorname_np(error);
    if (name == nullptr || error == abi::kAskAgain) continue;
    names.push_back(absl::AsciiStrToLower(name));
    if (word == names.back() || word == absl::StrCat(error)) return error;
  }
  throw BadValue("does not take '" + text + "': the nearest is " +
                 absl::AsciiStrToUpper(config::Nearest(text, names)));
}

// A verb's extended form counts as the verb.
std::string ParseCall(const std::string& text) {
  std::vector<std::string> calls(kCommands.begin(), kCommands.end());
  calls.insert(calls.end(), abi::kFastCallNames.begin(), abi::kFastCallNames.end());
  std::string name(absl::StripSuffix(text, "_ex"));
  if (std::ranges::count(calls, name) != 0) return name;
  throw BadValue("does not take '" + text + "': the nearest is " + config::Nearest(text, calls));
}

uint32_t ParseQpNumber(const std::string& text) {
  uint32_t number = 0;
  const bool valid =
      text.starts_with("0x") ? absl::SimpleHexAtoi(text, &number) : absl::SimpleAtoi(text, &number);
  if (valid && number <= wire::kQpNumberMask) return number;
  throw BadValue("takes a QP number as `verbsctl res qp` shows it, not '" + text + "'");
}

wire::IpAddress ParseAddress(const std::string& text) {
  wire::IpAddress address;
  if (wire::Ipv4Bytes v4; inet_pton(AF_INET, text.c_str(), v4.data()) == 1) {
    return wire::IpAddress::FromV4(v4);
  }
  if (inet_pton(AF_INET6, text.c_str(), address.bytes.data()) == 1) return address;
  throw BadValue("takes an IPv4 or IPv6 address, not '" + text + "'");
}

ibv_event_type ParseEvent(const std::string& text) {
  constexpr std::array kEvents{IBV_EVENT_QP_FATAL, IBV_EVENT_CQ_ERR, IBV_EVENT_DEVICE_FATAL};
  return kEvents[ParseConstant(text, "ibv_event_",
                               std::array{"qp_fatal", "cq_err", "device_fatal"})];
}

verbs::Traffic ParseOpcode(const std::string& text) {
  static constexpr std::array kNames{"send", "write", "read", "atomic", "ack", "recv"};
  const std::string word = absl::StrReplaceAll(absl::AsciiStrToLower(text), {{"rdma_", ""}});
  return static_cast<verbs::Traffic>(ParseConstant(word, "ibv_wr_", kNames));
}

verbs::Direction ParseDirection(const std::string& text) {
  return static_cast<verbs::Direction>(config::ParseChoice(text, std::array{"out", "in"}));
}

ibv_wc_status ParseStatus(const std::string& text) {
  return static_cast<ibv_wc_status>(1 + ParseConstant(text, "ibv_wc_", kStatuses));
}

pid_t ParsePid(const std::string& text) {
  return static_cast<pid_t>(config::ParseNumber(text, 1, INT32_MAX));
}

void RequireDown(FaultSpec& /*spec*/, const std::string& text) {
  if (absl::AsciiStrToLower(text) == "down") return;
  throw BadValue(
      "takes only 'down': the port comes up when the fault ends, as with port=down,for=2s");
}

constexpr unsigned Bit(Kind kind) { return 1U << static_cast<unsigned>(kind); }
constexpr unsigned kAnyKind = ~0U;
constexpr unsigned kNetwork = Bit(Kind::kPackets) | Bit(Kind::kPartition);
constexpr unsigned kOfOneQp = ~(Bit(Kind::kCall) | Bit(Kind::kPortDown));

struct Word {
  const char* name;
  const char* example;         // It is null if the word takes no value.
  std::optional<Kind> effect;  // It is set if the word says what the fault does.
  unsigned goes_with;          // It has a Bit for each kind of fault that may have the word.
  void (*parse)(FaultSpec& spec, const std::string& value);
};

constexpr Word Effect(const char* name, const char* example, Kind kind,
                      decltype(Word::parse) parse) {
  return {name, example, kind, Bit(kind), parse};
}

template <auto Field, auto Parse>
void Set(FaultSpec& spec, const std::string& value) {
  spec.*Field = Parse(value);
}

template <uint64_t Least, uint64_t Most>
uint64_t ParseWithin(const std::string& text) {
  return config::ParseNumber(text, Least, Most);
}

using S = FaultSpec;
constexpr auto kWords = std::to_array<Word>({
    Effect("drop", "5%", Kind::kPackets, Set<&S::drop, ParseProbability>),
    Effect("delay", "2ms", Kind::kPackets, Set<&S::delay, ParseDuration>),
    Effect("jitter", "1ms", Kind::kPackets, Set<&S::jitter, ParseDuration>),
    Effect("reorder", "5%", Kind::kPackets, Set<&S::reorder, ParseProbability>),
    Effect("duplicate", "5%", Kind::kPackets, Set<&S::duplicate, ParseProbability>),
    Effect("corrupt", "5%", Kind::kPackets, Set<&S::corrupt, ParseProbability>),
    Effect("rate", "100Mbit", Kind::kPackets, Set<&S::bits_per_second, ParseRate>),
    Effect("ecn", "5%", Kind::kPackets, Set<&S::ecn, ParseProbability>),
    Effect("partition", nullptr, Kind::kPartition, [](S&, const std::string&) {}),
    Effect("port", "down", Kind::kPortDown, RequireDown),
    Effect("status", "retry_exc_err", Kind::kStatus, Set<&S::status, ParseStatus>),
    Effect("event", "qp_fatal", Kind::kEvent, Set<&S::event, ParseEvent>),
    Effect("call", "ibv_reg_mr", Kind::kCall, Set<&S::call, ParseCall>),
    {"errno", "ENOMEM", {}, Bit(Kind::kCall), Set<&S::error, ParseErrno>},
    {"user", "all", {}, kAnyKind, [](S& spec, const std::string& value) { spec.user = value; }},
    {"device", "roce_eth0", {}, kAnyKind, Set<&S::device, config::ParseDeviceName>},
    {"pid", "1234", {}, kAnyKind, Set<&S::pid, ParsePid>},
    {"qp", "0x1a2b", {}, kOfOneQp, Set<&S::qp, ParseQpNumber>},
    {"peer", "192.0.2.2", {}, kOfOneQp, Set<&S::peer, ParseAddress>},
    {"opcode", "write", {}, ~Bit(Kind::kCall), Set<&S::opcode, ParseOpcode>},
    {"direction", "out", {}, kNetwork, Set<&S::direction, ParseDirection>},
    {"nth", "3", {}, kAnyKind, Set<&S::nth, ParseWithin<1, UINT64_MAX>>},
    {"after", "2s", {}, kAnyKind, Set<&S::after, ParseDuration>},
    {"for", "2s", {}, kAnyKind, Set<&S::lasts, ParseDuration>},
    {"seed", "7", {}, kAnyKind, Set<&S::seed, ParseWithin<0, UINT64_MAX>>},
});

const Word& FindWord(const std::string& name) {
  const auto* found = std::ranges::find(kWords, absl::AsciiStrToLower(name),
                                        [](const Word& word) { return std::string(word.name); });
  if (found != kWords.end()) return *found;
  // Besides our own words, a guess considers those that netem and other tools have for them.
  std::map<std::string, std::string> meanings{
      {"loss", "drop"},   {"latency", "delay"}, {"bandwidth", "rate"},
      {"mark", "ecn"},    {"process", "pid"},   {"qpn", "qp"},
      {"error", "errno"}, {"duration", "for"},  {"count", "nth"}};
  for (const Word& word : kWords) meanings[word.name] = word.name;
  const auto candidates = std::views::keys(meanings);
  throw BadValue(absl::StrCat(
      "has the unknown word '", name, "': did you mean '",
      meanings.at(config::Nearest(name, {candidates.begin(), candidates.end()})), "'?"));
}

// Returns the word that an item such as "drop=5%" has.
const Word& ParseItem(absl::string_view item, FaultSpec& spec) {
  const std::pair<absl::string_view, absl::string_view> parts =
      absl::StrSplit(item, absl::MaxSplits('=', 1));
  const std::string name(absl::StripAsciiWhitespace(parts.first));
  const Word& word = FindWord(name);
  const std::string value(absl::StripAsciiWhitespace(parts.second));
  try {
    if (word.example == nullptr && !value.empty()) {
      throw BadValue("takes no value: aim it with peer=ADDRESS");
    }
    if (word.example != nullptr && value.empty()) {
      throw BadValue(absl::StrCat("needs a value, as in ", word.name, "=", word.example));
    }
    word.parse(spec, value);
  } catch (const BadValue& error) {
    throw BadValue(absl::StrCat("has a bad '", word.name, "', which ", error.what()));
  }
  return word;
}

void CheckCombination(const std::vector<const Word*>& words, FaultSpec& spec) {
  const auto effect =
      std::ranges::find_if(words, [](const Word* word) { return word->effect.has_value(); });
  if (effect == words.end()) {
    throw BadValue(
        "names no fault: give one such as drop=5%, delay=2ms or call=ibv_reg_mr,errno=ENOMEM");
  }
  spec.kind = (*effect)->effect.value_or(spec.kind);
  for (const Word* word : words) {
    if (std::ranges::count(words, word) > 1) {
      throw BadValue(absl::StrCat("has '", word->name, "' twice"));
    }
    if (word->goes_with & Bit(spec.kind)) continue;
    throw BadValue(absl::StrCat("has '", word->name, "', which does not go with '", (*effect)->name,
                                "'", word->effect ? ": give each a SPEC of its own" : ""));
  }
  if (spec.kind == Kind::kCall && spec.error == 0) {
    throw BadValue("has 'call' and no 'errno': add one such as errno=ENOMEM");
  }
  if (spec.kind == Kind::kPackets && spec.opcode == verbs::Traffic::kReceive) {
    throw BadValue(
        "has 'opcode=recv', which no packet has: did you mean opcode=send,direction=in?");
  }
  if (spec.kind != Kind::kPackets && spec.opcode == verbs::Traffic::kAck) {
    throw BadValue(
        "has 'opcode=ack', which no work request has: did you mean drop=100%,opcode=ack?");
  }
}

}  // namespace

FaultSpec ParseFaultSpec(const std::string& text) {
  if (text.size() > kLongestSpec) {
    throw BadValue(absl::StrCat("is longer than ", kLongestSpec, " bytes"));
  }
  if (std::ranges::any_of(text, absl::ascii_iscntrl)) throw BadValue("has a control character");
  FaultSpec spec;
  std::vector<const Word*> words;
  for (const absl::string_view item : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    words.push_back(&ParseItem(item, spec));
  }
  CheckCombination(words, spec);
  return spec;
}

}  // namespace verbsd::daemon

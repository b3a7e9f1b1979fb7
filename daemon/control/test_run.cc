#include "daemon/control/test_run.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>

namespace verbsd::daemon {
namespace {

// All of these fit in the socket, even if verbsctl reads none until the end.
constexpr uint64_t kShownOfEachKind = 10;

}  // namespace

TestRun::Member::Member(const Client& client, const Session& session, std::string name)
    : run_(client.run), session_(session), name_(std::move(name)) {
  if (run_) run_->members_.push_back(*this);
}

void TestRun::Member::Leave() {
  static constexpr auto kKinds =
      std::to_array<std::pair<const char*, const char*>>({{"pds", "PD"},
                                                          {"mrs", "MR"},
                                                          {"mws", "MW"},
                                                          {"ahs", "AH"},
                                                          {"channels", "completion channel"},
                                                          {"cqs", "CQ"},
                                                          {"srqs", "SRQ"},
                                                          {"qps", "QP"},
                                                          {"xrcds", "XRC domain"},
                                                          {"cm_ids", "CM ID"}});
  if (!is_linked()) return;
  unlink();
  ObjectCounts counts;
  session_.CountObjects(counts);
  std::vector<std::string> left;
  for (const auto& [key, name] : kKinds) {
    if (const uint64_t count = counts[key]) {
      left.push_back(absl::StrCat(count, " ", name, count == 1 ? "" : "s"));
    }
  }
  if (left.empty()) return;
  run_->OnFinding(abi::Finding::kNote, name_ + " left " + absl::StrJoin(left, ", "));
}

TestRun::TestRun(Client owner, const abi::RunOptions& options, UniqueFd findings)
    : owner_(std::move(owner)), options_(options), socket_(std::move(findings)) {}

bool TestRun::is_checked() const {
  return options_.checks != 0 || (owner_.run && owner_.run->is_checked());
}

bool TestRun::IsWithin(const TestRun& other) const {
  return this == &other || (owner_.run && owner_.run->IsWithin(other));
}

// The daemon may not have seen the processes hang up yet.
abi::RunResult TestRun::End() {
  while (!members_.empty()) members_.front().Leave();
  abi::RunResult result{.has_traffic = has_traffic_};
  for (const auto& count : std::span(findings_).first(static_cast<size_t>(abi::Finding::kNote))) {
    result.findings += count;
  }
  return result;
}

void TestRun::OnTraffic() {
  has_traffic_ = true;
  if (owner_.run) owner_.run->OnTraffic();
}

// The innermost run that checks decides, so a finding is shown once.
bool TestRun::OnFinding(abi::Finding finding, const std::string& text) {
  if (options_.checks == 0) return owner_.run && owner_.run->OnFinding(finding, text);
  const auto kind = static_cast<size_t>(finding);
  if (options_.ignored >> kind & 1) return false;
  const uint64_t count = ++findings_[kind];
  if (count > kShownOfEachKind + 1) return true;
  const std::string line =
      absl::StrCat("[", abi::kFindingNames[kind], "] ",
                   count > kShownOfEachKind ? "no more of these are shown" : text);
  send(socket_.get(), line.data(), line.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  return true;
}

class TestRuns::RunSession final : public Session {
 public:
  RunSession(TestRuns& all, uint64_t secret) : all_(all), secret_(secret) {}
  ~RunSession() override { all_.on_end_(*all_.runs_.extract(secret_).mapped()); }

  void Handle(Exchange& exchange) override {
    if (exchange.request.call != abi::Call::kEndRun) Refuse(EINVAL, "it is not for a run");
    exchange.Respond(all_.runs_.at(secret_)->End());
  }
  void CountObjects(ObjectCounts&) const override {}

 private:
  TestRuns& all_;
  const uint64_t secret_;
};

std::unique_ptr<Session> TestRuns::Start(const Client& client, Exchange& exchange) {
  constexpr int kDeepest = 16;
  const uint64_t secret = exchange.request.argument;
  const auto options = exchange.Read<abi::RunOptions>();
  if (secret == 0 || runs_.contains(secret)) Refuse(EEXIST, "another run has that number");
  int depth = 1;
  for (const TestRun* outer = client.run.get(); outer != nullptr;
       outer = outer->owner().run.get()) {
    if (++depth > kDeepest) Refuse(ELOOP, "runs may be nested only ", kDeepest, " deep");
  }
  std::array<int, 2> ends{};
  CheckCall(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "starting a run");
  UniqueFd ours(ends[0]), theirs(ends[1]);
  // Whatever the client sent would stay in the socket, with any descriptors that it carried.
  shutdown(ours.get(), SHUT_RD);
  runs_.emplace(secret, std::make_shared<TestRun>(client, options, std::move(ours)));
  exchange.owned_fds.push_back(std::move(theirs));
  return std::make_unique<RunSession>(*this, secret);
}

std::shared_ptr<TestRun> TestRuns::Find(uint64_t secret, const Client& client) const {
  const auto found = runs_.find(secret);
  return found != runs_.end() && found->second->owner().MaySee(client) ? found->second : nullptr;
}

std::pair<abi::Finding, std::string> ReadFinding(const Exchange& exchange) {
  if (exchange.request.argument >= abi::kFindingNames.size()) {
    Refuse(EINVAL, "there is no such finding");
  }
  std::string text(exchange.body.begin(), exchange.body.end());
  std::ranges::replace_if(text, absl::ascii_iscntrl, '?');
  return {static_cast<abi::Finding>(exchange.request.argument), text};
}

}  // namespace verbsd::daemon

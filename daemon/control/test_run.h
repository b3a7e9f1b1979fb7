#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string>

#include <absl/container/flat_hash_map.h>

#include "daemon/control/session.h"
#include "datapath/os/list.h"
#include "datapath/queues/context.h"

namespace verbsd::daemon {

// One `verbsctl run` with faults, the checker or a demand for traffic. Its processes find it by a
// secret number in their environment. A run within another belongs to that one too.
class TestRun final : public datapath::Witness {
 public:
  // A session of one of the run's processes, whose objects are listed if it leaves any.
  class Member : public ListHook<Member> {
   public:
    // `name` says whose the session is. The client need not be in a run.
    Member(const Client& client, const Session& session, std::string name);
    // Call this before the session destroys its objects. Only the first call counts.
    void Leave();

   private:
    std::shared_ptr<TestRun> run_;
    const Session& session_;
    std::string name_;
  };

  // `findings` is a socket, which gets a message for each finding that is to be shown.
  TestRun(Client owner, const abi::RunOptions& options, UniqueFd findings);

  const Client& owner() const { return owner_; }
  bool is_checked() const;
  bool IsWithin(const TestRun& other) const;
  abi::RunResult End();

  void OnTraffic() override;
  bool OnFinding(abi::Finding finding, const std::string& text) override;

 private:
  const Client owner_;
  const abi::RunOptions options_;
  const UniqueFd socket_;
  const Charge descriptors_ = owner_.ChargeFor(Resource::kDescriptors, 2);  // With the connection.
  List<Member> members_;
  std::atomic<bool> has_traffic_ = false;
  std::array<std::atomic<uint64_t>, abi::kFindingNames.size()> findings_{};
};

// The runs that are in progress, by their secret numbers.
class TestRuns {
 public:
  using OnEnd = std::function<void(const TestRun&)>;

  explicit TestRuns(OnEnd on_end) : on_end_(std::move(on_end)) {}

  // Serves abi::Call::kStartRun. The run lasts as long as the session.
  std::unique_ptr<Session> Start(const Client& client, Exchange& exchange);
  // Returns null unless there is such a run, and the client is of its user or one that it may see.
  std::shared_ptr<TestRun> Find(uint64_t secret, const Client& client) const;

 private:
  class RunSession;

  OnEnd on_end_;
  absl::flat_hash_map<uint64_t, std::shared_ptr<TestRun>> runs_;
};

// Reads the body of abi::Call::kReportFinding.
std::pair<abi::Finding, std::string> ReadFinding(const Exchange& exchange);

}  // namespace verbsd::daemon

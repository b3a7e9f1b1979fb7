#include <random>

#include <gmock/gmock.h>

#include "daemon/diagnosis/size_search.h"
#include "datapath/incident/drop_runs.h"

namespace verbsd::datapath {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

class Incidents : public testing::Test {
 protected:
  static Incident Failure(pid_t pid, uid_t uid = 1000, const std::string& subject = "QP 0x1") {
    return {.kind = Incident::Kind::kQp,
            .cause = Cause::kNoDaemon,
            .process = Process{pid, uid, absl::StrCat("pid ", pid)},
            .peer = wire::IpAddress::FromV4({192, 0, 2, 2}),
            .subject = subject};
  }

  Time now{24h};
  std::vector<std::string> lines;
  int warnings = 0;
  IncidentLog log{[this](Severity severity, const std::string& line) {
    lines.push_back(line);
    if (severity == Severity::kWarning) ++warnings;
  }};
};

TEST_F(Incidents, TheFirstIsLoggedAtOnceAndItsRepeatsAreSummedUp) {
  for (int qp = 0; qp < 1000; ++qp) log.File(now, Failure(7, 1000, absl::StrCat("QP ", qp)));
  ASSERT_EQ(lines.size(), 1);
  EXPECT_THAT(lines[0], testing::MatchesRegex("pid 7: QP 0: .* has 192.0.2.2.*\\[no-daemon]"));
  log.Flush(now + IncidentLog::kTimePerLine);
  ASSERT_EQ(lines.size(), 2);
  EXPECT_THAT(lines[1], testing::AllOf(HasSubstr("QP 999"), HasSubstr("the last of 999 like it")));
  ASSERT_EQ(log.Warnings().size(), 1);
  EXPECT_EQ(log.Warnings()[0].count, 1000);
}

TEST_F(Incidents, ADayOfFloodIsBoundedAndAccountedFor) {
  constexpr int kSeconds = 24 * 3600;
  for (int second = 0; second < kSeconds; second += 4, now += 4s) {
    log.File(now, Failure(second));
    if (second % 20 == 0) log.Flush(now);
  }
  EXPECT_LE(lines.size(), IncidentLog::kBurstOfLines + kSeconds * 1s / IncidentLog::kTimePerLine);
  EXPECT_EQ(log.Warnings().size(), IncidentLog::kEntriesPerLedger);

  log.Flush(kNever);
  int accounted = 0;
  for (const std::string& line : lines) accounted += line.starts_with("pid") ? 1 : std::stoi(line);
  EXPECT_EQ(accounted, kSeconds / 4);
}

TEST_F(Incidents, AFloodHidesNoOtherUserAndNoOtherKind) {
  for (pid_t pid = 1; pid < 500; ++pid) log.File(now, Failure(pid));
  EXPECT_EQ(lines.size(), IncidentLog::kBurstOfLines);
  Incident stall = Failure(501);
  stall.kind = Incident::Kind::kStall;
  for (const Incident& other : {Failure(500, 1001), stall}) {
    log.File(now, other);
    EXPECT_THAT(lines.back(), HasSubstr(other.process->name));
  }
}

TEST_F(Incidents, AFloodOfInformationIsNoWarningAndErasesNone) {
  log.File(now, Failure(1));
  for (pid_t pid = 2; pid < 500; ++pid) {
    Incident harmless = Failure(pid);
    harmless.severity = Severity::kInfo;
    log.File(now, harmless);
  }
  EXPECT_EQ(log.Warnings().size(), 1);
  log.Flush(kNever);
  EXPECT_EQ(warnings, 1);
}

TEST_F(Incidents, OldOnesAreForgottenButStayCounted) {
  log.File(now, Failure(7));
  log.Flush(now + IncidentLog::kMemory + 1s);
  EXPECT_THAT(log.Warnings(), testing::IsEmpty());
  EXPECT_EQ(log.warning_count(Incident::Kind::kQp), 1);
}

TEST(DroppedPackets, LeftoversAreNoWarningAndManySendersShareARun) {
  EventLoop loop;
  IncidentDesk desk{"test", loop, nullptr};
  {
    DropRuns runs(loop, desk);
    runs.Add({wire::IpAddress::FromV4({192, 0, 2, 1}), PortCounter::kDropUnknownQp}, 50);
    for (uint8_t host = 0; host < 200; ++host) {
      runs.Add({wire::IpAddress::FromV4({198, 51, 100, host}), PortCounter::kDropBadIcrc}, 1);
    }
  }
  const std::vector<IncidentLog::Entry> warnings = desk.log().Warnings();
  ASSERT_EQ(warnings.size(), 16);
  for (const IncidentLog::Entry& each : warnings) EXPECT_EQ(each.incident.event, "drop_bad_icrc");
  EXPECT_EQ(std::ranges::count(warnings, "dropped 185 packets from other senders",
                               [](const auto& each) { return each.incident.subject; }),
            1);
}

// The host answers as Linux does: six datagrams at first, and then one in each round.
daemon::PathSizes SearchPath(uint32_t wanted, uint32_t path_mtu, auto is_lost) {
  daemon::SizeSearch search(wanted, /*exact=*/true);
  int tokens = 5;
  for (std::vector<uint32_t> sizes; !(sizes = search.NextRound()).empty();) {
    tokens = std::min(tokens + 1, 6);
    for (const uint32_t size : sizes) {
      if (size > path_mtu || is_lost() || tokens == 0) continue;
      --tokens;
      search.OnArrived(size);
    }
  }
  return search.result();
}

TEST(SizeSearch, FindsEveryPathMtuExactly) {
  for (uint32_t mtu = 576; mtu <= 9000; mtu += 13) {
    const daemon::PathSizes sizes = SearchPath(9000, mtu, [] { return false; });
    ASSERT_EQ(sizes.longest_passed, mtu);
    ASSERT_EQ(sizes.shortest_lost, mtu == 9000 ? 0 : mtu + 1);
  }
}

TEST(SizeSearch, DoesNotTakeLossOrSilenceForASmallMtu) {
  std::minstd_rand random(1);
  for (int trial = 0; trial < 300; ++trial) {
    ASSERT_EQ(SearchPath(1500, 9000, [&] { return random() % 10 == 0; }).shortest_lost, 0);
  }
  EXPECT_EQ(SearchPath(1500, 9000, [] { return true; }).shortest_lost, 0);
}

}  // namespace
}  // namespace verbsd::datapath

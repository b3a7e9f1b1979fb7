#include "daemon/observe/report.h"
#include "datapath/os/shared_file.h"

namespace verbsd::daemon {
namespace {

// A report that verbsctl is reading.
class ReportSession final : public Session {
 public:
  // An operator is not charged, and so can always see who has used up a limit.
  ReportSession(const std::string& report, const Client& reader, Exchange& exchange)
      : memory_(reader.ChargeFor(Resource::kObjectMemory,
                                 reader.is_operator() ? 0 : std::ssize(report))),
        descriptor_(reader.ChargeFor(Resource::kDescriptors, reader.is_operator() ? 0 : 1)),
        file_("verbsd-report", report.size(), kDoing) {
    for (std::string_view rest = report; !rest.empty();) {
      const auto offset = static_cast<off_t>(report.size() - rest.size());
      rest.remove_prefix(CheckCall(pwrite(file_.fd(), rest.data(), rest.size(), offset), kDoing));
    }
    exchange.borrowed_fds.push_back(file_.fd());
  }

  void Handle(Exchange&) override { Refuse(EINVAL, "a report takes no requests"); }
  void CountObjects(ObjectCounts&) const override {}
  void OnDaemonStopping() override { file_.LeaveToClient(); }

 private:
  static constexpr const char* kDoing = "writing a report";

  Charge memory_, descriptor_;
  SharedFile file_;
};

}  // namespace

std::unique_ptr<Session> SendReport(const std::string& report, const Client& reader,
                                    Exchange& exchange) {
  return std::make_unique<ReportSession>(report, reader, exchange);
}

}  // namespace verbsd::daemon

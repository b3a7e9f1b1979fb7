#include "datapath/stream/tcp_team.h"

#include "datapath/worker/pause_all.h"

namespace verbsd::datapath {
namespace {

constexpr size_t kHome = TcpSteering::kHome;
constexpr size_t kBacklog = 1024;

}  // namespace

// Until it has a QP, each call comes from the control thread and pauses the home worker.
class TcpTeam::TcpStream final : public Stream, private tcp::Observer {
 public:
  TcpStream(TcpTeam& team, UniqueFd reservation)
      : team_(team), reservation_(std::move(reservation)) {}
  ~TcpStream() override {
    if (socket_ != nullptr) Use([this] { socket_.reset(); });
  }

  // With every worker paused.
  void Start(std::unique_ptr<tcp::Socket> socket) {
    socket_ = std::move(socket);
    socket_->set_observer(this);
    team_.steering_.connections[socket_->connection().ends()] = kHome;
  }

  size_t Read(MutableBytes out) override {
    return Use([&] { return socket_->Read(out); });
  }
  size_t Write(Bytes bytes) override {
    return Use([&] { return socket_->Write(bytes); });
  }
  void Shutdown() override {
    Use([&] { socket_->Shutdown(); });
  }
  void Abort() override {
    Use([&] { socket_->Abort(); });
  }
  int error() const override {
    return Use([&] { return socket_->error(); });
  }
  size_t segment_size() const override {
    return Use([&] { return socket_->segment_size(); });
  }
  Condition condition() const override { return socket_->condition(); }
  bool keeps_records() const override { return true; }

  int startup_fd() const override { return ready_.get(); }

  void HandTo(Qp& qp) override {
    const Worker& worker = qp.context().worker();
    const PauseAll pause(team_.workers_, &worker);
    qp_ = &qp;
    ready_ = {};
    if (team_.stack(worker.index()).Adopt(*socket_)) {
      team_.steering_.connections[socket_->connection().ends()] = worker.index();
    }
  }

 private:
  template <typename Call>
  std::invoke_result_t<Call> Use(Call call) const {
    if (qp_ != nullptr) return call();
    const Worker::Pause pause(team_.home());
    return call();
  }

  void OnReady() override {
    if (qp_ != nullptr) return qp_->OnStreamNews();
    eventfd_write(ready_.get(), 1);
  }

  TcpTeam& team_;
  UniqueFd reservation_;
  UniqueFd ready_ = MakeEventFd();
  Qp* qp_ = nullptr;
  std::unique_ptr<tcp::Socket> socket_;
};

TcpTeam::TcpTeam(const Worker::Team& workers, const TcpPort::Spec& spec) : workers_(workers) {
  const PauseAll pause(workers_);
  for (const auto& worker : workers_) {
    ports_.push_back(std::make_unique<TcpPort>(*worker, spec, steering_, ended_.get()));
  }
}

TcpTeam::~TcpTeam() {
  const PauseAll pause(workers_);
  ports_.clear();
}

std::unique_ptr<Stream> TcpTeam::Connect(const tcp::Endpoints& ends, uint8_t traffic_class,
                                         UniqueFd reservation) {
  if (steering_.connections.contains(ends)) return nullptr;
  auto stream = std::make_unique<TcpStream>(*this, std::move(reservation));
  const PauseAll pause(workers_);
  auto socket = stack(kHome).Connect(home().now(), ends, traffic_class);
  if (socket == nullptr) return nullptr;
  stream->Start(std::move(socket));
  return stream;
}

void TcpTeam::ForgetEnded() {
  const PauseAll pause(workers_);
  for (const auto& port : ports_) {
    for (const tcp::Endpoints& ends : port->TakeEnded()) {
      // It may only have moved, or have been opened again.
      const auto found = steering_.connections.find(ends);
      if (found != steering_.connections.end() && !stack(found->second).HasConnection(ends)) {
        steering_.connections.erase(found);
      }
    }
  }
}

TcpTeam::Listener::Listener(TcpTeam& team, const wire::IpAddress& address, uint16_t port,
                            uint8_t traffic_class)
    : team_(team), port_(port), traffic_class_(traffic_class) {
  const PauseAll pause(team_.workers_);
  listener_ = team_.stack(kHome).Listen(address, port, kBacklog);
  if (listener_ == nullptr) {
    throw std::system_error(EADDRINUSE, std::generic_category(), "listening on a DPDK port");
  }
  listener_->set_observer(this);
  ++team_.steering_.listened[port_];
}

TcpTeam::Listener::~Listener() {
  const PauseAll pause(team_.workers_);
  listener_.reset();
  if (--team_.steering_.listened[port_] == 0) team_.steering_.listened.erase(port_);
}

std::optional<TcpTeam::Listener::Accepted> TcpTeam::Listener::Accept() {
  auto stream = std::make_unique<TcpStream>(team_, UniqueFd());
  const PauseAll pause(team_.workers_);
  std::unique_ptr<tcp::Socket> socket = listener_->Accept();
  if (socket == nullptr) return std::nullopt;
  OnReady();  // There may be another.
  socket->set_traffic_class(traffic_class_);
  const tcp::Endpoints ends = socket->connection().ends();
  stream->Start(std::move(socket));
  return Accepted{std::move(stream), ends};
}

}  // namespace verbsd::datapath

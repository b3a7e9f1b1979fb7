#include "daemon/observe/capture_session.h"

#include <fcntl.h>

namespace verbsd::daemon {

using datapath::CaptureRing;
using datapath::Worker;

CaptureSession::CaptureSession(datapath::Workers& workers, const Peer& peer, Exchange& exchange)
    : workers_(workers), charge_(peer.Take(Resource::kCaptures)) {
  auto filter = exchange.Read<datapath::CaptureFilter>();
  if (!peer.is_operator()) filter.uid = peer.uid;

  // Sealed, or the reader could make a worker fault by truncating it.
  const std::string doing = "creating a capture";
  const size_t size = workers.size() * sizeof(CaptureRing);
  UniqueFd file(CheckCall(memfd_create("verbsd-capture", MFD_CLOEXEC | MFD_ALLOW_SEALING), doing));
  CheckCall(ftruncate(file.get(), static_cast<off_t>(size)), doing);
  CheckCall(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), doing);
  mapping_ = Mapping(file.get(), size);
  rings_ = {reinterpret_cast<CaptureRing*>(mapping_.bytes().data()), workers.size()};
  exchange.given.push_back(std::move(file));

  for (Worker& worker : workers_) {
    const datapath::Pause pause(worker);
    pause->capture.Add(rings_[worker.index()], filter);
  }
}

CaptureSession::~CaptureSession() {
  for (Worker& worker : workers_) {
    const datapath::Pause pause(worker);
    pause->capture.Remove(rings_[worker.index()]);
  }
}

}  // namespace verbsd::daemon

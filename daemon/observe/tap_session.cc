#include "daemon/observe/tap_session.h"

#include <fcntl.h>

namespace verbsd::daemon {

using datapath::TapRing;
using datapath::Worker;

TapSession::TapSession(datapath::Workers& workers, const Peer& peer, Exchange& exchange)
    : workers_(workers), charge_(peer.Take(Resource::kTaps)) {
  auto filter = exchange.Read<datapath::TapFilter>();
  if (!peer.is_operator()) filter.uid = peer.uid;

  // Sealed, or the reader could make a worker fault by truncating it.
  const std::string doing = "creating a tap";
  const size_t size = workers.size() * sizeof(TapRing);
  UniqueFd file(CheckCall(memfd_create("verbsd-tap", MFD_CLOEXEC | MFD_ALLOW_SEALING), doing));
  CheckCall(ftruncate(file.get(), static_cast<off_t>(size)), doing);
  CheckCall(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), doing);
  mapping_ = Mapping(file.get(), size);
  rings_ = {reinterpret_cast<TapRing*>(mapping_.bytes().data()), workers.size()};
  exchange.given.push_back(std::move(file));

  for (Worker& worker : workers_) {
    const datapath::Pause pause(worker);
    pause->tap.Add(rings_[worker.index()], filter);
  }
}

TapSession::~TapSession() {
  for (Worker& worker : workers_) {
    const datapath::Pause pause(worker);
    pause->tap.Remove(rings_[worker.index()]);
  }
}

}  // namespace verbsd::daemon

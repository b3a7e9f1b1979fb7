// This library is preloaded into rping 44. It changes no call, and only forces a race that can come
// by chance: the event thread is between two calls while the main thread closes its channel.

#include <rdma/rdma_cma.h>
#include <unistd.h>

#include <atomic>

#include "tests/harness/interpose.h"

namespace {

// Until rping has connected, the only id and channel that are destroyed are librdmacm's own.
std::atomic<bool> connected = false;
std::atomic<bool> disconnected = false;
std::atomic<bool> closed = false;

void Await(const std::atomic<bool>& flag) {
  while (!flag) usleep(1000);
}

}  // namespace

int rdma_ack_cm_event(rdma_cm_event* event) {
  if (event->event == RDMA_CM_EVENT_ESTABLISHED) connected = true;
  const bool is_last = event->event == RDMA_CM_EVENT_DISCONNECTED;
  const int result = Next(rdma_ack_cm_event, "rdma_ack_cm_event")(event);
  if (is_last) {
    disconnected = true;
    Await(closed);
  }
  return result;
}

int rdma_destroy_id(rdma_cm_id* id) {
  if (connected) Await(disconnected);
  return Next(rdma_destroy_id, "rdma_destroy_id")(id);
}

void rdma_destroy_event_channel(rdma_event_channel* channel) {
  Next(rdma_destroy_event_channel, "rdma_destroy_event_channel")(channel);
  if (!connected) return;
  closed = true;
  // This leaves time for the event thread to end the process.
  sleep(30);
}

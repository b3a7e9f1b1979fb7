#include "datapath/dpdk.h"

#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_mbuf.h>
#include <sched.h>

#include <stdexcept>
#include <string>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "datapath/scheduling.h"

namespace verbsd::datapath {
namespace {

constexpr unsigned kBuffersPerWorker = 3072;
constexpr unsigned kMegabytesPerWorker = 24;
constexpr unsigned kCachedBuffers = 128;

rte_mempool* Start(unsigned workers) {
  // Without --lcores, DPDK pins this thread, and so every later one, to CPU 0.
  std::vector<std::string> words{
      "verbsd",
      "--no-huge",
      "--no-pci",
      "--no-shconf",
      "--no-telemetry",
      "--log-level=*:critical",
      absl::StrCat("-m", 16 + kMegabytesPerWorker * workers),
      absl::StrCat("--lcores=0@(", absl::StrJoin(AllowedCpus(), ","), ")")};
  std::vector<char*> argv;
  argv.reserve(words.size());
  for (std::string& word : words) argv.push_back(word.data());
  if (rte_eal_init(static_cast<int>(argv.size()), argv.data()) < 0) {
    throw std::runtime_error(absl::StrCat("cannot start DPDK: ", rte_strerror(rte_errno)));
  }

  rte_mempool* pool =
      rte_pktmbuf_pool_create("packets", kBuffersPerWorker * workers, kCachedBuffers, 0,
                              RTE_PKTMBUF_HEADROOM + Dpdk::kFrameRoom, SOCKET_ID_ANY);
  if (pool == nullptr) {
    throw std::runtime_error(absl::StrCat("cannot make packet buffers: ", rte_strerror(rte_errno)));
  }
  return pool;
}

}  // namespace

Dpdk::Dpdk(const Options& options) : pool_(Start(options.workers)) {}

Dpdk::~Dpdk() {
  rte_mempool_free(pool_);
  rte_eal_cleanup();
}

}  // namespace verbsd::datapath

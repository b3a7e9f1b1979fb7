#include "daemon/cm/route.h"

#include <infiniband/sa.h>

#include "daemon/cm/ucma_abi.h"
#include "protocol/failure.h"
#include "protocol/roce/cm/messages.h"

namespace verbsd::daemon {
namespace {

// A path record's MTU, rate and packet lifetime each follow a selector of two bits.
constexpr uint8_t kSelectExactly = 2;
constexpr uint8_t kSelectedValue = 0x3f;
constexpr uint32_t kPrimaryPath =
    IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;

uint8_t Exactly(unsigned value) { return static_cast<uint8_t>(kSelectExactly << 6 | value); }

// The ACK timeout is twice the packet lifetime (IBTA 12.7.34).
uint8_t LifetimeOf(const roce::cm::Path& path) {
  return static_cast<uint8_t>(std::max(path.ack_timeout - 1, 0));
}

uint64_t ServiceIdOf(uint16_t space, const std::optional<SocketAddress>& address) {
  return uint64_t{space} << 16 | (address ? address->port : 0);
}

// Returns the address's size.
uint16_t StoreAddress(const std::optional<SocketAddress>& address, __kernel_sockaddr_storage& out) {
  if (!address) return 0;
  const sockaddr_in6 any = address->ToSockaddr();
  std::memcpy(&out, &any, sizeof any);
  return address->ip.is_v4() ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
}

void NameDevice(const Device& device, auto& response) {
  response.node_guid = std::bit_cast<uint64_t>(device.guid());
  response.ibdev_index = device.index();
  response.port_num = verbs::kPortNumber;
}

}  // namespace

rdma_ucm_query_route_resp CmRoute::Whole() const {
  rdma_ucm_query_route_resp response{};
  if (source) response.src_addr = source->ToSockaddr();
  if (destination) response.dst_addr = destination->ToSockaddr();
  if (device == nullptr) return response;
  NameDevice(*device, response);
  response.num_paths = has_path_record;
  response.ib_route[0] = {.flow_label = htonl(path.flow.flow_label),
                          .reversible = 1,
                          .mtu = path.mtu,
                          .pkey = wire::kDefaultPkey,
                          .hop_limit = path.flow.hop_limit,
                          .traffic_class = path.flow.traffic_class,
                          .numb_path = 1,
                          .mtu_selector = kSelectExactly,
                          .rate_selector = kSelectExactly,
                          .rate = IBV_RATE_MAX,
                          .packet_life_time_selector = kSelectExactly,
                          .packet_life_time = LifetimeOf(path)};
  std::ranges::copy(path.flow.source.bytes, response.ib_route[0].sgid);
  std::ranges::copy(path.flow.destination.bytes, response.ib_route[0].dgid);
  return response;
}

rdma_ucm_query_addr_resp CmRoute::Addresses() const {
  rdma_ucm_query_addr_resp response{};
  response.src_size = StoreAddress(source, response.src_addr);
  response.dst_size = StoreAddress(destination, response.dst_addr);
  if (device == nullptr) return response;
  NameDevice(*device, response);
  response.pkey = wire::kDefaultPkey;
  return response;
}

rdma_ucm_query_addr_resp CmRoute::Gids() const {
  rdma_ucm_query_addr_resp response = Addresses();
  const ucma::IbAddress from{
      .pkey = response.pkey, .gid = path.flow.source, .service_id = ServiceIdOf(space, source)};
  const ucma::IbAddress to{.pkey = response.pkey,
                           .gid = path.flow.destination,
                           .service_id = ServiceIdOf(space, destination)};
  response.src_size = response.dst_size = sizeof from;
  std::memcpy(&response.src_addr, &from, sizeof from);
  std::memcpy(&response.dst_addr, &to, sizeof to);
  return response;
}

std::vector<uint8_t> CmRoute::PathRecords() const {
  std::vector<uint8_t> response;
  // This is rdma_ucm_query_path_resp, up to its array.
  Append(response, AsBytes(std::array<uint32_t, 2>{has_path_record}));
  if (!has_path_record) return response;
  constexpr uint8_t kOneReversiblePath = 0x81;
  const ibv_path_data data{
      .flags = kPrimaryPath,
      .path = {.service_id = htobe64(ServiceIdOf(space, destination)),
               .dgid = std::bit_cast<ibv_gid>(path.flow.destination),
               .sgid = std::bit_cast<ibv_gid>(path.flow.source),
               .flowlabel_hoplimit = htonl(path.flow.flow_label << 8 | path.flow.hop_limit),
               .tclass = path.flow.traffic_class,
               .reversible_numpath = kOneReversiblePath,
               .pkey = wire::kDefaultPkey,
               .mtu = Exactly(path.mtu),
               .rate = Exactly(IBV_RATE_MAX),
               .packetlifetime = Exactly(LifetimeOf(path))}};
  Append(response, AsBytes(data));
  return response;
}

roce::cm::Path ApplyPathRecords(roce::cm::Path path, Bytes records) {
  if (records.size() % sizeof(ibv_path_data) != 0) Refuse(EINVAL, "a path record is truncated");
  while (!records.empty()) {
    const auto [flags, reserved, record] = Take<ibv_path_data>(records);
    if (flags != kPrimaryPath) continue;
    const int mtu = record.mtu & kSelectedValue;
    if (mtu < IBV_MTU_256 || mtu > path.mtu) Refuse(EINVAL, "the port cannot carry that path MTU");
    path.mtu = static_cast<ibv_mtu>(mtu);
    const uint32_t label_and_limit = ntohl(record.flowlabel_hoplimit);
    path.flow.flow_label = label_and_limit >> 8 & 0xfffff;
    path.flow.source_port = wire::EntropyPort(path.flow.flow_label);
    // As in an address vector, a hop limit of 0 or 1 means that none was chosen.
    if (const auto hops = static_cast<uint8_t>(label_and_limit); hops > 1)
      path.flow.hop_limit = hops;
    path.flow.traffic_class = record.tclass;
    path.ack_timeout = static_cast<uint8_t>(
        std::min((record.packetlifetime & kSelectedValue) + 1U, roce::cm::kMaxTimeout));
    return path;
  }
  Refuse(EINVAL, "no record is of a primary path for both directions");
}

}  // namespace verbsd::daemon

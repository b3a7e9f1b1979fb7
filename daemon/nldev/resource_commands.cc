#include "daemon/nldev/session.h"

// The commands behind `rdma resource`. They translate the rows that `verbsctl res` shows.
namespace verbsd::daemon::nldev {
namespace {

struct ResourceKind {
  const char* name;
  rdma_nldev_command command;
  rdma_nldev_attr table, entry;
  std::vector<Row> Listing::*rows;
};

constexpr auto kResourceKinds = std::to_array<ResourceKind>({
    {"pd", RDMA_NLDEV_CMD_RES_PD_GET, RDMA_NLDEV_ATTR_RES_PD, RDMA_NLDEV_ATTR_RES_PD_ENTRY,
     &Listing::pds},
    {"cq", RDMA_NLDEV_CMD_RES_CQ_GET, RDMA_NLDEV_ATTR_RES_CQ, RDMA_NLDEV_ATTR_RES_CQ_ENTRY,
     &Listing::cqs},
    {"qp", RDMA_NLDEV_CMD_RES_QP_GET, RDMA_NLDEV_ATTR_RES_QP, RDMA_NLDEV_ATTR_RES_QP_ENTRY,
     &Listing::qps},
    {"cm_id", RDMA_NLDEV_CMD_RES_CM_ID_GET, RDMA_NLDEV_ATTR_RES_CM_ID,
     RDMA_NLDEV_ATTR_RES_CM_ID_ENTRY, &Listing::cm_ids},
    {"mr", RDMA_NLDEV_CMD_RES_MR_GET, RDMA_NLDEV_ATTR_RES_MR, RDMA_NLDEV_ATTR_RES_MR_ENTRY,
     &Listing::mrs},
    {"ctx", RDMA_NLDEV_CMD_RES_CTX_GET, RDMA_NLDEV_ATTR_RES_CTX, RDMA_NLDEV_ATTR_RES_CTX_ENTRY,
     &Listing::contexts},
    {"srq", RDMA_NLDEV_CMD_RES_SRQ_GET, RDMA_NLDEV_ATTR_RES_SRQ, RDMA_NLDEV_ATTR_RES_SRQ_ENTRY,
     &Listing::srqs},
});

struct ResourceField {
  std::string_view name;
  rdma_nldev_attr attribute;
  size_t size = sizeof(uint32_t);
};

constexpr auto kResourceFields = std::to_array<ResourceField>({
    {"pid", RDMA_NLDEV_ATTR_RES_PID},
    {"pdn", RDMA_NLDEV_ATTR_RES_PDN},
    {"cqn", RDMA_NLDEV_ATTR_RES_CQN},
    {"mrn", RDMA_NLDEV_ATTR_RES_MRN},
    {"ctxn", RDMA_NLDEV_ATTR_RES_CTXN},
    {"srqn", RDMA_NLDEV_ATTR_RES_SRQN},
    {"cm_idn", RDMA_NLDEV_ATTR_RES_CM_IDN},
    {"lqpn", RDMA_NLDEV_ATTR_RES_LQPN},
    {"rqpn", RDMA_NLDEV_ATTR_RES_RQPN},
    {"sq_psn", RDMA_NLDEV_ATTR_RES_SQ_PSN},
    {"rq_psn", RDMA_NLDEV_ATTR_RES_RQ_PSN},
    {"cqe", RDMA_NLDEV_ATTR_RES_CQE},
    {"ps", RDMA_NLDEV_ATTR_RES_PS},
    {"type", RDMA_NLDEV_ATTR_RES_TYPE, sizeof(uint8_t)},
    {"state", RDMA_NLDEV_ATTR_RES_STATE, sizeof(uint8_t)},
    {"users", RDMA_NLDEV_ATTR_RES_USECNT, sizeof(uint64_t)},
    {"mrlen", RDMA_NLDEV_ATTR_RES_MRLEN, sizeof(uint64_t)},
    {"src_addr", RDMA_NLDEV_ATTR_RES_SRC_ADDR},
    {"dst_addr", RDMA_NLDEV_ATTR_RES_DST_ADDR},
});

void PutField(Message& answer, const ResourceField& field, const FieldValue& value) {
  const auto put_number = [&](uint64_t number) {
    if (field.size == sizeof(uint8_t)) {
      answer.Put(field.attribute, static_cast<uint8_t>(number));
    } else if (field.size == sizeof(uint32_t)) {
      answer.Put(field.attribute, static_cast<uint32_t>(number));
    } else {
      answer.Put(field.attribute, number);
    }
  };
  if (const auto* number = std::get_if<uint64_t>(&value)) put_number(*number);
  if (const auto* constant = std::get_if<Constant>(&value)) put_number(constant->in_linux);
  if (const auto* address = std::get_if<SocketAddress>(&value)) {
    sockaddr_storage storage{};
    const sockaddr_in6 any = address->ToSockaddr();
    std::memcpy(&storage, &any, sizeof any);
    answer.Put(field.attribute, storage);
  }
}

void PutRow(Message& answer, const Row& row) {
  for (const auto& [name, value] : row) {
    const auto* field = std::ranges::find(kResourceFields, name, &ResourceField::name);
    if (field != kResourceFields.end()) PutField(answer, *field, value);
  }
}

// A CM ID that has no device, such as a wildcard listener, is shown on all.
bool IsOn(const Row& row, const Device& device) {
  const auto field = std::ranges::find(row, std::string_view("device"), &Row::value_type::first);
  const auto& name = std::get<std::string>(field->second);
  return name.empty() || name == device.name();
}

}  // namespace

void NetlinkSession::GetResourceSummary(const Request& request) {
  const Listing listing = list_();
  ForEachDevice(request, [&](const Device& device) {
    Message answer = AnswerAbout(request, device);
    answer.Nest(RDMA_NLDEV_ATTR_RES_SUMMARY, [&] {
      for (const ResourceKind& kind : kResourceKinds) {
        const uint64_t count = std::ranges::count_if(
            listing.*kind.rows, [&](const Row& row) { return IsOn(row, device); });
        answer.Nest(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY, [&] {
          answer.Put(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_NAME, std::string(kind.name));
          answer.Put(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_CURR, count);
        });
      }
    });
    Queue(answer);
  });
}

// If its request for one object is refused, iproute2 asks for all and selects that one itself.
void NetlinkSession::GetResources(const Request& request) {
  const auto command = static_cast<unsigned>(RDMA_NL_GET_OP(request.header().nlmsg_type));
  const auto* kind = std::ranges::find(kResourceKinds, command, &ResourceKind::command);
  if (kind == kResourceKinds.end() || !request.is_dump())
    Refuse(EOPNOTSUPP, "verbsd does not serve command ", command);
  const Device& device = DeviceOf(request);
  const Listing listing = list_();
  for (const Row& row : listing.*kind->rows) {
    if (!IsOn(row, device)) continue;
    Message answer = AnswerAbout(request, device);
    answer.Nest(kind->table, [&] {
      answer.Nest(kind->entry, [&] {
        answer.Put(RDMA_NLDEV_ATTR_PORT_INDEX, uint32_t{verbs::kPortNumber});
        PutRow(answer, row);
      });
    });
    Queue(answer);
  }
}

}  // namespace verbsd::daemon::nldev

#include "datapath/link/xdp/xdp_program.h"

#include <bpf/bpf.h>
#include <netinet/in.h>

#include "datapath/link/drop_in.h"
#include "protocol/verbs/limits.h"
#include "protocol/wire/udp_ip.h"

namespace verbsd::datapath {
namespace {

// A minimal eBPF assembler, so that building verbsd needs no BPF compiler.
class Assembler {
 public:
  enum Register : uint8_t { kR0, kR1, kR2, kR3, kR4, kR6 = 6, kStack = 10 };
  using Label = std::vector<size_t>;  // The positions of the jumps to it, which all go forward.

  void Set(Register to, int value) { Emit(BPF_ALU64 | BPF_MOV | BPF_K, to, kR0, 0, value); }
  void Copy(Register to, Register from) { Emit(BPF_ALU64 | BPF_MOV | BPF_X, to, from, 0, 0); }
  void Add(Register to, int value) { Emit(BPF_ALU64 | BPF_ADD, to, kR0, 0, value); }
  void Load(int size, Register to, Register base, int offset) {
    Emit(BPF_LDX | BPF_MEM | size, to, base, offset, 0);
  }
  void Store(int size, Register base, int offset, Register from) {
    Emit(BPF_STX | BPF_MEM | size, base, from, offset, 0);
  }
  void StoreValue(int size, Register base, int offset, uint32_t value) {
    Emit(BPF_ST | BPF_MEM | size, base, kR0, offset, static_cast<int>(value));
  }
  void SetMap(Register to, int fd) {
    Emit(BPF_LD | BPF_DW, to, BPF_PSEUDO_MAP_FD, 0, fd);
    Emit(0, kR0, kR0, 0, 0);
  }
  void Call(bpf_func_id helper) { Emit(BPF_JMP | BPF_CALL, kR0, kR0, 0, helper); }
  void Return() { Emit(BPF_JMP | BPF_EXIT, kR0, kR0, 0, 0); }

  void JumpIf(Register left, int test, int value, Label& to) {
    to.push_back(code_.size());
    Emit(BPF_JMP | test | BPF_K, left, kR0, 0, value);
  }
  void JumpIfAbove(Register left, Register right, Label& to) {
    to.push_back(code_.size());
    Emit(BPF_JMP | BPF_JGT | BPF_X, left, right, 0, 0);
  }
  void Jump(Label& to) { JumpIf(kR0, BPF_JA, 0, to); }
  void Place(const Label& label) {
    for (const size_t jump : label) code_[jump].off = static_cast<int16_t>(code_.size() - jump - 1);
  }

  const std::vector<bpf_insn>& code() const { return code_; }

 private:
  void Emit(int code, uint8_t to, uint8_t from, int offset, int value) {
    code_.push_back({static_cast<uint8_t>(code), static_cast<uint8_t>(to & 0xf),
                     static_cast<uint8_t>(from & 0xf), static_cast<int16_t>(offset), value});
  }

  std::vector<bpf_insn> code_;
};

// R2 is the frame and R3 its end. The destination address is built on the stack, as a GID.
std::vector<bpf_insn> Assemble(int addresses, int sockets) {
  using enum Assembler::Register;
  using wire::EthernetHeader, wire::Ipv4Header, wire::Ipv6Header, wire::UdpHeader;
  constexpr int kType = offsetof(EthernetHeader, ether_type);
  constexpr int kIp = sizeof(EthernetHeader);
  constexpr int kGid = -int{sizeof(wire::IpAddress)};
  Assembler a;
  Assembler::Label untagged, ipv6, look_up, pass;
  const auto need_bytes = [&](int size) {
    a.Copy(kR4, kR2);
    a.Add(kR4, size);
    a.JumpIfAbove(kR4, kR3, pass);
  };
  const auto jump_if = [&](int size, int offset, int test, int value, Assembler::Label& to) {
    a.Load(size, kR4, kR2, offset);
    a.JumpIf(kR4, test, size == BPF_H ? htons(static_cast<uint16_t>(value)) : value, to);
  };
  const auto need_roce = [&](int type, int ip_size, int protocol_offset) {
    need_bytes(kIp + ip_size + int{sizeof(UdpHeader)});
    jump_if(BPF_H, kType, BPF_JNE, type, pass);
    jump_if(BPF_B, kIp + protocol_offset, BPF_JNE, IPPROTO_UDP, pass);
    jump_if(BPF_H, kIp + ip_size + int{offsetof(UdpHeader, destination_port)}, BPF_JNE,
            wire::kRocePort, pass);
  };
  const auto copy_to_gid = [&](int offset, int size) {
    for (int i = 0; i < size; i += 4) {
      a.Load(BPF_W, kR4, kR2, kIp + offset + i);
      a.Store(BPF_W, kStack, i - size, kR4);
    }
  };

  a.Copy(kR6, kR1);
  a.Load(BPF_W, kR2, kR6, offsetof(xdp_md, data));
  a.Load(BPF_W, kR3, kR6, offsetof(xdp_md, data_end));
  need_bytes(kIp + 2 * EthernetHeader::kTagSize);
  jump_if(BPF_H, kType, BPF_JNE, EthernetHeader::kVlan, untagged);
  jump_if(BPF_H, kIp, BPF_JSET, EthernetHeader::kVlanIdMask, pass);
  a.Add(kR2, EthernetHeader::kTagSize);  // VLAN 0 carries only a priority.

  a.Place(untagged);
  jump_if(BPF_H, kType, BPF_JNE, EthernetHeader::kIpv4, ipv6);
  need_roce(EthernetHeader::kIpv4, sizeof(Ipv4Header), offsetof(Ipv4Header, protocol));
  jump_if(BPF_B, kIp, BPF_JNE, Ipv4Header{}.version_and_length, pass);
  jump_if(BPF_H, kIp + offsetof(Ipv4Header, flags_and_offset), BPF_JSET, Ipv4Header::kFragmentBits,
          pass);
  a.StoreValue(BPF_DW, kStack, kGid, 0);
  a.StoreValue(BPF_W, kStack, kGid + 8, htonl(0xffff));
  copy_to_gid(offsetof(Ipv4Header, destination), sizeof(wire::Ipv4Bytes));
  a.Jump(look_up);

  a.Place(ipv6);
  need_roce(EthernetHeader::kIpv6, sizeof(Ipv6Header), offsetof(Ipv6Header, next_header));
  copy_to_gid(offsetof(Ipv6Header, destination), sizeof(wire::IpAddress));

  a.Place(look_up);
  a.SetMap(kR1, addresses);
  a.Copy(kR2, kStack);
  a.Add(kR2, kGid);
  a.Call(BPF_FUNC_map_lookup_elem);
  a.JumpIf(kR0, BPF_JEQ, 0, pass);
  a.SetMap(kR1, sockets);
  a.Load(BPF_W, kR2, kR6, offsetof(xdp_md, rx_queue_index));
  a.Set(kR3, XDP_PASS);  // The action if the queue has no socket.
  a.Call(BPF_FUNC_redirect_map);
  a.Return();

  a.Place(pass);
  a.Set(kR0, XDP_PASS);
  a.Return();
  return a.code();
}

// libbpf sets errno as well as returning it.
UniqueFd CheckBpfFd(int fd) {
  return UniqueFd(
      CheckCall(fd, errno == EPERM ? "link af_xdp needs root, or CAP_BPF, CAP_NET_ADMIN and "
                                     "CAP_NET_RAW (link socket needs none)" +
                                         NameDropIn("af_xdp")
                                   : "loading the XDP program, which needs Linux 5.9 with AF_XDP"));
}

}  // namespace

XdpProgram::XdpProgram(uint32_t queues)
    : sockets_(CheckBpfFd(bpf_map_create(BPF_MAP_TYPE_XSKMAP, "verbsd_sockets", sizeof(uint32_t),
                                         sizeof(int), queues, nullptr))),
      addresses_(CheckBpfFd(
          bpf_map_create(BPF_MAP_TYPE_HASH, "verbsd_gids", sizeof(wire::IpAddress), 1,
                         2 * verbs::kGidTableSize + verbs::kMaxMulticastGroups, nullptr))) {
  const std::vector<bpf_insn> code = Assemble(addresses_.get(), sockets_.get());
  program_ =
      CheckBpfFd(bpf_prog_load(BPF_PROG_TYPE_XDP, "verbsd", "", code.data(), code.size(), nullptr));
}

void XdpProgram::SetSocket(uint32_t queue, int socket) const {
  CheckCall(bpf_map_update_elem(sockets_.get(), &queue, &socket, BPF_ANY),
            "giving the XDP program a socket");
}

void XdpProgram::SetAddresses(const std::vector<wire::IpAddress>& addresses) {
  for (const wire::IpAddress& old : std::exchange(current_, addresses)) {
    if (std::ranges::count(addresses, old) == 0) bpf_map_delete_elem(addresses_.get(), &old);
  }
  const uint8_t present = 1;
  for (const wire::IpAddress& address : addresses) {
    CheckCall(bpf_map_update_elem(addresses_.get(), &address, &present, BPF_ANY),
              "giving the XDP program an address");
  }
}

void XdpProgram::Attach(const Link::Netdev& netdev) {
  const int fd = bpf_link_create(program_.get(), netdev.index, BPF_XDP, nullptr);
  attachment_ = UniqueFd(
      CheckCall(fd, fd == -EBUSY || fd == -EEXIST
                        ? netdev.name + " has another XDP program (`ip link show " + netdev.name +
                              "` names it): remove that, or use link af_packet"
                        : "the driver of " + netdev.name +
                              " refuses XDP: lower the MTU, at both ends of a veth, turn off LRO "
                              "(`ethtool -K`) or use fewer queues (`ethtool -L`)"));
}

}  // namespace verbsd::datapath

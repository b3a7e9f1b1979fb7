link_sources = files(
  'af_packet_link.cc',
  'af_xdp_link.cc',
  'dpdk_link.cc',
  'eth_port.cc',
  'gso_peers.cc',
  'host_checks.cc',
  'link.cc',
  'memif.cc',
  'relay.cc',
  'socket_link.cc',
  'tap_netdev.cc',
  'udp_receiver.cc',
  'udp_sender.cc',
  'udp_socket.cc',
  'xdp_program.cc',
  'xdp_socket.cc')
link_needs = [
  dependency('libbpf', include_type: 'system'),
  dependency('libxdp', include_type: 'system'),
  # For the interrupt handles in memif.cc.
  declare_dependency(compile_args: '-DALLOW_EXPERIMENTAL_API'),
]

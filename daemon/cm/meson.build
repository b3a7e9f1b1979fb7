cm_sources = files(
  'addressing.cc',
  'channel.cc',
  'handshake.cc',
  'id.cc',
  'id_connection.cc',
  'id_report.cc',
  'iwarp_connection.cc',
  'iwarp_listener.cc',
  'kernel_tcp.cc',
  'owned_port_tcp.cc',
  'port_space.cc',
  'roce_connection.cc',
  'service.cc')

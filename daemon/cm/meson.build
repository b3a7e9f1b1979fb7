cm_sources = files(
  'addressing.cc',
  'channel.cc',
  'id.cc',
  'id_connection.cc',
  'port_space.cc',
  'service.cc')

protocol_needs = [abseil, verbs_headers, dependency('boost'), dependency('libisal')]

subdir('tcp')

protocol = declare_dependency(
  include_directories: root,
  dependencies: protocol_needs,
  link_with: static_library('protocol',
    tcp_sources,
    'roce/cm/connection.cc',
    'roce/cm/manager.cc',
    'roce/cm/messages.cc',
    'roce/path_window.cc',
    'roce/queue_pair.cc',
    'roce/rc_qp.cc',
    'roce/reassembler.cc',
    'roce/requester.cc',
    'roce/responder.cc',
    'roce/segmenter.cc',
    'roce/time_wait.cc',
    'roce/uc_qp.cc',
    'roce/ud_qp.cc',
    'verbs/key_table.cc',
    'verbs/moderation.cc',
    'verbs/qp_attributes.cc',
    'verbs/queue_pair.cc',
    'verbs/scatter_gather.cc',
    'wire/icrc.cc',
    'wire/ip_address.cc',
    'wire/packet.cc',
    'wire/udp_ip.cc',
    include_directories: root,
    implicit_include_directories: false,
    dependencies: protocol_needs))

# DPDK loads its drivers at run time, but the virtual bus is called by name.
dpdk = [dependency('libdpdk', include_type: 'system'), cpp.find_library('rte_bus_vdev')]

subdir('link')

datapath = declare_dependency(
  dependencies: [protocol, threads],
  link_with: static_library('datapath',
    link_sources,
    'arena.cc',
    'client_memory.cc',
    'context.cc',
    'cq.cc',
    'dpdk.cc',
    'event_pipe.cc',
    'kernel_stream.cc',
    'log.cc',
    'neighbour_cache.cc',
    'page_filters.cc',
    'port.cc',
    'qp.cc',
    'scheduling.cc',
    'shortcut.cc',
    'srq.cc',
    'tap.cc',
    'tapped_stream.cc',
    'tcp_port.cc',
    'tcp_team.cc',
    'timer_wheel.cc',
    'work_rings.cc',
    'worker.cc',
    'worker_delivery.cc',
    implicit_include_directories: false,
    dependencies: [protocol, dpdk, link_needs, threads]))

json = dependency('nlohmann_json')

subdir('cm')

daemon = declare_dependency(
  dependencies: [datapath, config],
  link_with: static_library('daemon',
    cm_sources,
    'daemon.cc',
    'device.cc',
    'event_loop.cc',
    'gid_table.cc',
    'kernel_sockets.cc',
    'netlink.cc',
    'next_hops.cc',
    'owned_ports.cc',
    'report.cc',
    'runtime_dir.cc',
    'server.cc',
    'sysfs_tree.cc',
    'uverbs/address_commands.cc',
    'uverbs/attributes.cc',
    'uverbs/cq_commands.cc',
    'uverbs/device_commands.cc',
    'uverbs/memory_commands.cc',
    'uverbs/qp_commands.cc',
    'uverbs/session.cc',
    'uverbs/srq_commands.cc',
    implicit_include_directories: false,
    dependencies: [datapath, config, json, dependency('libnl-3.0', include_type: 'system')]))

executable('verbsd', 'verbsd_main.cc', dependencies: daemon, install: true)

libdir_from_bindir = run_command('realpath', '-ms',
  '--relative-to', get_option('prefix') / get_option('bindir'),
  get_option('prefix') / get_option('libdir'), check: true).stdout().strip()

executable('verbsctl',
  'runtime_dir.cc', 'verbsctl/main.cc', 'verbsctl/run.cc', 'verbsctl/show.cc',
  cpp_args: '-DVERBSD_LIBDIR_FROM_BINDIR="@0@"'.format(libdir_from_bindir),
  include_directories: root,
  dependencies: [abseil, json, verbs_headers],
  install: true)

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
    'impatience.cc',
    'kernel_sockets.cc',
    'metrics.cc',
    'netlink.cc',
    'next_hops.cc',
    'owned_ports.cc',
    'quotas.cc',
    'report.cc',
    'runtime_dir.cc',
    'server.cc',
    'sysfs_tree.cc',
    'tap_session.cc',
    'uverbs/address_commands.cc',
    'uverbs/attributes.cc',
    'uverbs/cq_commands.cc',
    'uverbs/device_commands.cc',
    'uverbs/listing.cc',
    'uverbs/memory_commands.cc',
    'uverbs/qp_commands.cc',
    'uverbs/session.cc',
    'uverbs/srq_commands.cc',
    'watchdog.cc',
    implicit_include_directories: false,
    dependencies: [datapath, config, json, dependency('libnl-3.0', include_type: 'system'),
                   dependency('libsystemd'), dependency('prometheus-cpp-pull')]))

executable('verbsd', 'verbsd_main.cc', dependencies: daemon, install: true)

libdir_from_bindir = run_command('realpath', '-ms',
  '--relative-to', get_option('prefix') / get_option('bindir'),
  get_option('prefix') / get_option('libdir'), check: true).stdout().strip()

executable('verbsctl',
  'runtime_dir.cc',
  'verbsctl/capture.cc',
  'verbsctl/connection.cc',
  'verbsctl/debug.cc',
  'verbsctl/doctor.cc',
  'verbsctl/flags.cc',
  'verbsctl/main.cc',
  'verbsctl/report.cc',
  'verbsctl/run.cc',
  'verbsctl/show.cc',
  'verbsctl/tap_reader.cc',
  cpp_args: '-DVERBSD_LIBDIR_FROM_BINDIR="@0@"'.format(libdir_from_bindir),
  include_directories: root,
  dependencies: [config, json, protocol, dependency('absl_time', include_type: 'system')],
  install: true)

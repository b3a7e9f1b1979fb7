# A static DPDK loads no driver from the host, whose DPDK may be another. These drivers need no
# other library: those for ConnectX and MANA need libibverbs.
dpdk_parts = ['bus_pci', 'bus_vdev', 'common_iavf', 'cryptodev', 'eal', 'ethdev', 'hash', 'kvargs',
  'mbuf', 'mempool', 'mempool_ring', 'meter', 'net', 'pci', 'rcu', 'ring', 'security', 'telemetry',
  'timer']
foreach driver : ['af_packet', 'e1000', 'ena', 'gve', 'i40e', 'iavf', 'ice', 'ixgbe', 'memif',
                  'virtio', 'vmxnet3']
  dpdk_parts += 'net_' + driver
endforeach
if dpdk[0].version().version_compare('>= 23.11')
  dpdk_parts += 'log'
endif
# Drivers register themselves from constructors, which nothing refers to.
static_dpdk = ['-Wl,--whole-archive']
foreach part : dpdk_parts
  static_dpdk += '-l:librte_@0@.a'.format(part)
endforeach
static_dpdk += ['-Wl,--no-whole-archive', '-lnuma', '-lfdt', '-lbsd']

bundled_verbsd = executable('verbsd-bundled',
  objects: verbsd.extract_all_objects(recursive: false),
  link_args: static_dpdk,
  dependencies: daemon,
  build_by_default: false)

launcher = executable('launcher', 'launcher.cc',
  include_directories: root,
  link_args: '-static',
  pie: false,
  override_options: ['b_sanitize=none', 'b_pie=false'],
  build_by_default: false)

bundle_name = 'verbsd-@0@-@1@'.format(meson.project_version(), host_machine.cpu_family())
alias_target('bundle', custom_target(
  output: bundle_name + '.tar.gz',
  input: [launcher, bundled_verbsd, verbsctl, shim, man_pages],
  command: [find_program('assemble'), '@OUTPUT@', '@INPUT@']))

datadir = get_option('datadir')

configure_file(
  input: 'systemd/verbsd.service.in',
  output: 'verbsd.service',
  configuration: {
    'bindir': get_option('prefix') / get_option('bindir'),
    'datadir': get_option('prefix') / datadir,
  },
  install_dir: get_option('unitdir'))
install_data('systemd/sysusers.conf', rename: 'verbsd.conf', install_dir: 'lib/sysusers.d')
install_data('systemd/link-af_packet.conf', 'systemd/link-af_xdp.conf', 'systemd/link-dpdk.conf',
  'systemd/link-dpdk-no-iommu.conf', 'systemd/link-socket.conf',
  install_dir: drop_in_dir)

install_data('prometheus/alerts.yml', 'grafana/dashboard.json', install_dir: datadir / 'verbsd')
install_data('completion/verbsctl.bash', 'completion/verbsd.bash',
  install_dir: datadir / 'bash-completion/completions')

man_pages = []
scdoc = find_program('scdoc', required: false)
if scdoc.found()
  foreach page : ['verbsctl.1', 'verbsd.toml.5', 'verbsd.8']
    man_pages += custom_target(page,
      input: 'man' / page + '.scd',
      output: page,
      command: scdoc,
      feed: true,
      capture: true,
      install: true,
      install_dir: get_option('mandir') / 'man' + page.split('.')[-1])
  endforeach
endif

subdir('bundle')

gtest = [dependency('gmock', main: true, include_type: 'system')]
# GoogleTest compares a size with a plain literal in a template of its own.
test_args = ['-Wno-sign-compare', '-DVERBSD_CAPTURES="@0@"'.format(meson.current_source_dir() / 'captures')]

subdir('fuzz')
subdir('unit')
subdir('sim/tcp')

test('sim', executable('sim-tests',
  tcp_tests,
  'sim/ack_hold_test.cc',
  'sim/bulk_test.cc',
  'sim/cm_test.cc',
  'sim/congestion_test.cc',
  'sim/goodput_test.cc',
  'sim/host.cc',
  'sim/iwarp_rig.cc',
  'sim/iwarp_test.cc',
  'sim/iwarp_wire_test.cc',
  'sim/network.cc',
  'sim/rc_error_test.cc',
  'sim/rc_random_test.cc',
  'sim/rc_recovery_test.cc',
  'sim/uc_test.cc',
  'sim/ud_test.cc',
  cpp_args: test_args,
  override_options: simulator_options,
  dependencies: [protocol, gtest]), timeout: 300)

# These two need a daemon: tests/e2e and tests/bench run them.
api_program = {
  'cpp_args': test_args,
  'include_directories': root,
  'override_options': ['b_sanitize=none'],
  'dependencies': [dependency('libibverbs'), dependency('librdmacm'), threads, gtest],
}
fixture = static_library('api-fixture', 'e2e/api/fixture.cc', kwargs: api_program)

executable('api-tests',
  'e2e/api/cm_test.cc',
  'e2e/api/completion_test.cc',
  'e2e/api/event_test.cc',
  'e2e/api/interruption_test.cc',
  'e2e/api/isolation_test.cc',
  'e2e/api/iwarp_test.cc',
  'e2e/api/last_send_test.cc',
  'e2e/api/memory_test.cc',
  'e2e/api/queue_test.cc',
  'e2e/api/shortcut_test.cc',
  'e2e/api/staged_test.cc',
  'e2e/api/transfer_test.cc',
  'e2e/api/unmapping_test.cc',
  link_with: fixture,
  kwargs: api_program)

executable('bench-rates', 'bench/growth.cc', 'bench/local.cc', 'bench/rates.cc',
  link_with: fixture,
  kwargs: api_program)

foreach name, source : {
  'bench-sleeping-writer': 'bench/sleeping_writer.cc',
  'checked-traffic': 'e2e/checked_traffic.cc',
  'cm-peer': 'e2e/cm_peer.cc',
}
  executable(name, source,
    override_options: api_program['override_options'],
    dependencies: [dependency('libibverbs'), dependency('librdmacm')])
endforeach

# These are preloaded into stock tools.
foreach name, source : {
  'hold': 'e2e/hold.cc',
  'late-event-thread': 'interop/late_event_thread.cc',
}
  shared_module(name, source,
    override_options: api_program['override_options'],
    dependencies: dependency('librdmacm').partial_dependency(compile_args: true))
endforeach

gtest = [dependency('gmock', main: true, include_type: 'system')]
# GoogleTest's templates compare sizes with signed literals, hence -Wno-sign-compare.
test_args = ['-Wno-sign-compare', '-DVERBSD_CAPTURES="@0@"'.format(meson.current_source_dir() / 'captures')]

subdir('fuzz')
subdir('unit')
subdir('sim/tcp')

# The simulator always has assertions, so without a sanitizer it gets its own build of protocol/.
simulated_protocol = protocol
if get_option('b_sanitize') == 'none'
  simulated_protocol = declare_dependency(
    compile_args: assertions,
    include_directories: root,
    dependencies: protocol_needs,
    link_with: static_library('protocol-with-assertions', protocol_sources,
      build_by_default: false,
      cpp_args: assertions,
      include_directories: root,
      dependencies: protocol_needs))
endif

test('sim', executable('sim-tests',
  tcp_tests,
  'harness/sim/host.cc',
  'harness/sim/iwarp_rig.cc',
  'harness/sim/network.cc',
  'sim/ack_hold_test.cc',
  'sim/bulk_grant_test.cc',
  'sim/bulk_opening_test.cc',
  'sim/bulk_repair_test.cc',
  'sim/cm_test.cc',
  'sim/congestion_test.cc',
  'sim/direct_test.cc',
  'sim/evidence_test.cc',
  'sim/goodput_test.cc',
  'sim/iwarp_test.cc',
  'sim/iwarp_wire_test.cc',
  'sim/peer_test.cc',
  'sim/rc_error_test.cc',
  'sim/rc_random_test.cc',
  'sim/rc_recovery_test.cc',
  'sim/uc_test.cc',
  'sim/ud_test.cc',
  'sim/xrc_test.cc',
  cpp_args: test_args,
  override_options: simulator_options,
  dependencies: [simulated_protocol, gtest]), timeout: 300)

# api-tests and bench-rates need a daemon, so tests/e2e and tests/bench run them.
api_program = {
  'cpp_args': test_args,
  'include_directories': root,
  'override_options': ['b_sanitize=none'],
  'dependencies': [dependency('libibverbs'), dependency('librdmacm'), threads, gtest],
}
fixture = static_library('api-fixture', 'harness/api/fixture.cc', 'harness/api/slow_file.cc',
  kwargs: api_program)

executable('api-tests',
  'api/checker_test.cc',
  'api/cm_test.cc',
  'api/completion_test.cc',
  'api/direct_test.cc',
  'api/event_test.cc',
  'api/fault_test.cc',
  'api/interruption_test.cc',
  'api/isolation_test.cc',
  'api/iwarp_test.cc',
  'api/last_send_test.cc',
  'api/memory_test.cc',
  'api/object_test.cc',
  'api/process_test.cc',
  'api/queue_test.cc',
  'api/reregistration_test.cc',
  'api/short_message_test.cc',
  'api/staged_test.cc',
  'api/stall_test.cc',
  'api/transfer_test.cc',
  'api/unmapping_test.cc',
  'api/xrc_test.cc',
  link_with: fixture,
  kwargs: api_program)

executable('bench-rates', 'bench/growth.cc', 'bench/rates.cc',
  link_with: fixture,
  kwargs: api_program)

foreach name, source : {
  'bench-bare-relay': 'bench/bare_relay.cc',
  'bench-bare-stream': 'bench/bare_stream.cc',
  'bench-request-reply': 'bench/request_reply.cc',
  'bench-sleeping-writer': 'bench/sleeping_writer.cc',
  'checked-traffic': 'programs/checked_traffic.cc',
  'cm-peer': 'programs/cm_peer.cc',
  'many-connections': 'programs/many_connections.cc',
  'one-qp': 'programs/one_qp.cc',
  'survivor': 'programs/survivor.cc',
}
  executable(name, source,
    include_directories: root,
    override_options: api_program['override_options'],
    dependencies: [dependency('libibverbs'), dependency('librdmacm'), dependency('libisal')])
endforeach

# These are preloaded into stock tools, or the daemon.
foreach name, source : {
  'count-heap': 'programs/count_heap.cc',
  'hold': 'programs/hold.cc',
  'late-event-thread': 'programs/late_event_thread.cc',
  'no-rdma-netlink': 'programs/no_rdma_netlink.cc',
  'quick-clock': 'programs/quick_clock.cc',
  'slow-calls': 'programs/slow_calls.cc',
  'slow-interrupt-thread': 'programs/slow_interrupt_thread.cc',
}
  shared_module(name, source,
    include_directories: root,
    override_options: api_program['override_options'],
    dependencies: dependency('librdmacm').partial_dependency(compile_args: true))
endforeach

shared_module('picky-driver', 'programs/picky_driver.cc',
  include_directories: root,
  override_options: api_program['override_options'],
  dependencies: dpdk[0].partial_dependency(compile_args: true, includes: true))

tcp_tests = files(
  '../../harness/sim/tcp/script.cc',
  'connection_test.cc',
  'random_test.cc',
  'recovery_test.cc',
  'segment_test.cc',
  'transfer_test.cc',
)

tcp_tests = files(
  'connection_test.cc',
  'random_test.cc',
  'recovery_test.cc',
  'script.cc',
  'segment_test.cc',
  'transfer_test.cc',
)

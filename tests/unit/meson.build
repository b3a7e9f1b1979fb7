test('unit', executable('unit-tests',
  'config_test.cc',
  'daemon_test.cc',
  'datapath_test.cc',
  'link_test.cc',
  'verbs_test.cc',
  'wire_test.cc',
  cpp_args: test_args,
  dependencies: [daemon, gtest]))

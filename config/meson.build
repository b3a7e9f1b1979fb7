config = declare_dependency(
  include_directories: root,
  link_with: static_library('config', 'command_line.cc',
    include_directories: root,
    dependencies: abseil))

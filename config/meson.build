cli11 = dependency('CLI11', include_type: 'system')

config = declare_dependency(
  include_directories: root,
  link_with: static_library('config',
    'command_line.cc',
    'file.cc',
    'options.cc',
    'values.cc',
    include_directories: root,
    implicit_include_directories: false,
    dependencies: [abseil, cli11, dependency('absl_time', include_type: 'system'),
                   dependency('tomlplusplus', include_type: 'system')]))

# The example is not installed in /etc, where it would replace the operator's file.
install_data('verbsd.toml', install_dir: get_option('datadir') / 'verbsd')

cli11 = dependency('CLI11', include_type: 'system')

# `git archive` writes the hash into this file. In a checkout it still holds the placeholder.
archived_commit = import('fs').read('archived-commit').strip()
commit = static_library('commit',
  vcs_tag(input: 'commit.cc.in', output: 'commit.cc', fallback: 'unknown',
    command: archived_commit.startswith('$')
      ? ['git', 'describe', '--always', '--dirty', '--exclude=*'] : ['echo', archived_commit]),
  implicit_include_directories: false,
  override_options: 'unity=off')

config = declare_dependency(
  include_directories: root,
  link_with: static_library('config',
    'command_line.cc',
    'file.cc',
    'options.cc',
    'values.cc',
    include_directories: root,
    implicit_include_directories: false,
    link_with: commit,
    dependencies: [abseil, cli11, dependency('absl_time', include_type: 'system'),
                   dependency('tomlplusplus', include_type: 'system')]))

# The example is not installed in /etc, where it would replace the operator's file.
install_data('verbsd.toml', install_dir: get_option('datadir') / 'verbsd')

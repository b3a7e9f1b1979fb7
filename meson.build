project('verbsd', 'cpp',
  version: '0.1.0',
  meson_version: '>= 1.0',
  default_options: ['cpp_std=gnu++20', 'buildtype=debugoptimized', 'warning_level=2', 'werror=true',
    # Code for a shared library may be interposed, so the compiler could inline none of its calls.
    'b_staticpic=false', 'b_pie=true',
    # A unity build is faster, since headers are most of the work for the compiler and clang-tidy.
    'unity=on', 'unity_size=14'])

cpp = meson.get_compiler('cpp')
add_project_arguments(
  '-Wshadow', '-Wconversion', '-Wno-sign-conversion', '-Wnon-virtual-dtor',
  # Designated initializers leave the other fields at their defaults on purpose.
  '-Wno-missing-field-initializers',
  '-DVERBSD_VERSION="@0@"'.format(meson.project_version()),
  language: 'cpp')
# GCC clears a header or a WR with `rep stos`, which takes longer to start than the work itself.
add_project_arguments(cpp.get_supported_arguments('-mstringop-strategy=libcall'), language: 'cpp')
# A newer GCC objects when Abseil's InlinedVector copies the unused part of its storage.
if cpp.get_id() == 'gcc' and cpp.version().version_compare('>= 13')
  add_project_arguments('-Wno-maybe-uninitialized', language: 'cpp')
endif
# ThreadSanitizer warns of fences. Ours order memory that is shared with other processes.
if get_option('b_sanitize') == 'thread'
  add_project_arguments(cpp.get_supported_arguments('-Wno-tsan'), language: 'cpp')
endif
# This turns VERBSD_ASSERT on. b_ndebug would also switch the assertions of Abseil and Boost.
assertions = '-DVERBSD_ASSERTIONS'
if get_option('b_sanitize') != 'none'
  add_project_arguments(assertions,
    '-include', meson.project_source_root() / 'protocol/unsanitized_abseil.h', language: 'cpp')
else
  # From version 1.4, Meson turns libstdc++'s assertions on as well.
  add_project_arguments('-U_GLIBCXX_ASSERTIONS', language: 'cpp')
endif
# The simulator is too slow under sanitizers unless it is optimised. The rest builds three times
# sooner if it is not.
simulator_options = []
if get_option('b_sanitize') != 'none' and get_option('optimization') == '0'
  simulator_options = ['optimization=1']
endif

drop_in_dir = get_option('datadir') / 'verbsd/systemd'
root = include_directories('.')
threads = dependency('threads')
abseil = []
foreach part : ['flat_hash_map', 'flat_hash_set', 'str_format', 'strings', 'time']
  abseil += dependency('absl_' + part, include_type: 'system')
endforeach
# The product uses rdma-core's types and constants, and none of its code.
verbs_headers = dependency('libibverbs').partial_dependency(compile_args: true)

# Each directory is one library, which links only to the libraries that it may include.
subdir('protocol')
subdir('datapath')
subdir('config')
subdir('daemon')
subdir('verbs_shim')
subdir('deploy')
if get_option('tests')
  subdir('tests')
endif

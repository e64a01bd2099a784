project('walpost', 'c',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.13',
  default_options: [
    'c_std=gnu23,none', # With "none", an old compiler reaches the version check below.
    'warning_level=2',
    'buildtype=debugoptimized',
    'b_pie=true',
  ],
)

cc = meson.get_compiler('c')
# clang builds the fuzzers.
supported_compilers = {'gcc': '>=16', 'clang': '>=22'}
if (cc.get_id() not in supported_compilers
    or not cc.version().version_compare(supported_compilers[cc.get_id()]))
  error('walpost is written in C23 and requires GCC 16 or newer, but the compiler is',
    cc.get_id(), cc.version() + '.',
    'Set CC to GCC 16, for example CC=gcc-16, and use a new build directory.')
endif

add_project_arguments(
  '-D_GNU_SOURCE', '-DWALPOST_VERSION="@0@"'.format(meson.project_version()),
  cc.get_supported_arguments(
    '-Wconversion', '-Wshadow', '-Wformat=2', '-Wvla', '-Wcast-qual', '-Wwrite-strings',
    '-Wmissing-prototypes', '-fstack-protector-strong', '-fstack-clash-protection',
  ),
  language: 'c',
)
# Since GCC 15, {0} initialises only a union's first member. protobuf-c's generated initialisers
# depend on it clearing all of a oneof.
add_project_arguments(cc.get_supported_arguments('-fzero-init-padding-bits=unions'), language: 'c')
if get_option('optimization') != '0' and get_option('b_sanitize') == 'none'
  add_project_arguments('-U_FORTIFY_SOURCE', '-D_FORTIFY_SOURCE=2', language: 'c')
endif
add_project_link_arguments('-Wl,-z,relro,-z,now', language: 'c')

core_libraries = [
  dependency('libprotobuf-c', include_type: 'system'),
  dependency('libpcre2-8', include_type: 'system'),
  dependency('libcrypto', include_type: 'system'),
  dependency('jansson', include_type: 'system'),
  dependency('uuid', include_type: 'system'),
]
io_libraries = [
  dependency('libpq', version: '>=14', include_type: 'system'),
  dependency('rdkafka', version: '>=2.0.2', include_type: 'system'),
  dependency('libevent_core', include_type: 'system'),
  dependency('libssl', include_type: 'system'),
  dependency('threads'),
]

sources = []
core_sources = []
generated_headers = []
subdir('proto')
subdir('sql')
subdir('src')

includes = include_directories('include', 'proto', 'sql')
core_library = static_library('walpost_core', core_sources, generated_headers,
  include_directories: includes, dependencies: core_libraries)
walpost_core = declare_dependency(
  link_with: core_library,
  sources: generated_headers,
  include_directories: includes,
  dependencies: core_libraries,
)
walpost = declare_dependency(
  link_with: static_library('walpost', sources, dependencies: [walpost_core, io_libraries]),
  dependencies: [walpost_core, io_libraries],
)

# Fails to link if the core refers to libpq, librdkafka, libevent or a layer above it.
executable('core_link_check', 'tests/unit/core_link_check.c',
  link_whole: core_library, dependencies: core_libraries)

program = executable('walpost', 'src/main.c', dependencies: walpost, install: true)

if meson.can_run_host_binaries()
  foreach kind, place : {
    'man': [get_option('mandir') / 'man1', 'walpost.1'],
    'bash': [get_option('datadir') / 'bash-completion/completions', 'walpost.bash'],
    'zsh': [get_option('datadir') / 'zsh/site-functions', '_walpost'],
  }
    custom_target(place[1], output: place[1], command: [program, '--generate', kind],
      capture: true, install: true, install_dir: place[0])
  endforeach
endif

subdir('deploy')
subdir('tests/unit')
subdir('tests/simulation')
subdir('tests/fuzz')

protoc = find_program('protoc-c')
schemas = [
  'checkpoint',
  'dead_letter',
  'event',
]
foreach name : schemas
  generated = custom_target(name + '.pb-c',
    input: name + '.proto',
    output: [name + '.pb-c.c', name + '.pb-c.h'],
    command: [protoc, '--proto_path=@CURRENT_SOURCE_DIR@', '--c_out=@OUTDIR@', '@INPUT@'])
  # Generated code is not held to the project's warnings.
  core_libraries += declare_dependency(link_with: static_library(name, generated,
    c_args: '-w', dependencies: dependency('libprotobuf-c')))
  generated_headers += generated[1]
  install_data(name + '.proto', install_dir: get_option('datadir') / 'walpost/proto')
endforeach

cmocka = dependency('cmocka', required: false)
# These link only the core library.
core_tests = [
  'ack_tracker',
  'cancellation',
  'catch_up_plan',
  'catch_up_progress',
  'checkpoint_verifier',
  'charset',
  'cleanup_config',
  'copy_text',
  'dead_letter',
  'json_text',
  'partition_queues',
  'pgoutput',
  'position',
  'properties',
  'read_pacer',
  'recovery',
  'router',
  'row_order',
  'snapshot',
  'timeline',
  'transaction_state',
]
io_tests = [
  'backoff',
  'client_config',
  'http_endpoints',
  'log',
  'metrics',
  'oauth_token',
]
foreach name : cmocka.found() ? core_tests + io_tests : []
  library = name in core_tests ? walpost_core : walpost
  test(name, executable('test_' + name, 'test_' + name + '.c',
    dependencies: [library, cmocka], build_by_default: false), timeout: 300)
endforeach

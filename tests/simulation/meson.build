simulation = executable('simulation',
  files(
    'broker_model.c',
    'checker.c',
    'cleanup_model.c',
    'event_loop.c',
    'main.c',
    'postgres_model.c',
    'producer_model.c',
    'relay_model.c',
    'scenario.c',
    'simulation.c',
    'support.c',
  ),
  dependencies: walpost, build_by_default: false)
test('simulation', simulation, args: ['0', '10000'], timeout: 300)

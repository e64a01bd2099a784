"""Fixtures for the end-to-end tests, which drive the real binary against real servers.

    def test_an_event_waits_for_kafka(outbox):
        relay = outbox.start("--log-level", "debug", proxied=True)  # `run`, once ready
        outbox.kafka.drop_traffic()
        lsn = outbox.insert_event(1)                                # commits; the LSN after it
        assert_remains_true(lambda: outbox.get_slot().confirmed < lsn, 1)
        outbox.kafka.restore()
        assert outbox.wait_complete().duplicates == 0
        assert relay.stop() == 0

Shared by a worker's tests, and reset after each (proxies restored, stopped servers started):
    postgres, kafka   a Postgres and a one-broker Kafka; leave their settings alone
    connect           a Kafka Connect worker with Debezium; see stack.build_debezium_config

Private to each test:
    name              unique; valid as a database, slot, role or topic prefix
    db                an empty Database: run_sql(), query_value(), connect(), get_conninfo(),
                      get_lsn(), get_slot()
    outbox            an Outbox with its table, publication and slot: start(), call(), spawn(),
                      drain(), insert_event(), insert_events(), write_unrelated_wal(), read(),
                      get_slot(), wait_confirmed(), wait_complete(), and `env`,
                      from which its relays take their defaults
    empty_outbox      the same with nothing created, for `walpost init` or .create(table_sql)
    writers           concurrent Writers to `outbox`
    exactly_once      runs the test twice, as False and True, for outbox.set_exactly_once()
    walpost           walpost(*args, env=...) runs a command with no defaults and no servers, and
                      returns the exited Relay: exit_code, log (stderr), output (stdout)
    release           the path of the build with no sanitizer: outbox.start(binary=release)

Factories for private servers, which are closed after the test:
    new_postgres      new_postgres({"wal_sender_timeout": "4s"}, at_least=17, tls=authority)
    new_kafka         new_kafka(3, {"auto.create.topics.enable": "false"}, listeners={...})
    new_outbox        new_outbox(postgres=..., kafka=..., create=True); either may be omitted
    enter_context     closes any other resource: postgres.create_standby(), Proxy, Writers, Connect

A Relay has wait_ready(), wait_not_ready(), get(path), wait_for_log(), signal(), stop(), kill(),
wait() and get_peak_rss(). Each is stopped after its test; a sanitizer's report fails the test, and
a failed test prints the logs. `postgres.proxy` and `kafka.brokers[n].proxy` inject faults.

Environment: TEST_WALPOST (default build/walpost), TEST_WALPOST_RELEASE (build-release/walpost),
TEST_PG_BIN (Debian's Postgres), TEST_LIBRDKAFKA (a library directory, for the relay alone) and
TEST_TIMEOUT (60, the seconds after which a wait fails).
"""

import contextlib
import secrets
import shlex
import signal

import pytest

import stack
from stack import Connect, Kafka, Outbox, Postgres, Relay, Writers


@pytest.fixture(scope="session")
def shared_postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def shared_kafka():
    with Kafka() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def connect(shared_kafka):
    with Connect(shared_kafka) as worker:
        yield worker


@pytest.fixture
def postgres(shared_postgres):
    yield shared_postgres
    restore_postgres(shared_postgres)


def restore_postgres(server):
    server.proxy.restore()
    if not server.process.running:
        server.start()


@pytest.fixture
def kafka(shared_kafka):
    yield shared_kafka
    shared_kafka.restore()
    process = shared_kafka.brokers[0].process
    process.signal(signal.SIGCONT)
    if not process.running:
        shared_kafka.start()


def generate_unique_name():
    return f"t{secrets.token_hex(5)}"


@pytest.fixture
def name():
    return generate_unique_name()


@pytest.fixture
def enter_context():
    with contextlib.ExitStack() as exit_stack:
        yield exit_stack.enter_context


@pytest.fixture
def new_database(postgres):
    """new_database(name, options) creates another database in the shared Postgres."""
    created = []

    def factory(name=None, options=""):
        created.append(postgres.create_database(name or generate_unique_name(), options))
        return created[-1]

    yield factory
    restore_postgres(postgres)
    for database in created:
        database.drop()


@pytest.fixture
def db(new_database, name):
    return new_database(name)


@pytest.fixture
def empty_outbox(db, kafka, name):
    return Outbox(db, kafka, name)


@pytest.fixture
def outbox(empty_outbox):
    return empty_outbox.create()


@pytest.fixture
def writers(outbox, enter_context):
    return enter_context(Writers(outbox.db.get_conninfo()))


@pytest.fixture(params=[False, True], ids=["default", "exactly-once"])
def exactly_once(request):
    return request.param


@pytest.fixture
def walpost():
    def run_command(*args, **options):
        relay = Relay(*args, **options)
        relay.wait()
        return relay

    return run_command


@pytest.fixture
def release():
    if not stack.get_release_binary().exists():
        pytest.skip("there is no release build: use tests/run, or set TEST_WALPOST_RELEASE")
    return stack.get_release_binary()


@pytest.fixture
def new_postgres(enter_context, request):
    """`at_least` is the minimum major version; the test is skipped if none is available."""

    def factory(settings=None, *, at_least=None, **options):
        if at_least:
            try:
                options["bin_dir"] = stack.find_postgres_at_least(at_least)
            except stack.Unavailable as reason:
                pytest.skip(f"needs Postgres {at_least} or newer: {reason}")
        return show_log_on_failure(request, enter_context(Postgres(settings, **options)))

    return factory


@pytest.fixture
def new_kafka(enter_context, request):
    return lambda *args, **options: show_log_on_failure(
        request, enter_context(Kafka(*args, **options))
    )


@pytest.fixture
def new_outbox(request):
    def factory(postgres=None, kafka=None, create=True):
        name = generate_unique_name()
        if postgres:
            database = postgres.create_database(name)
        else:
            database = request.getfixturevalue("new_database")(name)
        created = Outbox(database, kafka or request.getfixturevalue("kafka"), name)
        return created.create() if create else created

    return factory


SERVERS = pytest.StashKey[list]()


def show_log_on_failure(request, server):
    request.node.stash.setdefault(SERVERS, []).append(server)
    return server


def stop_relays():
    """SIGTERM first, since the leak sanitizer reports only at a normal exit."""
    relays, Relay.started[:] = list(Relay.started), []
    for relay in relays:
        relay.signal(signal.SIGTERM)
    with contextlib.suppress(TimeoutError):
        stack.wait_until(lambda: not any(relay.running for relay in relays), timeout=2)
    for relay in relays:
        relay.close()
    return relays


def get_last_lines(text, count):
    return "\n".join(line[:500] for line in text.splitlines()[-count:])


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    report = (yield).get_result()
    if call.when == "setup" and report.passed:
        return
    relays = stop_relays()
    sanitizer_reports = [text for relay in relays if (text := relay.find_sanitizer_report())]
    if sanitizer_reports and not report.failed:
        report.outcome, report.longrepr = "failed", f"a sanitizer reported:\n{sanitizer_reports[0]}"
    if not report.failed:
        return
    for relay in relays[-4:]:
        title = f"walpost {shlex.join(relay.command[1:])} (exit {relay.exit_code})"
        report.sections.append((title, get_last_lines(relay.log, 60)))
    shared = [item.funcargs.get(name) for name in ("postgres", "connect")]
    for server in filter(None, [*shared, *item.stash.get(SERVERS, [])]):
        report.sections.append((f"{type(server).__name__} log", get_last_lines(server.log, 15)))

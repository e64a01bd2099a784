"""Each fault begins before its yield and is reverted after it. Faults may be nested."""

import contextlib
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from confluent_kafka import KafkaException

from stack import Proxy, ProxyConnection, wait_until

from . import leaders
from .environment import TIMEOUT_S, TYPES, Environment, Failure, RelayInstance

Fault = Callable[[Environment, random.Random], Iterator[None]]


def _choose_target(environment: Environment, rng: random.Random) -> RelayInstance:
    """Prefer the last active instance with probability 0.9, and otherwise the standby."""
    instances = environment.instances[::-1] if rng.random() < 0.1 else environment.instances
    return next((instance for instance in instances if not instance.is_stopped), instances[0])


def _sleep_for_fault_duration(rng: random.Random) -> None:
    """With probability 0.25, exceed TIMEOUT_S, so that Postgres and librdkafka time out."""
    time.sleep(TIMEOUT_S + rng.uniform(0.5, 1.5) if rng.random() < 0.25 else rng.uniform(0, 0.5))


def _choose_broker_proxies(environment: Environment, rng: random.Random) -> list[Proxy]:
    return [broker.proxy for broker in rng.sample(environment.kafka.brokers, rng.randint(1, 3))]


def kill_walpost(environment: Environment, rng: random.Random) -> Iterator[None]:
    _choose_target(environment, rng).kill()
    yield
    environment.start_instances()


def stop_walpost(environment: Environment, rng: random.Random) -> Iterator[None]:
    _choose_target(environment, rng).stop()
    yield
    environment.start_instances()


def suspend_walpost(environment: Environment, rng: random.Random) -> Iterator[None]:
    relay = _choose_target(environment, rng).relay
    relay.signal(signal.SIGSTOP)
    _sleep_for_fault_duration(rng)
    yield
    relay.signal(signal.SIGCONT)


def kill_broker(environment: Environment, rng: random.Random) -> Iterator[None]:
    """The broker's restart takes seconds, and overlaps the following faults."""
    leaders.wait_in_sync(environment.kafka)
    broker = rng.choice(environment.kafka.brokers)
    broker.kill()
    broker.launch()
    yield


def move_leaders(environment: Environment, rng: random.Random) -> Iterator[None]:
    leaders.move_leaders(environment.kafka, rng)
    yield


def disconnect_kafka(environment: Environment, rng: random.Random) -> Iterator[None]:
    for proxy in _choose_broker_proxies(environment, rng):
        proxy.refuse()
    _sleep_for_fault_duration(rng)
    yield
    environment.kafka.restore()


def black_hole_kafka(environment: Environment, rng: random.Random) -> Iterator[None]:
    for proxy in _choose_broker_proxies(environment, rng):
        proxy.black_hole()
    _sleep_for_fault_duration(rng)
    yield
    environment.kafka.restore()


def lose_kafka_replies(environment: Environment, rng: random.Random) -> Iterator[None]:
    """Records are written and transactions committed, but walpost receives no response."""
    for proxy in _choose_broker_proxies(environment, rng):
        for connection in proxy.connections:
            connection.drop_replies = True
    _sleep_for_fault_duration(rng)
    yield
    environment.kafka.restore()


def _delete_transient_topic(environment: Environment) -> None:
    """Does nothing while an event could be acknowledged between the read and the deletion."""
    if not environment.has_pending_transient_events:
        environment.deleted_records += environment.read_transient_records()
        environment.kafka.delete_topics(environment.transient_topic)


def delete_topic(environment: Environment, rng: random.Random) -> Iterator[None]:
    """The brokers create the topic again when walpost asks for it."""
    _delete_transient_topic(environment)
    environment.insert_transient_events()
    yield


def recreate_topic(environment: Environment, rng: random.Random) -> Iterator[None]:
    _delete_transient_topic(environment)
    with contextlib.suppress(KafkaException):  # it exists, or a broker is down
        environment.kafka.create_topics(
            environment.transient_topic, partitions=rng.randint(1, 4), wait=False
        )
    environment.insert_transient_events()
    yield


def throttle_producer(environment: Environment, rng: random.Random) -> Iterator[None]:
    environment.kafka.set_producer_quota("walpost", 5000)
    _sleep_for_fault_duration(rng)
    yield
    environment.kafka.set_producer_quota("walpost", 10**9)


def disconnect_postgres(environment: Environment, rng: random.Random) -> Iterator[None]:
    proxy = _choose_target(environment, rng).proxy
    proxy.refuse()
    time.sleep(rng.uniform(0, 0.5))
    yield
    proxy.restore()


def black_hole_postgres(environment: Environment, rng: random.Random) -> Iterator[None]:
    proxy = _choose_target(environment, rng).proxy
    proxy.black_hole()
    _sleep_for_fault_duration(rng)
    yield
    proxy.restore()


def terminate_walsender(environment: Environment, rng: random.Random) -> Iterator[None]:
    environment.db.run_sql("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots")
    yield


def crash_postgres(environment: Environment, rng: random.Random) -> Iterator[None]:
    environment.postgres.restart("immediate")
    yield


def restart_postgres(environment: Environment, rng: random.Random) -> Iterator[None]:
    environment.postgres.restart("fast")
    yield


_BAD_EVENTS = """DO $$ BEGIN
    FOR n IN 1..{event_count} LOOP
        PERFORM insert_event(nextval('event_ids'), 'order', 'rejections-' || n % 10);
        IF n = ANY(ARRAY{bad_indexes}) THEN
            INSERT INTO outbox (id, aggregate_type, aggregate_id, created)
            VALUES (-nextval('event_ids'), '{aggregate_type}', 'k', now() + interval '1 year');
        END IF;
    END LOOP;
END $$"""


def insert_bad_events(environment: Environment, rng: random.Random) -> Iterator[None]:
    """Among valid events. walpost rejects the topic name, or else the broker the timestamp."""
    event_count = rng.choice([3, 30, 300])
    environment.db.run_sql(
        _BAD_EVENTS.format(
            event_count=event_count,
            bad_indexes=rng.sample(range(1, event_count + 1), rng.randint(1, 2)),
            aggregate_type="illegal name" if rng.random() < 0.25 else "order",
        )
    )
    yield


def advance_slot(environment: Environment, rng: random.Random) -> Iterator[None]:
    """walpost must report the gap and send nothing. A copy of the slot then closes the gap."""
    outbox, db = environment.outbox, environment.db
    for instance in environment.instances:
        instance.kill()
        instance.proxy.restore()
    environment.kafka.restore()
    leaders.wait_in_sync(environment.kafka)
    outbox.wait_slot_inactive()
    db.run_sql("SELECT pg_copy_logical_replication_slot(%s, 'saved')", [outbox.name])
    outbox.write_unrelated_wal(1)
    db.run_sql("SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", [outbox.name])

    instance = rng.choice(environment.instances)
    instance.start()
    if instance.relay.wait() != 66 or "recreated, advanced" not in instance.relay.log:
        raise Failure(f"walpost exited with {instance.relay.exit_code} on an advanced slot")
    instance.is_stopped = True
    instance.kill()

    outbox.drop_slot()
    db.run_sql("SELECT pg_copy_logical_replication_slot('saved', %s)", [outbox.name])
    db.run_sql("SELECT pg_drop_replication_slot('saved')")
    environment.start_instances()
    yield


_WEIGHTS: dict[Fault, int] = {
    kill_walpost: 6,
    stop_walpost: 2,
    suspend_walpost: 3,
    kill_broker: 1,
    move_leaders: 2,
    disconnect_kafka: 2,
    black_hole_kafka: 3,
    lose_kafka_replies: 2,
    delete_topic: 1,
    recreate_topic: 1,
    throttle_producer: 1,
    disconnect_postgres: 1,
    black_hole_postgres: 2,
    terminate_walsender: 2,
    crash_postgres: 3,
    restart_postgres: 1,
    insert_bad_events: 3,
    advance_slot: 1,
}
KINDS = {fault.__name__.replace("_", "-"): fault for fault in _WEIGHTS}


def generate_fault_names(rng: random.Random, kinds: Sequence[str]) -> Iterator[str]:
    """Each kind once, so that a short run has them all, and then in weighted random order."""
    yield from rng.sample(kinds, len(kinds))
    counts = [_WEIGHTS[KINDS[kind]] for kind in kinds]
    while True:
        yield from rng.sample(kinds, sum(counts), counts=counts)


BACKLOG_FLAGS = ("--catch-up-after", "128KB", "--max-buffer", "256MB")
BULK_READ_MESSAGE = "reading the backlog in bulk"

_BACKLOG = """DO $$ BEGIN
    FOR n IN 1..{events} LOOP
        PERFORM insert_event(nextval('event_ids'), (ARRAY{types})[1 + n % 3], 'backlog-' || n % 50);
        IF n % 10 < 5 THEN COMMIT; END IF;
        IF n % 300 = 0 THEN CHECKPOINT; END IF; -- an LSN that the slot can restart from
    END LOOP;
END $$"""


def _advance_restart_lsn(environment: Environment) -> None:
    """walpost does not read in bulk while restart_lsn is far behind confirmed_flush_lsn."""
    current_lsn = environment.db.get_lsn()

    def has_advanced() -> bool:
        environment.db.run_sql("CHECKPOINT")
        environment.wait_progress()
        return environment.outbox.get_slot().restart >= current_lsn

    wait_until(has_advanced, "restart_lsn to advance")


def build_backlog(environment: Environment, rng: random.Random, events: int) -> None:
    """Blocks the replication stream while `events` are inserted, then throttles it so that the
    backlog lasts a second or two. Returns at a random time before, during or after the catch-up."""
    written = threading.Event()

    def throttle(connection: ProxyConnection, is_request: bool, data: bytes) -> bytes:
        if is_request or connection.drop_replies:
            return data
        written.wait()
        for start in range(0, len(data), 8192):
            chunk = data[start : start + 8192]
            connection.client.sendall(chunk)
            time.sleep(len(chunk) / (events * 100))
        return b""

    def count_bulk_reads() -> int:
        return sum(
            instance.relay.log.count(BULK_READ_MESSAGE) for instance in environment.instances
        )

    for instance in environment.instances:
        instance.proxy.restore()
    _advance_restart_lsn(environment)
    for instance in environment.instances:
        instance.proxy.interceptor = throttle
    environment.db.run_sql(_BACKLOG.format(events=events, types=list(TYPES)))
    end, before = environment.db.get_lsn(), count_bulk_reads()
    written.set()
    if rng.random() < 0.9:
        wait_until(
            lambda: count_bulk_reads() > before or environment.outbox.get_slot().confirmed >= end,
            "a catch-up",
        )
    time.sleep(rng.uniform(0, 0.6))

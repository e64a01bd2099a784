"""`walpost run`: committed rows reach Kafka, and the slot moves only after they have."""

import random
import re
import signal
from pathlib import Path

import pytest

from stack import Writers, assert_remains_true, run_java_source, wait_until


def test_the_default_record_has_the_expected_topic_key_value_and_headers(empty_outbox, name):
    outbox = empty_outbox.create(
        """CREATE TABLE outbox (id uuid PRIMARY KEY, aggregatetype varchar(255),
           aggregateid varchar(255), type varchar(255), payload jsonb)"""
    )
    del outbox.env["WALPOST_TOPIC"]
    event_id = "0b0e7f0c-58a1-4c0f-9d55-3f6f6f1f2a10"
    row = [event_id, name.upper(), "42", "Placed", '{"total":1.50}']
    outbox.db.run_sql("INSERT INTO outbox VALUES (%s, %s, %s, %s, %s)", row)
    outbox.call("run", "--until-caught-up")
    (record,) = outbox.kafka.read(f"outbox.event.{name.upper()}")
    assert (record.key, record.value) == (b"42", b'{"total": 1.50}')
    assert record.headers == [("id", event_id.encode()), ("type", b"Placed")]


def test_concurrent_writers_lose_nothing_and_keep_order(outbox):
    outbox.start()
    with Writers(outbox.db.get_conninfo(), threads=8, rate=1000) as writers:
        writers.wait_commits(1000)
    assert writers.rollbacks > 0
    assert outbox.wait_complete().duplicates == 0


def test_key_partitioning_matches_the_java_client(outbox):
    rng = random.Random(1)
    keys = ["", *("".join(rng.choices("ab0-é漢🙂", k=rng.randint(1, 20))) for _ in range(1000))]
    outbox.kafka.create_topics(outbox.get_topic(), partitions=12)
    outbox.db.run_sql(
        "SELECT insert_event(n, 'order', key) FROM unnest(%s::text[]) WITH ORDINALITY k(key, n)",
        [keys],
    )
    source = Path(__file__).with_name("JavaPartitions.java")
    java = run_java_source(source, 12, stdin="".join(f"{key.encode().hex()}\n" for key in keys))
    records = sorted(outbox.drain(), key=lambda record: int(record.id))
    assert [(record.key.decode(), record.partition) for record in records] == list(
        zip(keys, map(int, java.split()), strict=True)
    )


def test_repeated_kill_loses_nothing(outbox, writers):
    rng = random.Random(1)
    for _ in range(6):
        relay = outbox.start()
        writers.wait_commits(rng.randint(1, 80))
        relay.kill()
    writers.close()
    outbox.start()
    outbox.wait_complete()


def test_restarts_by_sigterm_send_no_duplicate(outbox, writers):
    for _ in range(4):
        relay = outbox.start()
        writers.wait_commits(40)
        assert relay.stop() == 0
    writers.close()
    outbox.start()
    assert outbox.wait_complete().duplicates == 0


def test_sigterm_finishes_the_open_transaction(outbox):
    outbox.insert_events(50_000)
    relay = outbox.start("--max-buffer", "1MB", ready=False)
    with outbox.kafka.create_reader(prefix=outbox.prefix) as reader:
        reader.read_until(bool)
    assert relay.stop() == 0
    assert outbox.wait_complete().duplicates == 0
    assert len(outbox.drain()) == 50_000


def test_a_backlog_for_many_partitions_keeps_its_order_and_gets_a_larger_buffer(outbox):
    outbox.kafka.create_topics(outbox.get_topic(), partitions=320)
    outbox.insert_events(60_000, keys=5000)
    relay = outbox.start()
    assert outbox.wait_complete().duplicates == 0
    assert relay.get_metric("buffer_limit_bytes") == 20 << 20
    relay.wait_for(lambda: relay.get_metric("buffer_bytes") == 0, "the buffer to be empty")


def test_sigterm_waits_for_kafka_and_a_second_signal_does_not(outbox):
    relay = outbox.start("--drain-timeout", "600s", proxied=True)
    outbox.kafka.drop_traffic()
    lsn = outbox.insert_event(1)
    outbox.wait_sent(lsn)
    assert_remains_true(lambda: outbox.get_slot().confirmed < lsn, 0.5, "the slot does not advance")
    relay.signal(signal.SIGTERM)
    assert_remains_true(lambda: relay.running, 1, "walpost waits for Kafka")
    relay.stop()
    assert outbox.get_slot().confirmed < lsn
    assert [record.id for record in outbox.drain()] == ["1"]


def test_a_broker_restart_causes_no_loss_or_duplicate(new_outbox, new_kafka):
    outbox = new_outbox(kafka=new_kafka())
    relay = outbox.start()
    with Writers(outbox.db.get_conninfo()) as writers:
        outbox.read(count=50)
        outbox.kafka.stop()
        writers.wait_commits(50)
        outbox.kafka.start()
        writers.wait_commits(50)
    assert outbox.wait_complete().duplicates == 0
    assert relay.stop() == 0


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_postgres_restart_causes_no_loss_or_duplicate(outbox, writers, mode):
    relay = outbox.start()
    for _ in range(2):
        writers.wait_commits(50)
        outbox.db.server.restart(mode)
        wait_until(lambda: outbox.get_slot().pid, "walpost to stream again")
    writers.wait_commits(50)
    writers.close()
    assert outbox.wait_complete().duplicates == 0
    assert relay.stop() == 0


def test_unrelated_wal_does_not_advance_the_slot_while_kafka_is_unreachable(outbox):
    outbox.start(proxied=True)
    outbox.wait_confirmed(outbox.insert_event(1))
    outbox.kafka.drop_traffic()
    lsn = outbox.insert_event(2)
    outbox.wait_sent(outbox.write_unrelated_wal())
    assert_remains_true(
        lambda: outbox.write_unrelated_wal(100) and outbox.get_slot().confirmed < lsn,
        3,
        "the slot does not advance",
    )
    assert outbox.read_ids() == [1]
    outbox.kafka.restore()
    outbox.wait_confirmed()
    assert outbox.read_ids() == [1, 2]


def test_unrelated_wal_advances_the_slot_while_the_outbox_is_idle(outbox, new_outbox):
    outbox.start()
    outbox.insert_event(1)
    outbox.wait_confirmed(outbox.write_unrelated_wal())
    outbox.wait_confirmed(new_outbox().write_unrelated_wal())
    assert outbox.read_ids() == [1]


def test_two_million_events_in_one_transaction_fit_in_64_mb(new_outbox, new_postgres, release):
    count = 2_000_000
    outbox = new_outbox(postgres=new_postgres())
    outbox.db.run_sql("ALTER TABLE outbox DROP CONSTRAINT outbox_pkey")
    outbox.db.run_sql(
        "INSERT INTO outbox SELECT n, 'order', n %% 1000, '{}' FROM generate_series(1, %s) n",
        [count],
    )
    lsn = outbox.db.get_lsn()
    relay = outbox.start(binary=release)
    outbox.wait_confirmed(lsn, timeout=300)
    assert relay.get_peak_rss() < 64_000_000

    assert sum(outbox.kafka.fetch_end_offsets(outbox.get_topic()).values()) == count
    seen = bytearray(count)
    with outbox.kafka.create_reader(outbox.get_topic()) as reader:
        while 0 in seen:
            for record in reader.read_until(bool):
                seen[int(record.id) - 1] = 1
            reader.records.clear()
    outbox.kafka.delete_topics(outbox.get_topic())


def test_a_slot_and_all_tables_publication_created_by_debezium_are_usable(empty_outbox):
    outbox, db = empty_outbox, empty_outbox.db
    outbox.create()
    db.run_sql("CREATE PUBLICATION dbz_publication FOR ALL TABLES")
    outbox.drop_slot()
    outbox.create_slot()
    db.run_sql(
        """CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (1);
           CREATE SCHEMA other; CREATE TABLE other.outbox (LIKE outbox);
           INSERT INTO other.outbox VALUES (9, 'order', 'k', '{}');
           SELECT insert_event(1); UPDATE outbox SET payload = '[]'; UPDATE orders SET id = 2;
           DELETE FROM outbox; SELECT insert_event(2); TRUNCATE outbox, orders;
           SELECT insert_event(3)"""
    )
    records = outbox.drain("--publication", "dbz_publication")
    assert [record.value for record in records] == [b'{"n": 1}', b'{"n": 2}', b'{"n": 3}']


def test_insert_and_delete_in_one_transaction_give_one_record(outbox):
    outbox.db.run_sql("BEGIN; SELECT insert_event(1); DELETE FROM outbox; COMMIT")
    assert [record.value for record in outbox.drain()] == [b'{"n": 1}']


PARTITIONED = """
CREATE TABLE outbox (id bigint, aggregate_type text, aggregate_id text, payload jsonb)
    PARTITION BY RANGE (id);
CREATE TABLE outbox_1 PARTITION OF outbox FOR VALUES FROM (0) TO (10)"""


def test_partitions_can_be_attached_and_dropped_while_streaming(empty_outbox):
    outbox = empty_outbox.create(PARTITIONED)
    relay = outbox.start()
    outbox.wait_confirmed(outbox.insert_event(1))
    outbox.db.run_sql(
        """CREATE TABLE outbox_2 (payload jsonb, aggregate_id text, aggregate_type text, id bigint);
           ALTER TABLE outbox ATTACH PARTITION outbox_2 FOR VALUES FROM (10) TO (20);
           DROP TABLE outbox_1"""
    )
    outbox.insert_event(11)
    assert [(r.id, r.value) for r in outbox.read(2)] == [("1", b'{"n": 1}'), ("11", b'{"n": 11}')]
    assert relay.stop() == 0


def test_partitioned_outbox_must_be_published_by_its_root(empty_outbox):
    outbox = empty_outbox.create(PARTITIONED)
    outbox.db.run_sql(f"ALTER PUBLICATION {outbox.name} SET (publish_via_partition_root = false)")
    log = outbox.call("run", code=78).log
    assert "ALTER PUBLICATION" in log
    assert "publish_via_partition_root" in log


def test_columns_can_change_while_streaming(outbox):
    outbox.start()
    outbox.wait_confirmed(outbox.insert_event(1))
    outbox.db.run_sql(
        """ALTER TABLE outbox ADD COLUMN tenant text DEFAULT 'x'; SELECT insert_event(2);
           ALTER TABLE outbox DROP COLUMN aggregate_id, ADD COLUMN aggregate_id text;
           SELECT insert_event(3);
           ALTER TABLE outbox ADD COLUMN event_type text DEFAULT 'Late'; SELECT insert_event(4)"""
    )
    assert [(r.id, r.key, r.value, r.get_header("type")) for r in outbox.read(4)] == [
        ("1", b"k", b'{"n": 1}', None),
        ("2", b"k", b'{"n": 2}', None),
        ("3", b"k", b'{"n": 3}', None),
        ("4", b"k", b'{"n": 4}', b"Late"),
    ]


@pytest.mark.parametrize("bad_type", ["not legal!", None])
def test_a_bad_event_stops_the_relay_without_advancing_the_slot(outbox, bad_type):
    outbox.insert_event(1)
    insert_bad_event = "INSERT INTO outbox VALUES (778899, %s, 'k', '\"private\"')"
    with outbox.db.connect(autocommit=False) as session:
        session.execute("SELECT insert_event(2)")
        session.execute(insert_bad_event, [bad_type])
        session.execute("SELECT insert_event(3)")
    lsn = outbox.db.get_lsn()
    outbox.insert_event(4)
    for _ in range(2):
        relay = outbox.call("run", code=65)
        line = relay.wait_for_log("778899")
        assert re.search(r"\b[0-9A-F]+/[0-9A-F]+\b", line), "no position"
        assert re.search("topic|aggregate_type", line), "no cause"
        assert "private" not in relay.log
        assert outbox.get_slot().confirmed < lsn
    delivered = outbox.read_ids()
    assert delivered[:2] == [1, 2]
    assert set(delivered[2:]) <= {2}


def test_health_and_readiness_follow_both_servers(outbox):
    postgres, broker = outbox.db.server.proxy, outbox.kafka.brokers[0].proxy
    postgres.refuse()
    broker.refuse()
    conninfo = outbox.db.get_conninfo(port=postgres.port)
    relay = outbox.start("--postgres", conninfo, proxied=True, ready=False)
    assert relay.wait_not_ready().strip()
    postgres.restore()
    broker.restore()
    for event_id, connection in enumerate((postgres, broker)):
        relay.wait_ready()
        connection.refuse()
        outbox.insert_event(event_id)
        assert relay.wait_not_ready().strip()
        assert relay.get("/healthz")[0] == 200
        connection.restore()
    relay.wait_ready()
    assert outbox.wait_complete().duplicates == 0


def test_until_caught_up_exits_under_concurrent_writes(outbox, writers):
    writers.wait_commits(50)
    before = outbox.get_committed_events()
    records = outbox.drain()
    assert {event.id for event in before} <= {record.id for record in records}
    writers.close()
    outbox.drain()
    assert outbox.wait_complete().duplicates == 0


def test_first_writes_to_new_partitions_are_not_lost(outbox):
    """A new partition is in the metadata before its leader takes writes. If a first request is
    refused and the next, already in flight, succeeds, librdkafka reports success for both."""
    outbox.db.run_sql(
        """CREATE PROCEDURE burst(kind text) LANGUAGE plpgsql AS $$ BEGIN
               FOR n IN 1..30 LOOP
                   PERFORM insert_event(nextval('event_ids'), kind, 'k' || n); COMMIT;
                   PERFORM pg_sleep(0.0001);
               END LOOP;
           END $$"""
    )
    relay = outbox.start()
    outbox.wait_confirmed(outbox.insert_event(1))
    with outbox.db.connect() as session:
        for number in range(20):
            outbox.kafka.create_topics(outbox.get_topic(f"new{number}"), partitions=10, wait=False)
            session.execute(f"CALL burst('new{number}')")
            outbox.wait_confirmed()
    assert relay.stop() == 0
    assert outbox.wait_complete().duplicates == 0
    outbox.kafka.delete_topics(*outbox.kafka.list_topics(outbox.prefix))

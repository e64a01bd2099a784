"""A running relay recovers by itself from rejected writes, outages and topic changes in Kafka."""

import re
import signal
import struct

import pytest
from confluent_kafka.admin import NewPartitions

from stack import Kafka, Writers, assert_remains_true
from stack.interceptors import drop_traffic_at

NO_AUTO_CREATION = ["-X", "allow.auto.create.topics=false"]

# A record batch starts with offset 0, its length, a leader epoch and the magic byte.
BATCH_HEADER = re.compile(rb"\0{8}(\0\0.[^\0])(?:\0{4}|\xff{4})\x02", re.DOTALL)


def compute_crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def corrupt_payload(request):
    return request.replace(b'{"n": 2}', b'{"n": 9}')


def skip_sequence_numbers(request):
    match = BATCH_HEADER.search(request)
    start, request = match.start(), bytearray(request)
    struct.pack_into(">i", request, start + 53, 1000)
    end = start + 12 + int.from_bytes(match[1], "big")
    struct.pack_into(">I", request, start + 17, compute_crc32c(request[start + 21 : end]))
    return bytes(request)


@pytest.mark.parametrize("alter_request", [corrupt_payload, skip_sequence_numbers])
def test_a_rejected_write_is_retried_in_order(outbox, alter_request, exactly_once):
    altered = []

    def alter_first_request(connection, is_request, data):
        if is_request and b'{"n": 2}' in data and not altered:
            altered.append(data)
            return alter_request(data)
        return data

    dead_letter_topic = f"{outbox.name}-dead-letters"
    relay = outbox.set_exactly_once(exactly_once).start(
        "--dead-letter-topic", dead_letter_topic, proxied=True
    )
    outbox.wait_confirmed(outbox.insert_event(1))
    outbox.kafka.brokers[0].proxy.interceptor = alter_first_request
    outbox.db.run_sql(
        "BEGIN; SELECT insert_event(2); COMMIT; BEGIN; SELECT insert_event(3); COMMIT;"
        " SELECT insert_event(4)"
    )
    outbox.wait_confirmed()
    assert altered
    assert outbox.read_ids(4) == [1, 2, 3, 4]
    assert relay.wait_ready().get_metric("dead_letters_total") == 0


def test_disconnects_before_and_after_a_write_cause_no_duplicate(outbox, writers, exactly_once):
    writes, unanswered = [], set()

    def close_some_connections(connection, is_request, data):
        if connection in unanswered and not is_request:
            connection.close()
        elif is_request and b'{"n": ' in data:
            writes.append(connection)
            if len(writes) in (10, 30, 50):
                connection.close()
            elif len(writes) in (20, 40, 60):
                unanswered.add(connection)
        return data

    outbox.kafka.brokers[0].proxy.interceptor = close_some_connections
    relay = outbox.set_exactly_once(exactly_once).start(proxied=True)
    relay.wait_for(lambda: len(writes) > 60, "every fault")
    writers.close()
    assert outbox.wait_complete().duplicates == 0


def test_requests_with_old_timestamps_are_not_pipelined(outbox):
    """The broker may have expired the producer's state, and would accept them in any order."""
    outbox.db.run_sql("ALTER TABLE outbox ADD happened_at timestamptz DEFAULT '2020-01-01Z'")
    relay = outbox.start("--timestamp", "happened_at", proxied=True)
    outbox.wait_confirmed(outbox.insert_event(1))
    requests = bytearray()

    def drop_responses(connection, is_request, data):
        if is_request:
            requests.extend(data)
        return data if is_request or b'{"n": 2}' not in requests else b""

    outbox.kafka.brokers[0].proxy.interceptor = drop_responses
    outbox.insert_event(2)
    relay.wait_for(lambda: b'{"n": 2}' in requests, "the first request")
    outbox.wait_sent(outbox.insert_event(3))
    assert_remains_true(lambda: b'{"n": 3}' not in requests, 0.5)
    outbox.kafka.restore()
    outbox.kafka.brokers[0].proxy.disconnect()
    outbox.wait_complete()


def test_outages_longer_than_every_timeout_keep_the_order(outbox):
    broker = outbox.kafka.brokers[0].process
    timeouts = ["-X", "request.timeout.ms=300", "-X", "socket.timeout.ms=600"]
    relay = outbox.start(*timeouts, proxied=True)
    with Writers(outbox.db.get_conninfo(), keys=1, rate=50) as writers:
        outbox.read(10)
        broker.signal(signal.SIGSTOP)
        writers.wait_commits(70)
        broker.signal(signal.SIGCONT)
        outbox.wait_confirmed()
        outbox.kafka.drop_traffic()
        relay.wait_reason("Kafka")
        outbox.kafka.restore()
        writers.wait_commits(10)
    outbox.wait_complete()
    relay.wait_ready()


def test_a_missing_topic_blocks_the_slot_while_later_events_are_acknowledged(outbox):
    outbox.kafka.create_topics(outbox.get_topic())
    flags = [*NO_AUTO_CREATION, "--dead-letter-topic", f"{outbox.name}-dead-letters"]
    relay = outbox.start(*flags)
    outbox.db.run_sql("SELECT insert_event(1, 'new'), insert_event(2)")
    lsn = outbox.db.get_lsn()
    outbox.insert_event(3)
    assert outbox.read_ids(2) == [2, 3]
    relay.wait_reason(outbox.get_topic("new"))
    relay.wait_for_log("--create-topics")
    assert outbox.get_slot().confirmed < lsn
    relay.kill()

    relay = outbox.start(*flags, ready=False)
    relay.wait_reason(outbox.get_topic("new"))
    outbox.insert_event(4, "new")
    outbox.kafka.create_topics(outbox.get_topic("new"))
    outbox.wait_complete()
    assert relay.wait_ready().get_metric("dead_letters_total") == 0


def test_a_backlog_for_a_stalled_broker_stays_within_the_buffer(outbox):
    outbox.kafka.create_topics(outbox.get_topic(), partitions=200)
    drop_traffic_at(outbox.kafka, b'{"n": 60000}')
    outbox.insert_events(120_000, keys=5000)
    relay = outbox.start("--max-buffer", "4MB", proxied=True, ready=False)
    relay.wait_reason("acknowledged")
    assert 3 << 20 < relay.get_metric("buffer_bytes") < 4.5 * (1 << 20)


def test_delivery_resumes_when_a_topic_is_recreated_with_fewer_partitions(outbox):
    outbox.kafka.create_topics(outbox.get_topic(), partitions=6)
    relay = outbox.start(*NO_AUTO_CREATION)
    outbox.insert_events(50)
    outbox.wait_confirmed()
    outbox.kafka.delete_topics(outbox.get_topic())
    outbox.db.run_sql("DELETE FROM outbox")
    outbox.insert_events(50)
    lsn = outbox.db.get_lsn()
    relay.wait_reason(outbox.get_topic())
    assert outbox.get_slot().confirmed < lsn
    outbox.kafka.create_topics(outbox.get_topic(), partitions=2)
    outbox.insert_events(50)
    outbox.wait_complete()
    relay.wait_ready()


def test_a_topic_that_gains_partitions_is_reported_and_uses_them(outbox):
    outbox.kafka.create_topics(outbox.get_topic(), partitions=1)
    relay = outbox.start(proxied=True)
    outbox.wait_confirmed(outbox.insert_event(1))
    (future,) = outbox.kafka.admin.create_partitions(
        [NewPartitions(outbox.get_topic(), 4)]
    ).values()
    future.result()
    relay.wait_for(
        lambda: len(outbox.kafka.fetch_end_offsets(outbox.get_topic())) == 4, "the partitions"
    )
    outbox.kafka.brokers[0].proxy.disconnect()  # forces a metadata refresh, otherwise due in 30 s
    assert "order" in relay.wait_for_log("from 1 to 4 partitions")
    outbox.insert_events(100)
    assert {record.partition for record in outbox.read(101)} == {0, 1, 2, 3}


@pytest.fixture(scope="module")
def three_brokers():
    with Kafka(3, {"default.replication.factor": 1, "min.insync.replicas": 1}) as cluster:
        yield cluster


def test_internal_topics_are_replicated_and_an_unreplicated_topic_is_reported(
    new_outbox, three_brokers
):
    outbox = new_outbox(kafka=three_brokers)
    topic = f"{outbox.name}-dead-letters"
    relay = outbox.start("--dead-letter-topic", topic)
    outbox.wait_confirmed(outbox.insert_event(1))
    relay.wait_for_log(f'topic "{outbox.get_topic()}" has one replica')
    assert len(three_brokers.fetch_metadata().topics[topic].partitions[0].replicas) == 3


def test_a_stalled_or_killed_leader_loses_no_event(new_outbox, three_brokers):
    kafka = three_brokers
    outbox = new_outbox(kafka=kafka)
    kafka.create_topics(outbox.get_topic("slow"), replicas=[[1, 2, 3]])
    kafka.create_topics(outbox.get_topic("fast"), replicas=[[2, 3, 1]])
    relay = outbox.start(proxied=True)
    outbox.insert_event(1, "slow")
    outbox.wait_confirmed(outbox.insert_event(2, "fast"))
    kafka.brokers[0].proxy.drop_traffic()
    lsn = outbox.insert_event(3, "slow")
    outbox.insert_event(4, "fast")
    assert sorted(outbox.read_ids(3)) == [1, 2, 4]
    assert_remains_true(lambda: outbox.get_slot().confirmed < lsn, 1.5, "the slot does not advance")
    relay.kill()
    kafka.restore()

    outbox.start()
    outbox.wait_confirmed()
    duplicate_count = outbox.wait_complete().duplicates
    with Writers(outbox.db.get_conninfo(), types=("slow", "fast"), rate=50) as writers:
        writers.wait_commits(20)
        kafka.brokers[0].kill()
        writers.wait_commits(20)
    outbox.wait_confirmed()
    assert outbox.wait_complete().duplicates == duplicate_count

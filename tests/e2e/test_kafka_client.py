"""Topics that walpost creates, `check` without authentication, and incompatible brokers."""

import contextlib
import ctypes
import ctypes.util
import functools

import pytest
from confluent_kafka import KafkaError
from confluent_kafka.admin import ConfigResource

from stack import assert_remains_true, reserve_port, wait_until
from stack.commands import run_check

PRODUCE_API_KEY = 0


def test_topics_are_created_with_the_configured_settings(outbox, kafka):
    flags = ["--create-topics", "--partitions", "5", "--topic-config", "retention.ms=123456789"]
    outbox.insert_event(1, "a")
    outbox.insert_event(2, "b")
    assert sorted(record.id for record in outbox.drain(*flags)) == ["1", "2"]
    for topic in (outbox.get_topic("a"), outbox.get_topic("b")):
        assert len(kafka.fetch_metadata().topics[topic].partitions) == 5
        (future,) = kafka.admin.describe_configs([ConfigResource("topic", topic)]).values()
        assert future.result()["retention.ms"].value == "123456789"


def test_topics_that_cannot_be_created_are_explained(outbox):
    flags = ["--create-topics", "--replication-factor", "3"]
    assert "Check --partitions, --replication-factor" in run_check(outbox, *flags, code=78)
    lsn = outbox.insert_event(1)
    outbox.start(*flags, ready=False).wait_for_log(f'cannot create topic "{outbox.get_topic()}"')
    assert outbox.get_slot().confirmed < lsn


def test_check_changes_nothing(outbox, kafka, name):
    flags = ["--dead-letter-topic", f"{name}-dead-letters", "--topic", outbox.get_topic()]
    flags += ["--exactly-once", "--checkpoint-topic", f"{name}-checkpoints"]
    assert f'no topic "{outbox.get_topic()}" exists' in run_check(outbox, *flags)
    run_check(outbox, *flags, "--create-topics")
    assert kafka.list_topics(name) == []

    relay = outbox.start(*flags)
    outbox.wait_confirmed(outbox.insert_event(1))
    assert "topic" not in run_check(outbox, *flags).lower().replace("topics", "")
    outbox.wait_confirmed(outbox.insert_event(2))
    assert [record.id for record in outbox.read()] == ["1", "2"]
    assert "fenced" not in relay.log


def test_check_reports_why_kafka_is_unreachable(outbox):
    output = run_check(outbox, "--brokers", f"127.0.0.1:{reserve_port()}", code=69)
    assert "could not reach Kafka at 127.0.0.1" in output
    assert "Connection refused" in output


def test_check_warns_of_topics_that_could_lose_events(new_kafka, new_outbox):
    kafka = new_kafka(3)
    outbox = new_outbox(kafka=kafka)
    topic = outbox.get_topic
    create = functools.partial(kafka.create_topics, wait=False)
    create(topic("durable"))
    create(topic("single"), replicas=[[1]], config={"min.insync.replicas": 1})
    create(topic("lax1"), topic("lax2"), config={"min.insync.replicas": 1})
    create(topic("unwritable"), config={"min.insync.replicas": 4})
    create(topic("strict"), config={"min.insync.replicas": 3})
    create(topic("unclean"), config={"unclean.leader.election.enable": "true"})

    # Each broker learns of the topics in the order of their creation.
    output = wait_until(lambda: "unclean leader" in (text := run_check(outbox)) and text)
    assert f'topic "{topic("single")}" has one replica' in output
    assert "(and 1 more) has min.insync.replicas=1" in output
    assert "--add-config min.insync.replicas=2" in output
    assert f'topic "{topic("unwritable")}" has fewer replicas than min.insync.replicas' in output
    assert f'topic "{topic("unclean")}" allows unclean leader elections' in output
    assert topic("durable") not in output
    outbox.start().wait_for_log("has one replica")

    kafka.brokers[2].stop()
    under_replicated_message = f'topic "{topic("strict")}" has fewer replicas in sync'
    wait_until(
        lambda: under_replicated_message in run_check(outbox, "--topic", topic("strict"), code=None)
    )


def test_idle_connections_are_closed_after_connections_max_idle_ms(outbox, kafka):
    outbox.kafka.create_topics(outbox.get_topic())
    proxy = kafka.brokers[0].proxy
    relay = outbox.start("-X", "connections.max.idle.ms=1000", proxied=True)
    outbox.wait_confirmed(outbox.insert_event(1))
    used = set(proxy.connections)
    wait_until(lambda: not used & set(proxy.connections), "the idle connections to close")
    outbox.insert_event(2)
    assert outbox.wait_complete().duplicates == 0
    relay.wait_ready()


def test_a_half_open_connection_is_replaced(outbox, kafka):
    outbox.start("-X", "socket.timeout.ms=2000", proxied=True)
    outbox.wait_confirmed(outbox.insert_event(1))
    kafka.brokers[0].proxy.black_hole()
    outbox.insert_event(2)
    assert outbox.wait_complete().duplicates == 0


@contextlib.contextmanager
def start_mock_cluster(api_key, error):
    """Yield the address of a librdkafka mock cluster that answers `api_key` with `error`."""
    library = ctypes.CDLL(ctypes.util.find_library("rdkafka"))

    def call(name, *arguments):
        function = getattr(library, f"rd_kafka_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    client = call("new", 0, None, None, ctypes.c_size_t(0))
    cluster = call("mock_cluster_new", client, 1)
    errors = (ctypes.c_int * 1000)(*[error] * 1000)
    call("mock_push_request_errors_array", cluster, api_key, ctypes.c_size_t(len(errors)), errors)
    yield ctypes.string_at(call("mock_cluster_bootstraps", cluster)).decode()
    call("mock_cluster_destroy", cluster)
    call("destroy", client)


@pytest.fixture
def broker_without_codecs():
    with start_mock_cluster(PRODUCE_API_KEY, KafkaError.UNSUPPORTED_COMPRESSION_TYPE) as address:
        yield address


def test_a_rejected_codec_does_not_make_a_bad_event(outbox, broker_without_codecs):
    lsn = outbox.insert_event(1)
    flags = ["--brokers", broker_without_codecs, "-X", "compression.type=lz4"]
    relay = outbox.start(*flags, ready=False)
    relay.wait_for_log("-X compression.type")
    assert_remains_true(lambda: relay.running and outbox.get_slot().confirmed < lsn, 2)
    relay.wait_not_ready()


def test_check_sends_no_probe_to_another_kind_of_broker(outbox, broker_without_codecs):
    assert "may not be Apache Kafka" in run_check(outbox, "--brokers", broker_without_codecs)

"""Topics that are missing, deleted or recreated, a replaced cluster, and quotas."""

import json

import pytest
from confluent_kafka.admin import ConfigResource

from stack import assert_remains_true

NO_AUTO_CREATION = ["-X", "allow.auto.create.topics=false"]


def get_cleanup_policy(kafka, topic):
    (future,) = kafka.admin.describe_configs([ConfigResource("topic", topic)]).values()
    return future.result()["cleanup.policy"].value


def list_dead_letter_ids(outbox):
    lines = outbox.call("dead-letters", "list", "--json").output.splitlines()
    return sorted(json.loads(line)["id"] for line in lines)


@pytest.fixture
def dead_letter_topic(outbox):
    outbox.env["WALPOST_DEAD_LETTER_TOPIC"] = f"{outbox.name}-dead-letters"
    return outbox.env["WALPOST_DEAD_LETTER_TOPIC"]


def test_a_deleted_dead_letter_topic_is_recreated_with_compaction(
    outbox, dead_letter_topic, exactly_once
):
    relay = outbox.set_exactly_once(exactly_once).start()
    for event_id in (1, 2):  # before the producer has used the topic, and after
        outbox.kafka.delete_topics(dead_letter_topic)
        outbox.wait_confirmed(outbox.insert_event(event_id, "illegal name"))
        assert get_cleanup_policy(outbox.kafka, dead_letter_topic) == "compact"
        assert list_dead_letter_ids(outbox) == [str(event_id)]
    relay.wait_ready()


def test_a_dead_letter_is_not_confirmed_into_a_topic_that_expires_it(outbox, dead_letter_topic):
    relay = outbox.start()
    outbox.kafka.delete_topics(dead_letter_topic)
    outbox.kafka.create_topics(dead_letter_topic, partitions=1)
    lsn = outbox.insert_event(1, "illegal name")
    relay.wait_reason("must be compacted")
    assert_remains_true(lambda: outbox.get_slot().confirmed < lsn, 0.5)
    outbox.kafka.delete_topics(dead_letter_topic)
    outbox.wait_confirmed(lsn)
    assert list_dead_letter_ids(outbox) == ["1"]


def test_a_deleted_checkpoint_topic_is_recreated_with_no_duplicate(outbox):
    relay = outbox.set_exactly_once().start()
    topic = outbox.env["WALPOST_CHECKPOINT_TOPIC"]
    outbox.wait_confirmed(outbox.insert_event(1))
    outbox.kafka.delete_topics(topic)
    outbox.wait_confirmed(outbox.insert_event(2))
    assert get_cleanup_policy(outbox.kafka, topic) == "compact"
    assert outbox.read_ids(2) == [1, 2]
    relay.wait_ready()


def test_a_topic_recreated_with_fewer_partitions_gets_each_key_in_its_new_partition(
    outbox, exactly_once
):
    topic = outbox.get_topic()
    outbox.kafka.create_topics(topic, partitions=3)
    relay = outbox.set_exactly_once(exactly_once).start(*NO_AUTO_CREATION)
    # murmur2 maps this key to partition 0 of 3, and to partition 1 of 2.
    key = "k2"
    outbox.wait_confirmed(outbox.insert_event(1, key=key))
    assert [record.partition for record in outbox.read(1)] == [0]
    outbox.kafka.delete_topics(topic)
    outbox.kafka.create_topics(topic, partitions=2)
    outbox.wait_confirmed(outbox.insert_event(2, key=key))
    outbox.wait_confirmed(outbox.insert_event(3, key=key))
    assert [record.id for record in outbox.read(2) if record.partition == 1] == ["2", "3"]
    assert not exactly_once or outbox.read_ids() == [2, 3]
    relay.wait_ready()


def test_a_deleted_topic_delays_no_other_topic(outbox):
    outbox.kafka.create_topics(outbox.get_topic(), outbox.get_topic("deleted"))
    relay = outbox.start(*NO_AUTO_CREATION)
    outbox.wait_confirmed(outbox.insert_event(1, "deleted"))
    outbox.kafka.delete_topics(outbox.get_topic("deleted"))
    outbox.insert_event(2, "deleted")
    relay.wait_reason("does not exist")
    outbox.insert_event(3)
    assert outbox.read_ids(1) == [3]
    relay.kill()


def test_many_missing_topics_do_not_delay_another_topic(outbox):
    outbox.kafka.create_topics(outbox.get_topic())
    relay = outbox.start(*NO_AUTO_CREATION, "--max-buffer", "64MB")
    outbox.db.run_sql("SELECT insert_event(n, 'missing' || n) FROM generate_series(2, 20001) n")
    relay.wait_reason("does not exist")
    outbox.insert_event(1)
    assert outbox.read_ids(1) == [1]
    outbox.kafka.create_topics(outbox.get_topic("missing777"))
    assert sorted(outbox.read_ids(2)) == [1, 777]
    relay.kill()


def test_an_event_that_names_a_partition_of_a_missing_topic_delays_no_other_topic(
    outbox, dead_letter_topic
):
    outbox.db.run_sql(
        "ALTER TABLE outbox ADD part int;"
        " INSERT INTO outbox (id, aggregate_type, aggregate_id, payload, part) VALUES"
        " (1, 'new', 'k', '{}', 1), (2, 'new', 'k', '{}', 7), (3, 'order', 'k', '{}', 0)"
    )
    outbox.kafka.create_topics(outbox.get_topic())
    outbox.start(*NO_AUTO_CREATION, "--partition-column", "part", ready=False)
    assert outbox.read_ids(1) == [3]
    outbox.kafka.create_topics(outbox.get_topic("new"))
    outbox.wait_confirmed()
    assert [(r.id, r.partition) for r in outbox.kafka.read(outbox.get_topic("new"))] == [("1", 1)]
    assert list_dead_letter_ids(outbox) == ["2"]


def test_missing_topic_timeout_dead_letters_events_until_the_topic_exists(
    outbox, dead_letter_topic, exactly_once
):
    outbox.kafka.create_topics(outbox.get_topic())
    relay = outbox.set_exactly_once(exactly_once).start(
        *NO_AUTO_CREATION, "--missing-topic-timeout", "500ms"
    )
    outbox.db.run_sql("SELECT insert_event(1, 'new'), insert_event(2), insert_event(3, 'new')")
    outbox.wait_confirmed()
    relay.wait_ready()
    assert list_dead_letter_ids(outbox) == ["1", "3"]
    assert outbox.read_ids(1) == [2]
    outbox.kafka.create_topics(outbox.get_topic("new"))
    event_ids = iter(range(4, 10_000))

    def is_delivered():
        outbox.wait_confirmed(outbox.insert_event(next(event_ids), "new"))
        return outbox.kafka.read(outbox.get_topic("new"))

    relay.wait_for(is_delivered, "an event in the new topic")


def test_missing_topic_timeout_requires_a_dead_letter_topic(outbox):
    log = outbox.call("run", "--missing-topic-timeout", "1m", code=64).log
    assert "--missing-topic-timeout requires --dead-letter-topic" in log


def test_a_quota_is_reported_and_a_large_transaction_is_committed(outbox):
    outbox.kafka.set_producer_quota(outbox.name, 100_000)
    outbox.db.run_sql(
        "INSERT INTO outbox (id, aggregate_type, aggregate_id, payload) SELECT n, 'order', 'k',"
        " to_jsonb(repeat('x', 1000)) FROM generate_series(1, 9000) n"
    )
    flags = ["-X", f"client.id={outbox.name}", "-X", "transaction.timeout.ms=12000"]
    relay = outbox.set_exactly_once().start(*flags, "-X", "batch.size=50000", ready=False)
    relay.wait_for_log("Kafka throttles writes")
    assert 0 < len(outbox.read(1)) < 9000
    outbox.kafka.set_producer_quota(outbox.name, 10**9)
    assert outbox.wait_complete().duplicates == 0


def test_a_replaced_cluster_and_its_missing_coordinator_are_reported(outbox, new_kafka):
    # The new cluster has too few brokers to create __transaction_state.
    other = new_kafka(1, {"transaction.state.log.replication.factor": 3})
    dead_letter_topic = f"{outbox.name}-dead-letters"
    relay = outbox.start("--dead-letter-topic", dead_letter_topic, proxied=True)
    outbox.wait_confirmed(outbox.insert_event(1))
    proxy = outbox.kafka.brokers[0].proxy
    original_port, proxy.target_port = proxy.target_port, other.brokers[0].ports["PROXIED"]
    try:
        proxy.disconnect()
        relay.wait_for_log("the Kafka cluster was replaced")
        outbox.wait_confirmed(outbox.insert_event(2))
        assert relay.stop() == 0
    finally:
        proxy.target_port = original_port
    assert [record.id for record in other.read(outbox.get_topic(), count=1)] == ["2"]
    assert get_cleanup_policy(other, dead_letter_topic) == "compact"

    relay = outbox.set_exactly_once().start("--brokers", other.bootstrap, ready=False)
    relay.wait_reason("transaction coordinator")
    relay.wait_for_log("__transaction_state")

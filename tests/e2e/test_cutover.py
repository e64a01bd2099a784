"""The steps of docs/migrating-from-debezium.md, while writers commit without a pause."""

import json

import pytest

from stack import Relay, Writers, build_debezium_config, wait_until
from stack.connect import STRING_CONVERTER

ROUTER_PREFIX = "transforms.outbox."


class Cutover:
    """A running Debezium connector with a slot and a publication that it created."""

    def __init__(self, outbox, connect, walpost, directory):
        self.outbox, self.connect, self.walpost = outbox, connect, walpost
        self.directory = directory
        self.path = f"/connectors/{outbox.name}"
        self.config = build_debezium_config(outbox.db, outbox.name) | {
            "publication.autocreate.mode": "all_tables",
            "snapshot.mode": "initial",
            ROUTER_PREFIX + "route.by.field": "aggregate_type",
            ROUTER_PREFIX + "table.field.event.key": "aggregate_id",
            ROUTER_PREFIX + "route.topic.replacement": outbox.get_topic("${routedByValue}"),
        }
        servers = "--postgres", outbox.db.get_conninfo(), "--brokers", outbox.kafka.bootstrap
        self.flags = "--flags-file", directory / "walpost.flags", *servers

    def import_flags(self, config):
        connector, worker = self.directory / "connector.json", self.directory / "worker.properties"
        connector.write_text(json.dumps(config))
        worker.write_text(f"key.converter={STRING_CONVERTER}\nvalue.converter={STRING_CONVERTER}\n")
        imported = self.walpost("import", connector, "--worker", worker)
        assert imported.exit_code == 0
        (self.directory / "walpost.flags").write_text(imported.output)

    def call(self, command, *flags):
        result = self.walpost(command, *self.flags, *flags)
        assert result.exit_code == 0, result.output
        return result

    def start_relay(self):
        return Relay("run", *self.flags, listen=True).wait_ready()

    def stop_debezium(self):
        self.connect.call("PUT", f"{self.path}/stop")

        def has_stopped():
            status = self.connect.call("GET", f"{self.path}/status")
            return status["connector"]["state"] == "STOPPED" and not status["tasks"]

        wait_until(has_stopped, "the connector to stop")
        self.outbox.wait_slot_inactive()

    def resume_debezium(self, changes):
        self.connect.add(self.outbox.name, self.config | changes, wait=False)
        self.connect.call("PUT", f"{self.path}/resume")

    def wait_for_debezium(self):
        """Commit an event and wait until Debezium has sent it, and so all earlier ones."""
        event_id = self.outbox.db.query_value("SELECT nextval('event_ids')")
        self.outbox.insert_event(event_id)

        def has_arrived(records):
            assert not self.connect.get_failure_trace(self.outbox.name)
            return any(record.id == str(event_id) for record in records)

        with self.outbox.kafka.create_reader(self.outbox.get_topic()) as reader:
            reader.read_until(has_arrived, "Debezium to catch up")

    def wait_for_wal_release(self):
        """Debezium rejects its stored offset only after restart_lsn has passed it."""
        lsn = self.outbox.db.get_lsn()

        def is_wal_released():
            self.outbox.db.run_sql("CHECKPOINT")
            self.outbox.wait_confirmed()
            return self.outbox.get_slot().restart > lsn

        wait_until(is_wal_released, "restart_lsn to pass Debezium's offset")

    def read_ids_by_sender(self):
        """Return Debezium's ids and walpost's ids. Assert that duplicates are identical."""
        debezium_ids, walpost_ids, first = [], [], {}
        for record in self.outbox.read():
            headers = [
                header for header in record.headers if not header[0].startswith("__debezium.")
            ]
            (walpost_ids if headers == record.headers else debezium_ids).append(record.id)
            content = record.topic, record.partition, record.key, record.value, headers
            assert first.setdefault(record.id, content) == content
        return debezium_ids, walpost_ids


@pytest.fixture
def cutover(outbox, connect, walpost, tmp_path):
    outbox.drop_slot()
    outbox.db.run_sql(f"DROP PUBLICATION {outbox.name}")
    outbox.kafka.create_topics(outbox.get_topic("order"), outbox.get_topic("payment"))
    outbox.insert_events(10)
    created = Cutover(outbox, connect, walpost, tmp_path)
    connect.add(outbox.name, created.config)
    outbox.read(10)
    created.wait_for_debezium()
    yield created
    connect.remove(outbox.name)


@pytest.fixture
def active_writers(cutover, enter_context):
    writers = enter_context(Writers(cutover.outbox.db.get_conninfo(), rate=50))
    writers.wait_commits(20)
    cutover.wait_for_debezium()
    return writers


@pytest.mark.parametrize("rollback_method", ["trust_slot", "delete_offsets"])
def test_cutover_and_rollback_on_the_same_slot_lose_no_event(
    cutover, active_writers, rollback_method
):
    before = {event.id for event in cutover.outbox.get_committed_events()[:10]}
    cutover.import_flags(cutover.config)
    cutover.call("check")
    assert cutover.call("tail", "--until-caught-up").output
    cutover.stop_debezium()
    active_writers.wait_commits(20)
    relay = cutover.start_relay()
    cutover.wait_for_wal_release()

    assert relay.stop() == 0
    cutover.outbox.wait_slot_inactive()
    cutover.call("run", "--retire-checkpoint")
    active_writers.wait_commits(20)
    if rollback_method == "trust_slot":
        cutover.resume_debezium({"offset.mismatch.strategy": "trust_slot"})
    else:
        cutover.connect.call("DELETE", f"{cutover.path}/offsets")
        cutover.resume_debezium({"snapshot.mode": "no_data"})
    cutover.wait_for_debezium()
    active_writers.close()

    cutover.outbox.wait_complete()
    debezium_ids, walpost_ids = cutover.read_ids_by_sender()
    assert set(walpost_ids) - set(debezium_ids)
    assert len(walpost_ids) == len(set(walpost_ids))
    assert sum(event_id in before for event_id in debezium_ids + walpost_ids) == len(before)


def test_cutover_and_rollback_with_a_new_slot_lose_no_event(cutover, active_writers):
    """The decoderbufs procedure. Only `import` sees that plugin name; no step depends on it."""
    before = {event.id for event in cutover.outbox.get_committed_events()}
    cutover.import_flags(cutover.config | {"plugin.name": "decoderbufs"})
    cutover.call("init", "--existing-rows", "skip")
    cutover.call("check")
    cutover.wait_for_debezium()
    cutover.stop_debezium()
    active_writers.wait_commits(20)
    relay = cutover.start_relay()
    cutover.outbox.drop_slot()
    active_writers.wait_commits(20)
    [(slot,)] = cutover.outbox.db.run_sql(
        "SELECT pubname FROM pg_publication WHERE NOT puballtables"
    )
    lsn = cutover.outbox.db.get_lsn()
    wait_until(lambda: cutover.outbox.db.get_slot(slot).confirmed >= lsn, "walpost to catch up")

    assert relay.stop() == 0
    wait_until(lambda: not cutover.outbox.db.get_slot(slot).pid, "the slot to be inactive")
    cutover.connect.call("DELETE", f"{cutover.path}/offsets")
    cutover.resume_debezium(
        {"snapshot.mode": "no_data", "slot.name": slot, "publication.name": slot}
    )
    cutover.wait_for_debezium()
    active_writers.close()

    cutover.outbox.wait_complete()
    debezium_ids, walpost_ids = cutover.read_ids_by_sender()
    assert set(walpost_ids) - set(debezium_ids)
    assert set(walpost_ids) & set(debezium_ids)
    assert not set(walpost_ids) & before

"""The checkpoint of the default mode: the gaps that it shows, and what must not look like one."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from stack import assert_remains_true

STORED_CHECKPOINT = Path(__file__).parent / "stored" / "checkpoint-0.1.0.json"
UNPROTECTED = "has no checkpoint, so walpost does not detect"


@pytest.fixture
def outbox(outbox):
    outbox.checkpoint_topic = outbox.set_exactly_once(False).env["WALPOST_CHECKPOINT_TOPIC"]
    return outbox


def advance_slot(outbox):
    outbox.wait_slot_inactive()
    outbox.db.run_sql("SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", [outbox.name])


def advance_slot_past_event(outbox, event_id):
    outbox.insert_event(event_id)
    advance_slot(outbox)


def recreate_slot(outbox):
    outbox.drop_slot()
    outbox.create_slot()


def save_slot(outbox):
    """Return a function that moves the slot back to its present position."""
    copy = "SELECT pg_copy_logical_replication_slot(%s, %s)"
    outbox.db.run_sql(copy, [outbox.name, f"{outbox.name}_saved"])

    def rewind_slot():
        outbox.drop_slot()
        outbox.db.run_sql(copy, [f"{outbox.name}_saved", outbox.name])

    return rewind_slot


def write_record(outbox, key, value):
    producer = outbox.kafka.create_producer()
    producer.produce(outbox.checkpoint_topic, value, key, partition=0)
    assert producer.flush(60) == 0


def read_compacted(outbox):
    """The records that would remain after compaction."""
    latest = {record.key: record.value for record in outbox.kafka.read(outbox.checkpoint_topic)}
    return {key: value for key, value in latest.items() if value is not None}


def use_non_owner_role(outbox):
    outbox.db.run_sql(f"CREATE ROLE {outbox.name} LOGIN REPLICATION")
    outbox.env["WALPOST_POSTGRES"] = outbox.db.get_conninfo(user=outbox.name)


@pytest.mark.parametrize("change_slot", [advance_slot, recreate_slot])
def test_a_slot_that_moved_while_stopped_is_a_gap_until_accepted(outbox, change_slot):
    outbox.insert_event(1)
    outbox.drain()
    outbox.insert_event(2)
    change_slot(outbox)
    lsn = outbox.insert_event(3)
    is_advanced = change_slot is advance_slot
    for command in (["run", "--exactly-once" if is_advanced else "--init"], ["run"], ["check"]):
        assert "recreated, advanced" in outbox.call(*command, code=66).log
    assert "init --accept-gap" in outbox.relays[-1].log
    assert outbox.get_slot().confirmed < lsn
    assert outbox.read_ids() == [1]

    outbox.call("replay", "--where", "id = 2", "--order-by", "id")
    outbox.kafka.drop_traffic()
    outbox.call("init", "--accept-gap", proxied=True)
    outbox.drain()
    assert outbox.read_ids() == [1, 2, 3]
    advance_slot_past_event(outbox, 4)
    outbox.call("run", code=66)


def test_retiring_lets_another_consumer_read_the_slot(outbox):
    outbox.drain()
    outbox.call("run", "--retire-checkpoint")
    assert read_compacted(outbox) == {}
    advance_slot_past_event(outbox, 1)
    outbox.insert_event(2)
    assert [record.id for record in outbox.drain()] == ["2"]


@pytest.mark.parametrize("is_owner", [True, False], ids=["owner", "non-owner"])
def test_drop_then_init_is_no_gap(outbox, is_owner):
    if not is_owner:
        use_non_owner_role(outbox)
    outbox.drain()
    outbox.call("drop")
    outbox.call("init", "--new-slot", "--existing-rows", "skip")
    outbox.insert_event(1)
    assert [record.id for record in outbox.drain()] == ["1"]


def test_an_idle_slot_waits_for_its_checkpoint_but_a_signal_does_not(outbox):
    relay = outbox.start(proxied=True)
    outbox.wait_confirmed(outbox.insert_event(1))
    outbox.kafka.drop_traffic()
    outbox.wait_sent(lsn := outbox.write_unrelated_wal(100))
    assert_remains_true(lambda: outbox.get_slot().confirmed < lsn, 2, "the slot does not advance")
    assert relay.stop() == 0
    assert "--drain-timeout" not in relay.log
    outbox.drain()


def test_a_late_write_of_a_suspended_relay_hides_no_checkpoint(outbox):
    outbox.drain()
    [stale] = read_compacted(outbox).items()
    relay = outbox.start()
    outbox.wait_confirmed(outbox.insert_event(1))
    relay.kill()
    write_record(outbox, *stale)
    assert len(read_compacted(outbox)) == 2
    outbox.insert_event(2)
    assert [record.id for record in outbox.drain()] == ["1", "2"]
    assert len(read_compacted(outbox)) == 1


def test_a_slot_that_was_moved_back_resends_its_events(outbox):
    rewind_slot = save_slot(outbox)
    outbox.insert_event(1)
    outbox.drain()
    rewind_slot()
    assert [record.id for record in outbox.drain()] == ["1", "1"]


def test_switching_modes_without_retiring_is_no_gap(outbox):
    for event_id, is_exactly_once in enumerate((True, False, True, False)):
        outbox.insert_event(event_id)
        outbox.set_exactly_once(is_exactly_once).drain()
    assert outbox.read_ids() == [0, 1, 2, 3]


@pytest.mark.parametrize(("holder_name", "is_gap"), [("walpost", False), ("other", True)])
def test_a_standby_takes_over_from_release_0_1_0_only(outbox, holder_name, is_gap):
    """pg_recvlogical confirms LSNs with no checkpoint and no advisory lock, as 0.1.0 does."""
    outbox.drain()
    command = [outbox.db.server.bin_dir / "pg_recvlogical", "--start", "--no-loop", "--file=-"]
    command += ["--dbname", outbox.db.get_conninfo(application_name=holder_name)]
    command += ["--slot", outbox.name, "--fsync-interval=1", "--status-interval=1"]
    command += ["-o", "proto_version=1", "-o", f"publication_names={outbox.name}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as holder:
        try:
            outbox.wait_confirmed(outbox.insert_event(1))
            relay = outbox.start().wait_state("standby")
            outbox.call("check", code=66 if is_gap else 0)
        finally:
            holder.send_signal(signal.SIGKILL)
    outbox.insert_event(2)
    if is_gap:
        assert relay.wait() == 66
    else:
        assert outbox.read_ids(1) == [2]


def encode_varint_field(number, value):
    encoded = bytearray([number << 3])
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def store_checkpoint_of_0_1_0(outbox, lsn):
    """Protobuf keeps a field's last value, so the appended fields move it to this server."""
    stored = json.loads(STORED_CHECKPOINT.read_text())
    system_id = outbox.db.query_value("SELECT system_identifier FROM pg_control_system()")
    overrides = b"".join(
        encode_varint_field(*field) for field in ((2, system_id), (4, lsn), (6, 0))
    )
    outbox.kafka.create_topics(
        outbox.checkpoint_topic, partitions=1, config={"cleanup.policy": "compact"}
    )
    write_record(
        outbox,
        stored["key"].format(system_id=system_id, database=outbox.db.name, slot=outbox.name),
        bytes.fromhex(stored["value"]) + overrides,
    )


def test_exactly_once_resumes_from_a_checkpoint_of_0_1_0(outbox):
    store_checkpoint_of_0_1_0(outbox, outbox.insert_event(1))
    outbox.insert_event(2)
    assert [record.id for record in outbox.set_exactly_once().drain()] == ["2"]


def test_the_default_mode_ignores_a_stale_checkpoint_of_0_1_0(outbox):
    store_checkpoint_of_0_1_0(outbox, outbox.db.get_lsn())
    advance_slot_past_event(outbox, 1)
    outbox.insert_event(2)
    assert [record.id for record in outbox.drain()] == ["2"]


def test_a_refused_topic_stops_no_event_and_its_stale_checkpoint_is_no_gap(outbox):
    outbox.drain()
    refused = f"{outbox.name}-refused"
    outbox.kafka.create_topics(refused, partitions=1)
    outbox.insert_event(1)
    for command in (["run", "--until-caught-up"], ["check"]):
        line = outbox.call(*command, "--checkpoint-topic", refused).wait_for_log(UNPROTECTED)
        assert "warning" in line and "not compacted" in line
    outbox.insert_event(2)
    relay = outbox.start()
    outbox.wait_confirmed()
    assert relay.stop() == 0
    assert outbox.read_ids() == [1, 2]
    advance_slot_past_event(outbox, 3)
    outbox.call("run", code=66)


def test_a_topic_that_rejects_writes_stops_no_event(outbox):
    settings = {"cleanup.policy": "compact", "max.message.bytes": "80"}
    outbox.kafka.create_topics(outbox.checkpoint_topic, partitions=1, config=settings)
    relay = outbox.start()
    outbox.wait_confirmed(outbox.insert_event(1))
    relay.wait_for_log(UNPROTECTED)
    assert outbox.read_ids() == [1]


def test_a_deleted_topic_is_created_again(outbox):
    relay = outbox.start()
    outbox.kafka.delete_topics(outbox.checkpoint_topic)
    outbox.wait_confirmed(outbox.insert_event(1))
    assert relay.stop() == 0
    advance_slot_past_event(outbox, 2)
    outbox.call("run", code=66)


def test_kafka_holds_the_baseline_of_a_publication_that_is_not_writable(outbox, exactly_once):
    use_non_owner_role(outbox.set_exactly_once(exactly_once))
    for event_id in (1, 2):
        outbox.insert_event(event_id)
        outbox.drain()
    outbox.db.run_sql(f"ALTER PUBLICATION {outbox.name} DROP TABLE outbox")
    outbox.insert_event(3)
    outbox.db.run_sql(f"ALTER PUBLICATION {outbox.name} ADD TABLE outbox")
    outbox.insert_event(4)
    for command in ("run", "check", "run"):
        assert "public.outbox" in outbox.call(command, code=66).log
    assert outbox.read_ids() == [1, 2]
    outbox.call("init", "--accept-gap")
    assert [record.id for record in outbox.drain()] == ["1", "2", "4"]


def test_a_restored_snapshot_whose_wal_has_grown_is_a_gap(new_postgres, new_outbox):
    server = new_postgres(initdb=["--wal-segsize=1"])
    busy, idle, exactly_once, stopped = outboxes = [new_outbox(server) for _ in range(4)]
    exactly_once.set_exactly_once()
    snapshot = server.dir / "snapshot"
    server.stop()
    subprocess.run(["cp", "-a", server.data, snapshot], check=True)
    server.start()
    relays = {
        outbox: outbox.start("--postgres", outbox.db.get_conninfo(port=server.proxy.port))
        for outbox in outboxes
    }
    for outbox in (busy, exactly_once, stopped):
        outbox.insert_event(1)
    old_end_lsn = busy.write_unrelated_wal(2000)
    for outbox in outboxes:
        outbox.wait_confirmed(old_end_lsn)
    assert relays.pop(stopped).stop() == 0

    server.proxy.refuse()
    server.crash()
    shutil.rmtree(server.data)
    snapshot.rename(server.data)
    server.start()
    busy.write_unrelated_wal(500)
    lsns = {outbox: outbox.insert_event(2) for outbox in outboxes}
    assert max(lsns.values()) < old_end_lsn < busy.write_unrelated_wal(4000)
    server.proxy.restore()

    for relay in relays.values():
        relay.wait_for_log("history was rewound")
        relay.kill()
    for outbox in outboxes:
        outbox.wait_slot_inactive()
        assert "history was rewound" in outbox.call("run", code=66).log
        assert outbox.get_slot().confirmed < lsns[outbox]
    busy.call("init", "--accept-gap")
    busy.drain()
    assert busy.read_ids()[-1] == 2

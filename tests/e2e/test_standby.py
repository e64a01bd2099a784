"""A second walpost on the slot waits, healthy, and takes over."""

import signal

from stack import assert_remains_true, wait_until


def test_a_standby_takes_over_after_sigterm_and_after_sigkill(outbox, writers, exactly_once):
    first = outbox.set_exactly_once(exactly_once).start()
    second = outbox.start().wait_state("standby")
    writers.wait_commits(50)
    assert second.get("/readyz") == (200, "standby\n")
    assert first.get_metric("kafka_recoveries_total") == 0, "the standby fenced it"
    assert first.stop() == 0
    second.wait_state("streaming")
    third = outbox.start().wait_state("standby")
    writers.wait_commits(50)
    ids = outbox.read_ids(1)
    assert len(ids) == len(set(ids)), "a clean takeover duplicated events"

    second.kill()
    third.wait_state("streaming")
    writers.wait_commits(50)
    writers.close()
    assert outbox.wait_complete().duplicates == 0 or not exactly_once
    assert "missing" not in second.log + third.log


def test_a_standby_stops_without_touching_the_slot(outbox):
    active = outbox.start()
    walsender_pid = outbox.get_slot().pid
    assert outbox.start().wait_state("standby").stop() == 0
    assert outbox.get_slot().pid == walsender_pid
    assert active.is_ready()


def test_one_of_three_relays_streams_after_a_postgres_restart(outbox, exactly_once):
    relays = [outbox.set_exactly_once(exactly_once).start() for _ in range(3)]
    outbox.wait_confirmed(outbox.insert_event(1))
    outbox.db.server.restart()
    outbox.wait_confirmed(outbox.insert_event(2))
    wait_until(lambda: sum(relay.is_in_state("standby") for relay in relays) == 2, "two standbys")
    assert outbox.wait_complete().duplicates == 0 or not exactly_once
    assert [relay.wait_ready().stop() for relay in relays] == [0, 0, 0]


def test_a_suspended_relay_discards_its_queue_when_it_resumes(outbox, exactly_once):
    outbox.set_exactly_once(exactly_once).set_sender_timeout(3)
    suspended = outbox.start(proxied=True)
    outbox.wait_confirmed(outbox.insert_event(1))
    other = outbox.start().wait_state("standby")
    outbox.kafka.drop_traffic()
    outbox.insert_event(2)
    suspended.wait_for(lambda: suspended.get_metric("buffer_bytes"), "the event to be queued")
    suspended.signal(signal.SIGSTOP)
    outbox.insert_event(3)  # waits in its socket
    other.wait_state("streaming")
    outbox.wait_confirmed(outbox.insert_event(4))

    suspended.signal(signal.SIGCONT)
    suspended.wait_state("standby")
    outbox.kafka.restore()
    suspended.wait_ready()
    assert_remains_true(lambda: suspended.get_metric("events_total") == 1, 0.5, "it sends nothing")
    assert other.stop() == 0
    outbox.wait_confirmed(outbox.insert_event(5))
    assert outbox.read_ids(5) == [1, 2, 3, 4, 5]

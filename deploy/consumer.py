#!/usr/bin/env python3
"""An example of an idempotent consumer: it applies each event once, and ignores duplicates.

It counts each key's events in the table `event_counts`. Apply sql/inbox.sql to its database, then:

    deploy/consumer.py --postgres dbname=billing --brokers kafka:9092 outbox.event.order
"""

import argparse
import signal
import threading
from typing import Any

import psycopg
from confluent_kafka import Consumer, KafkaException


def apply_event(db: psycopg.Connection[Any], key: bytes | None) -> None:
    """The side effect: any write that commits or rolls back with `db`'s transaction."""
    db.execute(
        "INSERT INTO event_counts VALUES (%s, 1)"
        " ON CONFLICT (key) DO UPDATE SET events = event_counts.events + 1",
        [key or b""],
    )


def handle_message(db: psycopg.Connection[Any], group: str, message: Any) -> None:
    event_id = dict(message.headers() or ()).get("id")
    if not event_id:
        raise SystemExit(
            f"the record at offset {message.offset()} of {message.topic()}"
            f" [{message.partition()}] has no id header, which is required to detect duplicates"
        )
    with db.transaction():
        claimed = db.execute("SELECT public.claim_event(%s, %s)", [group, event_id.decode()])
        if claimed.fetchone() == (True,):
            apply_event(db, message.key())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--postgres", default="", help="the consumer's own database")
    parser.add_argument("--brokers", required=True)
    parser.add_argument("--group", default="event-counts")
    parser.add_argument("-X", action="append", default=[], metavar="KEY=VALUE", dest="properties")
    parser.add_argument("topics", nargs="+")
    args = parser.parse_args()

    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    consumer = Consumer(
        {
            "bootstrap.servers": args.brokers,
            "group.id": args.group,
            "auto.offset.reset": "earliest",
            **dict(pair.partition("=")[::2] for pair in args.properties),
            "enable.auto.offset.store": False,
        }
    )
    consumer.subscribe(args.topics)
    with psycopg.connect(args.postgres, autocommit=True) as db:
        db.execute("CREATE TABLE IF NOT EXISTS event_counts (key bytea PRIMARY KEY, events bigint)")
        while not stopping.is_set():
            if (message := consumer.poll(0.2)) is None:
                continue
            if message.error():
                raise KafkaException(message.error())
            handle_message(db, args.group, message)
            # After the commit, so a crash in between causes a duplicate, which claim_event rejects.
            consumer.store_offsets(message)
    consumer.close()


if __name__ == "__main__":
    main()

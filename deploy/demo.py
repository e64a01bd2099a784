"""The demo scenario. deploy/demo runs it after installing dependencies and building walpost."""

import contextlib
import os
import shlex
import signal
import sys
import time
from typing import Any

import psycopg

from stack import Database, Kafka, Postgres, Reader, Relay, get_release_binary, wait_until

TOPIC = "outbox.event.order"

# The customer, the total in cents, and whether the transaction commits.
ORDERS = [
    ("alpha", 1250, True),
    ("bravo", 899, True),
    ("charlie", 99999, False),
    ("delta", 4200, True),
    ("echo", 315, True),
    ("foxtrot", 7600, True),
]

PLACE_ORDER = """
CREATE TABLE orders (id serial PRIMARY KEY, customer text NOT NULL, cents int NOT NULL);
CREATE FUNCTION place_order(customer text, cents int) RETURNS int LANGUAGE sql AS $$
    WITH placed AS (INSERT INTO orders VALUES (DEFAULT, customer, cents) RETURNING *)
    INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
    SELECT 'order', id::text, 'OrderPlaced', to_jsonb(placed) FROM placed
    RETURNING aggregate_id::int
$$"""


def start_walpost(*args: str, listen: bool = False) -> Relay:
    print(f"$ walpost {shlex.join(args)}")
    return Relay(*args, binary=get_release_binary(), listen=listen)


def place_order(
    session: psycopg.Connection[Any], reader: Reader, order: tuple[str, int, bool]
) -> None:
    customer, cents, commits = order
    (number,) = next(iter(session.execute("SELECT place_order(%s, %s)", [customer, cents])))
    if not commits:
        session.rollback()
        print(f"  order {number}  ROLLBACK  nothing is sent")
        return
    started = time.monotonic()
    session.commit()
    while not (arrived := reader.poll(timeout=0.5, limit=1)):
        if time.monotonic() > started + 60:
            sys.exit(f"order {number} did not reach Kafka")
    latency_ms = (time.monotonic() - started) * 1000
    (record,) = arrived
    key, value = ((part or b"").decode() for part in (record.key, record.value))
    destination = f"{record.topic}[{record.partition}]"
    print(f"  order {number}  COMMIT  {latency_ms:6.1f} ms  {destination}  key={key}  {value}")


def place_orders(db: Database, kafka: Kafka) -> None:
    print("\nEach transaction writes an order and its event. Times are from COMMIT to a consumer.")
    with kafka.create_reader(TOPIC) as reader, db.connect(autocommit=False) as session:
        reader.poll(timeout=0.2)
        for order in ORDERS:
            place_order(session, reader, order)
        keys = sorted(int(record.key or 0) for record in reader.read_to_end())
    orders = [number for (number,) in db.run_sql("SELECT id FROM orders ORDER BY id")]
    if keys != orders:
        sys.exit(f"Postgres has orders {orders}, but Kafka has {keys}")
    lsn = db.get_lsn()
    wait_until(
        lambda: (slot := db.get_slot("walpost")) and slot.confirmed >= lsn, "the slot to advance"
    )
    print(f"\nPostgres has {len(orders)} orders and Kafka has their {len(keys)} events.")


def print_example_commands(db: Database, kafka: Kafka, relay: Relay) -> None:
    psql = f"psql -h 127.0.0.1 -p {db.server.port} -U postgres {db.name}"
    print(
        "\nIt is all still running. Try:",
        f"""  {psql} -c "SELECT place_order('golf', 500)\"""",
        f"  kcat -b {kafka.bootstrap} -C -t {TOPIC} -e -f '%k %h %s\\n'",
        f"  curl http://127.0.0.1:{relay.port}/metrics",
        "To stop it and delete its files:",
        f"  kill {os.getpid()}",
        sep="\n",
    )


def fork_until_detached() -> int:
    """Continue in a child. The parent exits when the child does, or writes to the returned pipe."""
    read_fd, write_fd = os.pipe()
    if child := os.fork():
        os.close(write_fd)
        try:
            sys.exit(0 if os.read(read_fd, 1) else 1)
        except KeyboardInterrupt:
            os.kill(child, signal.SIGTERM)
            raise
    os.close(read_fd)
    return write_fd


def detach(parent: int) -> None:
    sys.stdout.flush()
    os.setsid()
    null_fd = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(null_fd, stream)
    os.write(parent, b".")


def main(keep: bool) -> None:
    parent = fork_until_detached() if keep else None
    with contextlib.ExitStack() as exit_stack:
        print("Starting Postgres and Kafka", flush=True)
        db = exit_stack.enter_context(Postgres()).create_database("shop")
        kafka = exit_stack.enter_context(Kafka())
        kafka.create_topics(TOPIC)

        postgres = f"postgres://postgres@127.0.0.1:{db.server.port}/{db.name}"
        start_walpost("init", "--postgres", postgres, "--create-table").check()
        db.run_sql(PLACE_ORDER)
        relay = start_walpost(
            "run", "--postgres", postgres, "--brokers", kafka.bootstrap, listen=True
        )
        exit_stack.enter_context(relay).wait_ready()
        place_orders(db, kafka)
        print(f"walpost's memory peaked at {relay.get_peak_rss() / 1e6:.0f} MB.")

        if parent:
            print_example_commands(db, kafka, relay)
            detach(parent)
            signal.pause()
        relay.stop()
        relay.check()
    print("Everything is stopped. With --keep it stays running, for you to try.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main(keep="--keep" in sys.argv)
    except KeyboardInterrupt:
        sys.exit(130)

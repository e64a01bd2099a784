"""Shows that the simulation can fail.

It injects one fault at a time into a copy of the product's source, and runs the seeds that CI runs.
The exit code is 0 only if every fault is caught. The arguments select faults by name.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SEED_COUNT = 10_000
TARGET = "tests/simulation/simulation"
DELIVERY = "relay/delivery/delivery"


@dataclass(frozen=True)
class Fault:
    name: str
    module: str
    original: str  # must occur exactly once; any whitespace matches any other
    replacement: str


FAULTS = [
    Fault(
        "acknowledge-past-a-gap",
        "policy/ack_tracker",
        "if (sequence_number != tracker->oldest_sequence_number) return false;",
        "if (sequence_number != tracker->oldest_sequence_number) {"
        " tracker->watermarks.acknowledged = entry->watermark; return false; }",
    ),
    Fault(
        "boundary-passes-pending-records",
        "policy/ack_tracker",
        "if (ack_tracker_is_empty(tracker)) tracker->watermarks.acknowledged = position; else",
        "tracker->watermarks.acknowledged = position; if (!ack_tracker_is_empty(tracker))",
    ),
    Fault(
        "recovery-keeps-received-watermark",
        "policy/ack_tracker",
        "watermarks->received = watermarks->acknowledged = watermarks->committed;",
        "watermarks->acknowledged = watermarks->received;",
    ),
    Fault(
        "no-wait-for-first-ack",
        "policy/partition_queues",
        "return PARTITION_AWAITING_FIRST_ACK;",
        "return PARTITION_EMPTY;",
    ),
    Fault(
        "producer-state-never-expires",
        "policy/partition_queues",
        "now_us + PRODUCER_STATE_LIFETIME_US",
        "INT64_MAX",
    ),
    Fault(
        "large-record-overtakes-open-batch",
        "policy/partition_queues",
        "set_partition_state(queues, queue, choose_next_state(queues, queue, record, now_us));",
        "if (record->value.size >= LARGE_VALUE_BYTES && queue->state == PARTITION_BATCHING) {"
        " send_record(queues, topic, partition, record, sequence_number); return; }"
        " set_partition_state(queues, queue, choose_next_state(queues, queue, record, now_us));",
    ),
    Fault(
        "queued-records-are-not-counted",
        "policy/partition_queues",
        "queues->queued_bytes + queues->blocked_record_count * RECORD_OVERHEAD_BYTES +",
        "",
    ),
    Fault(
        "reject-without-isolation",
        "policy/recovery",
        "&& failure->was_isolated",
        "",
    ),
    Fault(
        "failed-event-is-never-isolated",
        "policy/recovery",
        "recovery->isolation_position = recovery->failed_position =",
        "recovery->failed_position =",
    ),
    Fault(
        "reject-partition-on-stale-metadata",
        "policy/admission",
        "if (!admission->metadata_request.has_response) return ADMISSION_WAIT;",
        "",
    ),
    Fault(
        "end-inside-postgres-transaction",
        "policy/transaction_state",
        "watermarks_is_inside_transaction(watermarks) || (is_empty",
        "(is_empty",
    ),
    Fault(
        "next-transaction-starts-before-acks",
        "policy/transaction_state",
        "|| event->inputs->has_unacknowledged_records",
        "",
    ),
    Fault(
        "full-buffer-never-splits",
        "policy/transaction_state",
        "return end_transaction(state, inputs, TRANSACTION_ACTION_SPLIT_FOR_MEMORY);",
        "return make_action(TRANSACTION_ACTION_NONE);",
    ),
    Fault(
        "bad-event-does-not-abort",
        "policy/transaction_state",
        "state->deferred_error = *event->error; return make_action(TRANSACTION_ACTION_ABORT);",
        "return (struct transaction_action){.type = TRANSACTION_ACTION_STOP,"
        " .error = event->error};",
    ),
    Fault(
        "restored-snapshot-is-accepted",
        "policy/checkpoint_verifier",
        "set_state(verifier, VERIFIER_MISMATCH); return false;",
        "",
    ),
    Fault(
        "stale-relay-reports-a-gap",
        "policy/checkpoint_verifier",
        "predates_attachment ? CHECKPOINT_INVALID : CHECKPOINT_NEEDS_RECHECK",
        "CHECKPOINT_INVALID",
    ),
    Fault(
        "refused-row-holds-the-slot",
        DELIVERY,
        "delivery->source.position = delivery->watermarks->received;",
        "",
    ),
    Fault(
        "confirm-before-kafka-commit",
        DELIVERY,
        "if (!delivery->options.exactly_once) ack_tracker_advance_committed(",
        "ack_tracker_advance_committed(",
    ),
    Fault(
        "checkpoint-is-ignored",
        DELIVERY,
        "skip_to(delivery, position); } else",
        "} else",
    ),
    Fault(
        "confirm-before-cleanup",
        DELIVERY,
        "cleanup->get_completed_position(delivery->cleanup)",
        "confirmable",
    ),
    Fault(
        "first-chunk-completes-dead-letter",
        DELIVERY,
        "add_record(context->delivery, record, context->tracked, is_last, context->now_us);",
        "add_record(context->delivery, record, context->tracked, !watermarks_has_received("
        "context->delivery->watermarks, context->tracked.position), context->now_us);",
    ),
    Fault(
        "failover-keeps-old-watermarks",
        DELIVERY,
        "ack_tracker_clamp_watermarks(delivery->tracker, attachment->limit);",
        "",
    ),
    Fault(
        "reconnect-discards-records",
        DELIVERY,
        "delivery->options.exactly_once && delivery->source.state == SOURCE_ATTACHED",
        "delivery->source.state == SOURCE_ATTACHED",
    ),
    Fault(
        "buffer-limit-is-ignored",
        DELIVERY,
        "get_buffer_bytes(delivery) >= batch_scheduler_get_buffer_limit_bytes(",
        "get_buffer_bytes(delivery) / 2 >= batch_scheduler_get_buffer_limit_bytes(",
    ),
    Fault(
        "failed-commit-counts-as-committed",
        "relay/delivery/async_producer",
        "start_failing(producer, &job->err); return; } producer->handlers.on_commit(",
        "start_failing(producer, &job->err); } producer->handlers.on_commit(",
    ),
    Fault(
        "missing-topic-is-not-retried",
        "relay/delivery/metadata_refresher",
        "update_health(refresher, &request->err);",
        "update_health(refresher, &request->err); return;",
    ),
]


def apply_fault(fault: Fault, source: str) -> str:
    pattern = r"\s+".join(map(re.escape, fault.original.split()))
    mutated, count = re.subn(pattern, lambda _: fault.replacement, source)
    if count != 1:
        sys.exit(f"{fault.name}: its text occurs {count} times in src/{fault.module}.c, not once")
    return mutated


def run_build_command(directory: Path, *command: str) -> None:
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")


def find_violation(directory: Path) -> str | None:
    """Builds and runs the simulation. Returns the first line of its failure, if it fails."""
    run_build_command(directory, "ninja", "-C", "build", TARGET)
    command = [str(directory / "build" / TARGET), "0", str(SEED_COUNT)]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return result.stdout.partition("\n")[0] if result.returncode != 0 else None


def is_fault_caught(fault: Fault, directory: Path) -> bool:
    path = directory / "src" / f"{fault.module}.c"
    source = path.read_text()
    path.write_text(apply_fault(fault, source))
    violation = find_violation(directory)
    path.write_text(source)
    print(f"{fault.name:36} {violation or 'NOT CAUGHT'}", flush=True)
    return violation is not None


def main() -> int:
    names = set(sys.argv[1:])
    if unknown_names := names - {fault.name for fault in FAULTS}:
        sys.exit(f"unknown faults: {', '.join(sorted(unknown_names))}")
    faults = [fault for fault in FAULTS if not names or fault.name in names]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        shutil.copy(ROOT / "meson.build", directory)
        for part in ("deploy", "include", "proto", "sql", "src", "tests"):
            shutil.copytree(ROOT / part, directory / part, symlinks=True)
        run_build_command(directory, "meson", "setup", "build", "-Doptimization=1", "-Ddebug=false")
        if violation := find_violation(directory):
            sys.exit(f"the simulation fails with no fault injected: {violation}")
        caught_count = sum(is_fault_caught(fault, directory) for fault in faults)
    print(f"{caught_count} of {len(faults)} faults were caught")
    return 0 if caught_count == len(faults) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Runs the walpost commands that only report, and returns their output."""

import json
from typing import Any

from .outbox import Outbox
from .process import Arg


def run_check(outbox: Outbox, *flags: Arg, **options: Any) -> str:
    """Return the stderr and stdout of `walpost check`. `options` are those of Outbox.call()."""
    command = outbox.call("check", *flags, **options)
    return command.log + command.output


def list_dead_letters(outbox: Outbox) -> list[dict[str, Any]]:
    """Return the entries of `walpost dead-letters list --json`."""
    output = outbox.call("dead-letters", "list", "--json").output
    return [json.loads(line) for line in output.splitlines()]

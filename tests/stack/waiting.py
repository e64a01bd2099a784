"""Waiting on conditions."""

import os
import time
from collections.abc import Callable

# Long, because only a failing test reaches it and the machine may be loaded.
TIMEOUT = float(os.environ.get("TEST_TIMEOUT", 60))


def wait_until[T](
    condition: Callable[[], T | None], description: str = "a condition", timeout: float = TIMEOUT
) -> T:
    """Return the condition's first true value, or raise TimeoutError."""
    deadline = time.monotonic() + timeout
    interval = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {description}")
        time.sleep(interval)
        interval = min(interval * 1.5, 0.1)
    return value


def assert_remains_true(
    condition: Callable[[], object], seconds: float, description: str = "a condition"
) -> None:
    """Poll `condition` for `seconds`, and raise AssertionError as soon as it is false."""
    deadline = time.monotonic() + seconds
    while condition():
        if time.monotonic() > deadline:
            return
        time.sleep(0.1)
    raise AssertionError(f"stopped being true: {description}")

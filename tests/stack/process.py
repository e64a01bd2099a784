"""Child processes and temporary files that never outlive this process."""

import atexit
import functools
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from .waiting import TIMEOUT, wait_until

ROOT = Path(__file__).resolve().parents[2]

Arg = str | int | Path

# The kernel sends the parent-death signal when the *thread* that forked ends, so one thread,
# which lives as long as the interpreter, forks them all.
_spawner = ThreadPoolExecutor(max_workers=1)

_CLEANUP_SCRIPT = (
    'trap "" INT TERM HUP; read -r _; rm -rf "$1" 2>/dev/null || { sleep 2; rm -rf "$1"; }'
)


@functools.cache
def _get_temp_root() -> Path:
    """A directory that a shell removes at EOF on its stdin, so even after SIGKILL."""
    root = Path(tempfile.mkdtemp(prefix="walpost-"))
    root.chmod(0o711)
    cleanup_process = subprocess.Popen(
        ["sh", "-c", _CLEANUP_SCRIPT, "cleanup", root],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    atexit.register(cleanup_process.communicate)
    return root


def create_temp_dir(name: str) -> Path:
    return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=_get_temp_root()))


def get_cpu_seconds(pid: int) -> float:
    """CPU time of any process, all threads together, from its POSIX CPU clock."""
    return time.clock_gettime((~pid << 3) | 2)


class Closing:
    """A context manager that calls close()."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Process(Closing):
    """A started program. Its standard error is `log`, and its standard output `output`."""

    def __init__(
        self,
        command: Sequence[Arg],
        *,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        log_file: Path | None = None,
        stdin: str = "",
        cwd: Path | None = None,
        end_signal: signal.Signals = signal.SIGKILL,
    ) -> None:
        """`end_signal` is sent at close(), or when this process dies. If `log_file` is given,
        stdout and stderr are both appended to it."""
        self.command = [str(word) for word in command]
        self.name = Path(self.command[0]).name
        self._end_signal = end_signal
        self._peak_rss = 0
        files = create_temp_dir(self.name)
        self.log_file = log_file or files / "stderr"
        self.output_file = log_file or files / "stdout"
        (files / "stdin").write_text(stdin)

        wrapper = ["setpriv", "--pdeathsig", end_signal.name]
        if user:
            wrapper += ["--reuid", user, "--regid", "nogroup", "--clear-groups"]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("WALPOST_", "PG"))}
        with (
            (files / "stdin").open("rb") as source,
            self.output_file.open("ab") as output,
            self.log_file.open("ab") as log,
        ):
            self._child = _spawner.submit(
                lambda: subprocess.Popen(
                    [*wrapper, "--", *self.command],
                    stdin=source,
                    stdout=output,
                    stderr=log,
                    cwd=cwd or ("/" if user else None),
                    env={**inherited, **(env or {})},
                    start_new_session=True,
                )
            ).result()
        self.pid = self._child.pid

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    @property
    def output(self) -> str:
        return self.output_file.read_text(errors="replace")

    @property
    def exit_code(self) -> int | None:
        """The exit code, the negated number of the signal that killed it, or None while it runs."""
        return self._child.poll()

    @property
    def running(self) -> bool:
        return self.exit_code is None

    def get_cpu_seconds(self) -> float:
        return get_cpu_seconds(self.pid)

    def get_peak_rss(self) -> int:
        """In bytes. After an exit, the last value that wait() or signal() sampled."""
        if self.running:
            status = Path(f"/proc/{self.pid}/status").read_text()
            if found := re.search(r"VmHWM:\s+(\d+)", status):
                self._peak_rss = int(found[1]) * 1024
        return self._peak_rss

    def signal(self, number: int) -> None:
        self.get_peak_rss()
        self._child.send_signal(number)

    def wait(self, timeout: float = TIMEOUT) -> int:
        """Wait for the exit and return its code."""

        def has_exited() -> bool:
            self.get_peak_rss()
            return not self.running

        wait_until(has_exited, f"{self.name} to exit", timeout)
        return self._child.returncode

    def check(self, timeout: float = TIMEOUT) -> str:
        """Wait for exit code 0 and return the output."""
        if self.wait(timeout) != 0:
            raise RuntimeError(f"{self._format_exit_summary()}\n{self.output[-2000:]}")
        return self.output

    def wait_for[T](
        self, condition: Callable[[], T | None], description: str, timeout: float = TIMEOUT
    ) -> T:
        """As wait_until, but fails at once if the process exits while `condition` is false."""

        def check_condition() -> T | None:
            was_running = self.running
            value = condition()
            if not value and not was_running:
                raise RuntimeError(
                    f"while waiting for {description}, {self._format_exit_summary()}"
                )
            return value

        return wait_until(check_condition, description, timeout)

    def wait_for_log(self, text: str | re.Pattern[str], count: int = 1) -> str:
        """Wait until `count` lines of the log contain or match `text`; return the last of those
        lines."""
        pattern = re.compile(re.escape(text)) if isinstance(text, str) else text

        def find_matches() -> list[str]:
            return [line for line in self.log.splitlines() if pattern.search(line)][count - 1 :]

        return self.wait_for(find_matches, f"{text!r} in the log of {self.name}")[0]

    def stop(self, timeout: float = TIMEOUT) -> int:
        """SIGTERM, then wait for the exit code."""
        self.signal(signal.SIGTERM)
        return self.wait(timeout)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self._child.wait()

    def close(self) -> None:
        self.signal(self._end_signal)
        self.signal(signal.SIGCONT)
        self._child.wait()

    def _format_exit_summary(self) -> str:
        return f"{self.name} exited with {self.exit_code}:\n{self.log[-4000:]}"


def run(command: Sequence[Arg], *, user: str | None = None, timeout: float = 300) -> str:
    """Run a program and return its stdout. A nonzero exit code raises RuntimeError."""
    with Process(command, user=user) as process:
        return process.check(timeout)

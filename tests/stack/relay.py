"""The walpost program under test."""

import os
import re
from collections.abc import Mapping, Sequence
from http.client import HTTPConnection
from pathlib import Path
from typing import ClassVar

from .ports import HOST, release_port, reserve_port
from .process import ROOT, Arg, Process
from .waiting import TIMEOUT

_SANITIZER_REPORT = re.compile(r"^==\d+==ERROR: |^\S+:\d+:\d+: runtime error: ", re.MULTILINE)


def get_walpost_binary() -> Path:
    return Path(os.environ.get("TEST_WALPOST") or ROOT / "build/walpost").resolve()


def get_release_binary() -> Path:
    """An optimised build with no sanitizer, for tests of memory and volume."""
    return Path(os.environ.get("TEST_WALPOST_RELEASE") or ROOT / "build-release/walpost").resolve()


def build_relay_environment() -> dict[str, str]:
    env = {"UBSAN_OPTIONS": "print_stacktrace=1:halt_on_error=1"}
    if library_dir := os.environ.get("TEST_LIBRDKAFKA"):
        env["LD_LIBRARY_PATH"] = library_dir
    return env


class Relay(Process):
    """A started walpost command. `listen` adds --listen, on a free port or the one given. `prefix`
    is a command to run it under, such as prlimit."""

    started: ClassVar[list[Relay]] = []

    def __init__(
        self,
        *args: Arg,
        env: Mapping[str, str] | None = None,
        listen: bool | int = False,
        binary: Path | None = None,
        prefix: Sequence[Arg] = (),
        stdin: str = "",
        cwd: Path | None = None,
    ) -> None:
        binary = binary or get_walpost_binary()
        if not binary.exists():
            raise FileNotFoundError(f"{binary} is not built; tests/run builds it")
        self._reserved_port = reserve_port() if listen is True else 0
        self.port = self._reserved_port or int(listen)
        address = ["--listen", f"{HOST}:{self.port}"] if self.port else []
        env = {**build_relay_environment(), **(env or {})}
        super().__init__([*prefix, binary, *args, *address], env=env, stdin=stdin, cwd=cwd)
        Relay.started.append(self)

    def get(self, path: str) -> tuple[int, str]:
        """The HTTP status and body; the status is 0 if the connection fails."""
        connection = HTTPConnection(HOST, self.port, timeout=10)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        except OSError as error:
            return 0, str(error)
        finally:
            connection.close()

    def is_ready(self) -> bool:
        return self.get("/readyz")[0] == 200

    def wait_ready(self, timeout: float = TIMEOUT) -> Relay:
        self.wait_for(self.is_ready, "walpost to be ready", timeout)
        return self

    def wait_not_ready(self, timeout: float = TIMEOUT) -> str:
        """Wait until /readyz answers with a failure, and return its reason."""

        def get_not_ready_body() -> list[str]:
            status, body = self.get("/readyz")
            return [body] if status >= 500 else []

        return self.wait_for(get_not_ready_body, "walpost to report not ready", timeout)[0]

    def get_metric(self, name: str, label: str = "") -> float:
        """The sum of the samples of walpost_NAME that have `label` among their labels."""
        samples = re.findall(rf"^walpost_{name}{{(.*)}} (\S+)$", self.get("/metrics")[1], re.M)
        return sum(float(value) for labels, value in samples if label in labels)

    def is_in_state(self, state: str) -> bool:
        return self.get_metric("state", f'state="{state}"') == 1

    def wait_state(self, state: str) -> Relay:
        self.wait_for(lambda: self.is_in_state(state), f"walpost's state to be {state}")
        return self

    def wait_reason(self, text: str) -> None:
        """Wait until /readyz fails with a reason that contains `text`."""
        self.wait_for(lambda: text in self.wait_not_ready(), f"{text!r} in the /readyz body")

    def find_sanitizer_report(self) -> str | None:
        log = self.log
        found = _SANITIZER_REPORT.search(log)
        return log[found.start() :] if found else None

    def wait(self, timeout: float = TIMEOUT) -> int:
        code = super().wait(timeout)
        if report := self.find_sanitizer_report():
            raise AssertionError(f"a sanitizer stopped walpost:\n{report}")
        return code

    def close(self) -> None:
        super().close()
        release_port(self._reserved_port)
        self._reserved_port = 0

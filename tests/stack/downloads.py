"""Finds the servers' programs, and caches those that must be downloaded outside the checkout."""

import fcntl
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from .process import run

NEWEST_POSTGRES = 18


class Unavailable(Exception):
    """This machine lacks a program and has no way to get it."""


def get_cache_dir() -> Path:
    # Under root, Postgres runs as another user, who cannot enter root's home.
    if os.geteuid() == 0:
        return Path("/var/cache/walpost")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "walpost"


def ensure_cached(name: str, build: Callable[[Path], object]) -> Path:
    """The cache's directory `name`. One process at a time calls `build` to create it."""
    path = get_cache_dir() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (path / ".complete").exists():
            shutil.rmtree(path, ignore_errors=True)
            build(path)
            (path / ".complete").touch()
    return path


def fetch_maven_jars(name: str) -> Path:
    """A directory with the dependencies of maven/NAME.xml."""
    pom = Path(__file__).parent / "maven" / f"{name}.xml"

    def download(path: Path) -> None:
        print(f"Downloading {name} with Maven into {path}", file=sys.stderr)
        goal = ["dependency:copy-dependencies", "-DincludeScope=runtime"]
        run(["mvn", "-q", "-B", "-f", pom, *goal, f"-DoutputDirectory={path}"], timeout=900)

    return ensure_cached(f"{name}-{hashlib.sha256(pom.read_bytes()).hexdigest()[:8]}", download)


def fetch_conda_package(package: str, version: int | str | None = None) -> Path:
    """The prefix of a conda-forge package. Raises Unavailable without micromamba."""
    spec = f"{package}={version}" if version else package

    def download(path: Path) -> None:
        if not shutil.which("micromamba"):
            raise Unavailable(f"{spec} is not installed, and there is no micromamba to fetch it")
        print(f"Downloading {spec} with micromamba into {path}", file=sys.stderr)
        channel = ["--override-channels", "-c", "conda-forge"]
        run(["micromamba", "create", "-q", "-y", "-p", path, *channel, spec], timeout=900)

    return ensure_cached(spec.replace("=", "-"), download)


def fetch_newest_librdkafka() -> Path:
    return fetch_conda_package("librdkafka") / "lib"


def get_postgres_version(bin_dir: Path) -> int:
    return int(re.findall(r"\d+", run([bin_dir / "postgres", "--version"]))[0])


def find_postgres_bin(version: int | None = None) -> Path:
    """The programs of one major version; by default TEST_PG_BIN, or else Debian's newest."""
    installed = {
        int(path.parts[-3]): path.parent
        for path in Path("/usr/lib/postgresql").glob("*/bin/postgres")
    }
    if version:
        return installed.get(version) or fetch_conda_package("postgresql", version) / "bin"
    if chosen := os.environ.get("TEST_PG_BIN"):
        return Path(chosen).resolve()
    if not installed:
        raise Unavailable("Postgres is not installed: install postgresql, or set TEST_PG_BIN")
    return installed[max(installed)]


def find_postgres_at_least(version: int) -> Path:
    """The default Postgres if it is new enough, or else the newest. May raise Unavailable."""
    default = find_postgres_bin()
    return (
        default if get_postgres_version(default) >= version else find_postgres_bin(NEWEST_POSTGRES)
    )

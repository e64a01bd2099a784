"""The Debian package, `meson install` and the systemd unit."""

import configparser
import gzip
import re
import shlex
import shutil

import pytest

from deploy_support import DEPLOY
from stack import ROOT, Relay
from stack.ports import HOST, reserve_port
from stack.process import run

UNIT = DEPLOY / "systemd/walpost@.service.in"


def read_service_section(unit):
    parser = configparser.ConfigParser(strict=False, interpolation=None)
    parser.read(unit)
    return parser["Service"]


def assert_hardened(binary):
    elf = run(["readelf", "--wide", "--segments", "--dynamic", "--dyn-syms", binary])
    assert re.search(r"FLAGS_1.*NOW PIE", elf)
    assert "GNU_RELRO" in elf
    assert re.search(r"GNU_STACK.* RW ", elf)
    assert "__stack_chk_fail" in elf
    assert re.search(r"printf_chk", elf)
    assert "TEXTREL" not in elf


def assert_needs_only_system_libraries(binary):
    """GCC 16 may be installed outside the distribution, and the target host may not have it."""
    elf = run(["readelf", "--wide", "--segments", "--dynamic", binary])
    assert not re.search(r"RUNPATH|RPATH", elf)
    assert not re.search(r"NEEDED.*\[lib(gcc_s|atomic|ssp|stdc\+\+|gomp|\w+san)\.", elf)
    loader = re.search(r"program interpreter: (/lib\w*/[^/\]]+)\]", elf)[1]
    # Without its cache, the loader ignores the directories that /etc/ld.so.conf adds.
    command = ["env", "--ignore-environment", loader, "--inhibit-cache", binary, "--version"]
    assert run(command).startswith("walpost ")


def assert_unit_command_delivers(root, prefix, outbox):
    """`root` stands for /. The flags are the example's, with this test's servers."""
    installed = root / prefix
    (root / "etc/walpost").mkdir(parents=True, exist_ok=True)
    (root / "etc/walpost/orders.password").write_text("unused\n")
    port = reserve_port()
    flags = (installed / "share/walpost/example.flags").read_text()
    for old, new in {
        "/etc/": f"{root}/etc/",
        "--slot orders": f"--slot {outbox.name}\n--topic {outbox.get_topic()}",
        "host=db.internal dbname=shop user=walpost": outbox.db.get_conninfo(),
        "kafka.internal:9092": outbox.kafka.bootstrap,
        f"{HOST}:9782": f"{HOST}:{port}",
    }.items():
        assert old in flags
        flags = flags.replace(old, new)
    (root / "etc/walpost/orders.flags").write_text(flags)

    (unit,) = root.glob("**/lib/systemd/system/walpost@.service")
    command = shlex.split(read_service_section(unit)["ExecStart"].replace("%i", "orders"))
    binary, _, *options = (
        f"{root}{argument}" if argument[0] == "/" else argument for argument in command
    )
    assert binary == str(installed / "bin/walpost")
    relay_options = {"binary": installed / "bin/walpost", "cwd": root}
    assert Relay("init", "--create-table", *options, **relay_options).wait() == 0
    relay = Relay(command[1], *options, **relay_options)
    outbox.db.run_sql("INSERT INTO outbox (aggregate_type, payload) VALUES ('order', '[1]')")
    assert [record.value for record in outbox.read(1)] == [b"[1]"]
    assert relay.stop() == 0


def test_the_package_and_meson_install_from_a_clone_deliver_events(new_outbox, tmp_path):
    """One test, so that the two share a compilation."""
    if not (ROOT / ".git").exists() or not shutil.which("dh"):
        pytest.skip("needs a git checkout and debhelper")
    clone, unpacked, staged = tmp_path / "clone", tmp_path / "unpacked", tmp_path / "staged"
    run(["git", "clone", "--quiet", ROOT, clone])
    run([clone / "deploy/debian/build"], timeout=900)
    (package,) = clone.glob("build-debian/walpost_*.deb")
    run(["dpkg-deb", "--raw-extract", package, unpacked])
    build = clone / "build-debian/source/build"
    meson = clone / ".venv/bin/meson"
    run([meson, "configure", build, "--prefix=/opt/walpost"])
    run([meson, "install", "-C", build, "--destdir", staged], timeout=900)
    shutil.rmtree(clone)

    assert re.search(
        r"^Depends:.*libpq5.*librdkafka1", (unpacked / "DEBIAN/control").read_text(), re.M
    )
    assert "systemd-sysusers" in (unpacked / "DEBIAN/postinst").read_text()
    share = unpacked / "usr/share"
    assert b"exactly" in gzip.decompress((share / "man/man1/walpost.1.gz").read_bytes())
    run(["bash", "-n", share / "bash-completion/completions/walpost.bash"])
    for source, target in {
        ROOT / "sql": "walpost/sql",
        ROOT / "proto": "walpost/proto",
        ROOT / "docs": "doc/walpost/docs",
        DEPLOY / "monitoring": "walpost/monitoring",
    }.items():
        expected = {path.name for path in source.iterdir()} - {"meson.build"}
        assert {path.name for path in (share / target).iterdir()} == expected

    assert_hardened(unpacked / "usr/bin/walpost")
    assert_needs_only_system_libraries(unpacked / "usr/bin/walpost")
    assert_needs_only_system_libraries(staged / "opt/walpost/bin/walpost")
    assert_unit_command_delivers(unpacked, "usr", new_outbox(create=False))
    assert_unit_command_delivers(staged, "opt/walpost", new_outbox(create=False))


def test_the_default_build_is_hardened(release):
    assert_hardened(release)


def test_the_default_build_runs_without_the_compiler(release):
    assert_needs_only_system_libraries(release)


def test_the_unit_is_valid_sandboxed_and_not_restarted_after_a_permanent_error(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    (tmp_path / "walpost").symlink_to(shutil.which("true"))
    unit = tmp_path / "walpost@orders.service"
    unit.write_text(UNIT.read_text().replace("@bindir@", str(tmp_path)))
    run(["systemd-analyze", "verify", "--man=no", "--recursive-errors=no", unit])
    run(["systemd-analyze", "security", "--offline=yes", "--threshold=20", unit])
    assert read_service_section(unit)["RestartPreventExitStatus"].split() == [
        "64",
        "65",
        "66",
        "78",
    ]

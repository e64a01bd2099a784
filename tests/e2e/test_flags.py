"""Flag parsing and usage errors. These tests need no server."""

import os
import subprocess

from stack import ROOT, get_walpost_binary


def test_the_reference_is_current(walpost):
    generated = walpost("--generate", "markdown").output
    assert (ROOT / "docs/configuration.md").read_text() == generated


def test_all_usage_errors_are_reported_at_once(walpost):
    env = {"WALPOST_EXACTLY_ONE": "1", "WALPOST_SERVICE_HOST": "x", "WALPOST_PORT": "tcp://x:1"}
    result = walpost("run", "--slto", "a", "--broker=b", "--drain-timeout", "5", env=env)
    assert result.exit_code == 64
    for text in ("mean --slot?", "mean --brokers?", "--drain-timeout takes", "EXACTLY_ONCE?"):
        assert text in result.log
    assert "no Kafka brokers" in result.log
    assert len(result.log.splitlines()) == 5


def test_usage_errors_do_not_print_secrets(walpost):
    arguments = ["--postgres", "postgres://u:hunter2@x@db/", "-Xhunter2", "--pasword", "hunter2"]
    result = walpost("status", *arguments, "password=hunter2")
    assert result.exit_code == 64
    assert len(result.log.splitlines()) == 4
    assert "hunter2" not in result.log


def test_precedence_is_command_line_then_environment_then_file(walpost, tmp_path):
    path = tmp_path / "a.flags"
    path.write_bytes(
        b'\xef\xbb\xbf# note\r\n\r\n  SLOT\xc2\xa0= "In File" # why\r\nexactly_once\r\n'
    )
    flags, env = ["status", "--flags-file", path], {"WALPOST_SLOT": "In Env"}
    assert 'not "In File"' in walpost(*flags).log
    assert 'not "In Env"' in walpost(*flags, env=env).log
    assert 'not "Typed"' in walpost(*flags, "--slot=Typed", env=env).log


def test_a_mistyped_command_gets_a_suggestion(walpost):
    assert "Did you mean status?" in walpost("stauts").log
    assert "Did you mean" not in walpost("xyzzy").log


def test_a_stdout_write_error_fails_unless_the_pipe_is_closed():
    command = [get_walpost_binary(), "--generate", "markdown"]
    with open("/dev/full", "w") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 78
    assert "could not write to standard output: No space left on device" in result.stderr

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        result = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (0, "")

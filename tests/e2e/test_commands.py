"""Flag validation, the commands that each flag applies to, and exit codes after a signal."""

import signal

import pytest

from stack.outbox import TABLE

COMMANDS = [
    ["init", "--create-table"],
    ["run", "--init", "--create-table", "--until-caught-up"],
    ["check"],
    ["status"],
    ["tail", "--until-caught-up"],
    ["replay"],
    ["dead-letters", "list"],
    ["import", "connector.json"],
    ["drop", "--force"],
]
USAGE_ERRORS = {
    "--topic={bad": "unmatched brace",
    "--topic-regex=(": "--topic-regex is invalid",
    "--header=a=@nothing": '--header "a"',
    "--header=b='open": '--header "b"',
    "--no-header=other": '--no-header "other"',
    "--envelope=payload=id": 'duplicate member "payload"',
    "--expand-json": "--expand-json cannot be used",
    "--event-source=a b": "not a URI reference",
    "--content-type=json": "not a media type",
    "--after-publish=remove": '--after-publish cannot be "remove"',
    "--dead-letter-topic=a b": '--dead-letter-topic "a b"',
    "--checkpoint-topic=..": '--checkpoint-topic ".."',
    "-Xacks=1": 'property "acks"',
    "-Xno.such=1": 'property "no.such"',
    "--listen=9782": "ADDR:PORT",
    "--drain-timeout=5": "--drain-timeout takes",
}


def assert_nothing_created(outbox):
    assert outbox.db.query_value("SELECT to_regclass('outbox')") is None
    assert outbox.db.run_sql("SELECT 1 FROM pg_publication") == []
    assert outbox.db.get_slot(outbox.name) is None


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_every_command_reports_all_usage_errors_before_any_change(empty_outbox, command):
    log = empty_outbox.call(*command, *USAGE_ERRORS, "--topic-replacement=x", code=64).log
    assert [message for message in USAGE_ERRORS.values() if message not in log] == []
    assert len(log.splitlines()) == len(USAGE_ERRORS)
    assert_nothing_created(empty_outbox)


@pytest.mark.parametrize("command", [["run", "--init"], ["init", "--existing-rows=send"]])
def test_kafka_files_are_validated_before_init_changes_anything(empty_outbox, command, tmp_path):
    command = [*command, "--create-table"]
    properties, missing = tmp_path / "kafka.properties", tmp_path / "missing"
    properties.write_text("acks=1\nclient.id=a\nno.such=1\n")
    log = empty_outbox.call(*command, "--kafka-config", properties, code=64).log
    assert 'line 1: property "acks"' in log and 'line 3: property "no.such"' in log
    assert "--brokers" in empty_outbox.call(*command, env={"WALPOST_BROKERS": ""}, code=64).log

    login = ["-Xsasl.mechanism=PLAIN", "-Xsasl.username=u", "--kafka-password-file", missing]
    log = empty_outbox.call(*command, *login, f"-Xssl.ca.location={missing}", code=78).log
    assert "--kafka-password-file" in log and "ssl.ca.location" in log
    assert_nothing_created(empty_outbox)


def test_commands_that_do_not_use_kafka_need_none_of_its_files(empty_outbox, tmp_path):
    env = {"WALPOST_BROKERS": "", "WALPOST_KAFKA_CONFIG": str(tmp_path / "missing")}
    for command in ["init", "--create-table"], ["status"], ["tail", "--until-caught-up"], ["drop"]:
        empty_outbox.call(*command, env=env)


def test_invalid_combinations_are_reported_with_other_usage_errors(empty_outbox):
    for command, message in [
        (["init", "--print", "--existing-rows=send"], "--print cannot be combined with"),
        (["replay", "--table=none", "--messages=events"], "no rows to send"),
        (["dead-letters", "list"], "needs --dead-letter-topic"),
    ]:
        log = empty_outbox.call(*command, "--topic={bad", code=64).log
        assert message in log and "unmatched brace" in log


def test_a_flag_of_another_command_is_rejected(outbox):
    outbox.insert_event(1)
    env = {"WALPOST_AFTER_PUBLISH": "delete", "WALPOST_DEAD_LETTER_TOPIC": f"{outbox.name}-dead"}
    for command, flag, expected_command in [
        (["replay", "--where=true", "--order-by=id"], "--print", "init"),
        (["drop", "--force"], "--print", "init"),
        (["run", "--init", "--until-caught-up"], "--print", "init"),
        (["run", "--init", "--until-caught-up"], "--accept-gap", "init"),
        (["run", "--until-caught-up"], "--create-table", "run --init"),
        (["run", "--until-caught-up"], "--existing-rows=skip", "run --init"),
        (["run", "--until-caught-up"], "--where=false", "replay"),
        (["tail", "--until-caught-up"], "--where=false", "replay"),
        (["init", "--existing-rows=skip"], "--where=false", "init --existing-rows send"),
        (["init"], "--order-by=id", "run --init --existing-rows send"),
        (["init"], "--partition-by-day", "init --create-table"),
        (["init"], "--init", "run"),
        (["replay", "--order-by=id"], "--until-caught-up", "tail"),
        (["check"], "--json", "status"),
        (["dead-letters", "requeue"], "--json", "dead-letters list"),
        (["status"], "--worker=file", "import"),
    ]:
        [line] = outbox.call(*command, flag, env=env, code=64).log.splitlines()
        assert f"{flag.partition('=')[0]} applies only to" in line
        assert f"`walpost {expected_command}`" in line
    assert outbox.read() == []
    assert outbox.db.query_value("SELECT count(*) FROM outbox") == 1
    assert [record.id for record in outbox.drain()] == ["1"]


def test_one_environment_serves_every_command(empty_outbox):
    outbox = empty_outbox
    outbox.db.run_sql(f"{TABLE}; INSERT INTO outbox VALUES (1, 'order', 'k'), (2, 'order', 'k')")
    for boolean_flag in "INIT", "UNTIL_CAUGHT_UP", "CREATE_TABLE", "PARTITION_BY_DAY", "JSON":
        outbox.env[f"WALPOST_{boolean_flag}"] = "true"
    outbox.env |= {
        "WALPOST_EXISTING_ROWS": "send",
        "WALPOST_WHERE": "id = 2",
        "WALPOST_ORDER_BY": "id",
        "WALPOST_WORKER": "missing",
    }
    outbox.call("run", env={"WALPOST_PRINT": "true"})
    for command in "init", "check", "status", "tail", "replay", "drop":
        outbox.call(command)
    assert outbox.read_ids() == [2, 2]


def test_a_repeated_flag_is_rejected_unless_its_source_has_higher_precedence(outbox, tmp_path):
    outbox.insert_event(1)
    tail = ["tail", "--until-caught-up", "--topic-replacement=renamed"]
    log = outbox.call(*tail, "--topic-regex=.*order", "--topic-regex=.*user", code=64).log
    assert "--topic-regex is given twice" in log

    path = tmp_path / "a.flags"
    path.write_text("topic-regex = .*order\ntopic-regex = .*user\n")
    log = outbox.call(*tail, "--flags-file", path, code=64).log
    assert "line 2: --topic-regex is given twice" in log

    overrides = ["--topic-regex=.*order"] * 2 + ["--format=protobuf", "--format=raw"]
    output = outbox.call(*tail, *overrides, env={"WALPOST_TOPIC_REGEX": ".*user"}).output
    assert '"topic":"renamed"' in output and "content-type" not in output


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT], ids=["TERM", "INT"])
def test_an_interrupted_catch_up_does_not_exit_0(outbox, signal_number):
    outbox.start(proxied=True)  # It holds the slot, so the second relay cannot finish.
    relay = outbox.start("--until-caught-up", ready=False).wait_state("standby")
    relay.signal(signal_number)
    assert relay.wait() == 128 + signal_number


@pytest.mark.parametrize(("flags", "expected_code"), [([], 0), (["--until-caught-up"], 143)])
def test_a_drain_timeout_exits_0_only_for_a_plain_run(outbox, flags, expected_code):
    outbox.insert_event(1)
    with outbox.db.connect(autocommit=False) as blocker:
        blocker.execute("SELECT FROM outbox FOR UPDATE")  # The cleanup cannot finish.
        relay = outbox.spawn("run", "--after-publish=delete", "--drain-timeout=100ms", *flags)
        outbox.read(1)
        assert relay.stop() == expected_code
    assert "stopping after --drain-timeout" in relay.log


def test_an_interrupted_retirement_does_not_exit_0(outbox):
    outbox.kafka.drop_traffic()
    flags = "--retire-checkpoint", "--drain-timeout=100ms"
    relay = outbox.set_exactly_once().start(*flags, proxied=True, ready=False)
    relay.wait_not_ready()
    assert relay.stop() == 143


@pytest.mark.parametrize(
    ("command", "expected_code"),
    [
        (["init"], 143),
        (["run", "--init"], 0),
        (["run", "--init", "--until-caught-up"], 143),
        (["run", "--init", "--retire-checkpoint"], 143),
        (["tail"], 0),
        (["tail", "--until-caught-up"], 143),
        (["replay"], 143),
        (["check"], 143),
        (["drop"], 143),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else None,
)
def test_exit_code_after_a_signal_while_connecting(outbox, tmp_path, command, expected_code):
    started = tmp_path / "started"
    blocking_command = f"touch {started}; while kill -0 $PPID; do sleep 0.1; done"
    relay = outbox.spawn(*command, "--postgres-password-command", blocking_command)
    relay.wait_for(started.exists, "the password command to start")
    assert relay.stop() == expected_code


def test_an_interrupted_tail_exits_0_only_without_until_caught_up(outbox):
    outbox.insert_event(1)
    relay = outbox.spawn("tail")
    relay.wait_for(lambda: relay.output, "the event to be printed")
    assert relay.stop() == 0

    # The pipe's reader sends the signal at the first line, when most are yet to be written.
    outbox.insert_events(20_000)
    script = '"$@" > >(read -r; kill -TERM $$; cat > /dev/null)'
    prefix = ["bash", "-c", f"exec {script}", "bash"]
    outbox.call("tail", "--until-caught-up", prefix=prefix, code=143)


def test_an_interrupted_dead_letters_command_does_not_exit_0(outbox):
    outbox.kafka.drop_traffic()
    flags = f"--dead-letter-topic={outbox.name}-dead", "-Xdebug=broker"
    relay = outbox.spawn("dead-letters", "requeue", *flags, proxied=True)
    relay.wait_for_log("librdkafka")
    assert relay.stop() == 143

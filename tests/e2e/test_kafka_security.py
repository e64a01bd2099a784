"""TLS, SASL and ACLs against a real broker."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

import stack
from secured_kafka import PASSWORD, SecuredKafka, build_plain_login_config, create_token
from stack import CertificateAuthority, Outbox, assert_remains_true, wait_until
from stack.commands import run_check

DEBUG_FLAGS = ["--log-level", "debug", "-X", "debug=all"]


@pytest.fixture(scope="module")
def secured_kafka():
    with SecuredKafka() as cluster:
        yield cluster


@pytest.fixture
def outbox(db, secured_kafka, name):
    created = Outbox(db, secured_kafka, name).create()
    secured_kafka.create_topics(created.get_topic(), partitions=1)
    yield created
    for relay in created.relays:
        assert PASSWORD not in relay.log + relay.output


def assert_delivers(outbox, *flags, **options):
    outbox.insert_event(1)
    assert [record.id for record in outbox.drain(*flags, **options)] == ["1"]


def assert_rejected(outbox, *flags, **options):
    """Assert that `run` and `check` exit 78 and confirm nothing; return the output of `check`."""
    lsn = outbox.insert_event(1)
    outbox.call("run", *flags, code=78, **options)
    assert outbox.get_slot().confirmed < lsn
    return run_check(outbox, *flags, code=78, **options)


def has_old_librdkafka(walpost, **options):
    match = re.search(r"librdkafka (\d+)\.(\d+)\.(\d+)", walpost("--version", **options).output)
    return tuple(map(int, match.groups())) < (2, 6, 1)


def test_delivery_over_tls(outbox, secured_kafka):
    assert_delivers(outbox, *secured_kafka.build_flags("TLS"))


def test_a_broker_of_an_unknown_authority_is_refused(outbox, secured_kafka):
    output = assert_rejected(
        outbox,
        *secured_kafka.build_flags("TLS", ssl_ca_location=CertificateAuthority().certificate),
    )
    assert "cannot set up TLS with Kafka" in output
    assert "Set ssl.ca.location" in output


def test_delivery_over_mutual_tls(outbox, secured_kafka):
    identity = secured_kafka.authority.issue("relay")
    flags = secured_kafka.build_flags(
        "MUTUAL", ssl_certificate_location=identity.certificate, ssl_key_location=identity.key
    )
    assert_delivers(outbox, *flags)


def test_a_missing_client_certificate_is_reported(outbox, secured_kafka):
    assert "set ssl.certificate.location" in assert_rejected(
        outbox, *secured_kafka.build_flags("MUTUAL")
    )


def test_a_java_file_with_pem_stores_works(outbox, secured_kafka, tmp_path):
    identity = secured_kafka.authority.issue("relay")
    (tmp_path / "me.pem").write_text(identity.key.read_text() + identity.certificate.read_text())
    (tmp_path / "client.properties").write_text(
        f"security.protocol=SSL\nssl.keystore.type=PEM\nssl.keystore.location={tmp_path}/me.pem\n"
        f"ssl.truststore.type=PEM\nssl.truststore.location={secured_kafka.authority.certificate}\n"
    )
    flags = ["--brokers", secured_kafka.get_address("MUTUAL"), "--kafka-config"]
    assert_delivers(outbox, *flags, tmp_path / "client.properties")


def test_a_java_file_with_a_plain_login_works_and_no_log_shows_it(outbox, secured_kafka, tmp_path):
    file = tmp_path / "client.properties"
    file.write_text(
        f"bootstrap.servers={secured_kafka.get_address('PLAIN')}\n"
        "security.protocol=SASL_SSL\n"
        "sasl.mechanism=PLAIN\n"
        "sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \\\n"
        f"    username='root' \\\n    password=\"{PASSWORD}\";\n"
        f"ssl.truststore.location={secured_kafka.authority.certificate}\n"
        "client.dns.lookup=use_all_dns_ips\nsession.timeout.ms=45000\nacks=all\n"
        "key.serializer=org.apache.kafka.common.serialization.StringSerializer\n"
    )
    del outbox.env["WALPOST_BROKERS"]
    assert_delivers(outbox, "--kafka-config", file, *DEBUG_FLAGS)
    assert "librdkafka: SASL" in outbox.relays[-1].log


def test_a_wrong_password_is_reported_but_not_logged(outbox, secured_kafka):
    output = assert_rejected(outbox, *secured_kafka.build_login_flags("root", f"not-{PASSWORD}"))
    assert "Kafka refused the credentials" in output


def test_a_wrong_mechanism_is_reported(outbox, secured_kafka):
    flags = [*secured_kafka.build_login_flags("root"), "-X", "sasl.mechanism=SCRAM-SHA-256"]
    assert "supported mechanisms: PLAIN" in assert_rejected(outbox, *flags)


def build_scram_flags(secured_kafka):
    login = {"sasl_username": "root", "sasl_password": PASSWORD}
    return secured_kafka.build_flags("SCRAM", sasl_mechanism="SCRAM-SHA-512", **login)


def test_delivery_with_scram(outbox, secured_kafka, walpost):
    env = {}
    if has_old_librdkafka(walpost):
        try:
            env = {"LD_LIBRARY_PATH": str(stack.fetch_newest_librdkafka())}
        except stack.Unavailable as reason:
            pytest.skip(f"needs librdkafka 2.6.1 or newer: {reason}")
    assert_delivers(outbox, *build_scram_flags(secured_kafka), *DEBUG_FLAGS, env=env)


def test_a_librdkafka_too_old_for_scram_is_reported(outbox, secured_kafka, walpost):
    if not has_old_librdkafka(walpost):
        pytest.skip("needs a librdkafka older than 2.6.1")
    assert "too old for SCRAM with Kafka 4" in assert_rejected(
        outbox, *build_scram_flags(secured_kafka)
    )


def test_short_tokens_are_renewed_while_idle(outbox, secured_kafka, tmp_path):
    issued, failing = tmp_path / "issued", tmp_path / "failing"
    program = (
        f"import sys; sys.path[:0] = {[str(Path(__file__).parent), str(stack.ROOT / 'tests')]};"
        "import secured_kafka; print(secured_kafka.create_token('root', 5))"
    )
    command = f"test ! -e {failing} && {sys.executable} -c {shlex.quote(program)} | tee -a {issued}"
    relay = outbox.start(
        *secured_kafka.build_flags("OAUTH"), "--kafka-token-command", command, *DEBUG_FLAGS
    )
    outbox.insert_event(1)
    outbox.read(count=1)
    count = len(issued.read_text().split())
    wait_until(lambda: len(issued.read_text().split()) >= count + 2, "two more tokens")
    outbox.insert_event(2)
    outbox.read(count=2)

    failing.touch()
    relay.wait_for_log(re.compile("could not (renew|get) .* token.*--kafka-token-command"))
    failing.unlink()
    outbox.insert_event(3)
    outbox.wait_complete()
    assert not any(
        issued_token.split(".")[1] in relay.log for issued_token in issued.read_text().split()
    )


def test_a_token_file_may_contain_an_oauth_token_response(outbox, secured_kafka, tmp_path):
    file = tmp_path / "token"
    file.write_text(
        json.dumps({"access_token": create_token("root", 600), "expires_in": 600}, indent=2)
    )
    assert_delivers(outbox, *secured_kafka.build_flags("OAUTH"), "--kafka-token-file", file)


def test_run_waits_for_a_valid_token(outbox, secured_kafka, tmp_path):
    file = tmp_path / "token"
    file.write_text(create_token("root", -10))
    flags = [*secured_kafka.build_flags("OAUTH"), "--kafka-token-file", file]
    assert "--kafka-token-file: the token has expired" in run_check(outbox, *flags, code=69)
    relay = outbox.start(*flags, ready=False)
    relay.wait_reason("--kafka-token-file: the token has expired")
    file.write_text(create_token("root", 600))
    outbox.insert_event(1)
    outbox.wait_complete()


def test_write_on_the_topics_is_all_that_run_needs(outbox, secured_kafka):
    user = secured_kafka.allocate_user()
    secured_kafka.grant_acl(user, "Write", f"{outbox.prefix}*")
    run_check(outbox, *secured_kafka.build_login_flags(user))
    assert outbox.read() == []
    assert_delivers(outbox, *secured_kafka.build_login_flags(user))


def test_the_default_mode_runs_without_the_acls_of_the_checkpoint_topic(
    outbox, secured_kafka, name
):
    user, topic = secured_kafka.allocate_user(), f"{name}-checkpoints"
    flags = [*secured_kafka.build_login_flags(user), "--checkpoint-topic", topic]
    secured_kafka.grant_acl(user, "Write Describe", outbox.get_topic())
    assert "does not detect" in run_check(outbox, *flags)
    assert_delivers(outbox, *flags)

    secured_kafka.create_topics(topic, partitions=1, config={"cleanup.policy": "compact"})
    secured_kafka.grant_acl(user, "Read DescribeConfigs", topic)
    assert f"--operation Write --topic {topic}" in run_check(outbox, *flags)
    outbox.insert_event(2)
    assert [record.id for record in outbox.drain(*flags)] == ["1", "2"]


def test_check_reports_each_missing_acl(outbox, secured_kafka, name):
    user, dead_letter_topic, checkpoint_topic = (
        secured_kafka.allocate_user(),
        f"{name}-dead-letters",
        f"{name}-checkpoints",
    )
    flags = [*secured_kafka.build_login_flags(user), "--exactly-once", "--create-topics"]
    flags += ["--dead-letter-topic", dead_letter_topic, "--checkpoint-topic", checkpoint_topic]

    def assert_check_reports(*phrases):
        output = run_check(outbox, *flags, code=78)
        assert [phrase for phrase in phrases if phrase not in output] == []

    secured_kafka.grant_acl(user, "Describe", f"{outbox.prefix}*")
    assert_check_reports(
        f"--operation DescribeConfigs --topic {dead_letter_topic}",
        f"--operation DescribeConfigs --topic {checkpoint_topic}",
        f"--operation Write --topic {outbox.get_topic()}",
        f"--operation Create --topic {outbox.prefix}",
        "--operation Write --transactional-id walpost",
    )
    secured_kafka.revoke_acl(user, "Describe", f"{outbox.prefix}*")
    secured_kafka.grant_acl(user, "Write Create", f"{outbox.prefix}*")
    secured_kafka.grant_acl(user, "Write DescribeConfigs", f"{name}-*")
    secured_kafka.grant_acl(user, "Write", "walpost*", "transactional-id")
    assert_check_reports(f'cannot create topic "{dead_letter_topic}": the Create ACL is missing')
    secured_kafka.grant_acl(user, "Create", f"{name}-*")
    secured_kafka.grant_acl(user, "Read", checkpoint_topic)
    run_check(outbox, *flags)
    assert secured_kafka.list_topics(name) == [outbox.get_topic()]

    outbox.insert_event(1, "new")
    outbox.insert_event(2, "not legal")
    assert [record.id for record in outbox.drain(*flags)] == ["1"]
    secured_kafka.revoke_acl(user, "Read", checkpoint_topic)
    assert_check_reports(f"--operation Read --topic {checkpoint_topic}")
    outbox.call("run", *flags, code=78)

    listing = outbox.call("dead-letters", "list", *flags, code=78)
    assert f"--operation Read --topic {dead_letter_topic}" in listing.log
    secured_kafka.grant_acl(user, "Read", dead_letter_topic)
    outbox.call("dead-letters", "requeue", *flags, "--topic", outbox.get_topic())
    assert sorted(record.id for record in outbox.read()) == ["1", "2"]


def test_a_producer_that_may_not_be_idempotent_sends_nothing(outbox, secured_kafka):
    user = secured_kafka.allocate_user()
    secured_kafka.grant_acl(user, "Describe", outbox.get_topic())
    assert "does not allow an idempotent producer" in run_check(
        outbox, *secured_kafka.build_login_flags(user), code=78
    )

    lsn = outbox.insert_event(1)
    relay = outbox.start(*secured_kafka.build_login_flags(user), ready=False)
    relay.wait_for_log("does not allow an idempotent producer")
    assert outbox.get_slot().confirmed < lsn
    assert outbox.read() == []


def test_a_kafka_transaction_recovers_from_a_revoked_acl(outbox, secured_kafka, name):
    user = secured_kafka.allocate_user()
    secured_kafka.grant_acl(user, "Write Describe", outbox.get_topic())
    secured_kafka.grant_acl(user, "Write Read Create DescribeConfigs", f"{name}-checkpoints")
    secured_kafka.grant_acl(user, "Write", "walpost*", "transactional-id")
    relay = outbox.set_exactly_once().start(*secured_kafka.build_login_flags(user))
    outbox.wait_confirmed(outbox.insert_event(1))
    secured_kafka.revoke_acl(user, "Write", outbox.get_topic())
    outbox.insert_event(2)
    relay.wait_reason("Kafka refused")
    secured_kafka.grant_acl(user, "Write", outbox.get_topic())
    assert outbox.wait_complete().duplicates == 0


def test_a_revoked_acl_blocks_the_slot_until_it_is_granted_again(outbox, secured_kafka, name):
    user, dead_letter_topic = secured_kafka.allocate_user(), f"{name}-dead-letters"
    secured_kafka.grant_acl(user, "Write", outbox.get_topic())
    secured_kafka.grant_acl(user, "Write Create DescribeConfigs", dead_letter_topic)
    relay = outbox.start(
        *secured_kafka.build_login_flags(user), "--dead-letter-topic", dead_letter_topic
    )
    outbox.insert_events(100)
    outbox.wait_confirmed()

    secured_kafka.revoke_acl(user, "Write", outbox.get_topic())
    outbox.insert_events(100)
    lsn = outbox.db.get_lsn()
    relay.wait_for_log(f"--operation Write --topic {outbox.get_topic()}")
    assert outbox.get_topic() in wait_until(
        lambda: outbox.get_topic() in (r := relay.wait_not_ready()) and r
    )
    assert_remains_true(lambda: outbox.get_slot().confirmed < lsn, 1)

    secured_kafka.grant_acl(user, "Write", outbox.get_topic())
    outbox.wait_complete()
    relay.wait_ready()
    assert secured_kafka.read(dead_letter_topic) == []


def test_a_rotated_password_is_reloaded_without_a_restart(outbox, secured_kafka, tmp_path):
    user, file = secured_kafka.allocate_user(), tmp_path / "password"
    secured_kafka.grant_acl(user, "Write", outbox.get_topic())
    file.write_text(f"{PASSWORD}\r\n")
    flags = secured_kafka.build_flags("PLAIN", sasl_mechanism="PLAIN", sasl_username=user)
    relay = outbox.start(*flags, "--kafka-password-file", file)
    outbox.wait_confirmed(outbox.insert_event(1))

    file.write_text(f"new-{PASSWORD}\n")
    secured_kafka.properties |= build_plain_login_config(
        {**secured_kafka.passwords, "root": PASSWORD, user: f"new-{PASSWORD}"}
    )
    secured_kafka.stop()
    secured_kafka.start()
    outbox.insert_event(2)
    assert outbox.wait_complete().duplicates == 0
    assert relay.running

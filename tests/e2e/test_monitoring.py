"""Metrics, probes and logs, and the alerts and dashboard that read them."""

import contextlib
import json
import os
import re
import socket
import time
from datetime import UTC, datetime
from http.client import HTTPConnection
from urllib.parse import urlencode

import pytest
import yaml

from deploy_support import DEPLOY, require_tool
from stack import ROOT, Process, reserve_port, tools, wait_until
from stack.ports import HOST
from stack.process import run

ALERTS = DEPLOY / "monitoring/alerts.yaml"
ALERT_TESTS = ROOT / "tests/deploy/alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]


def sum_metric(relay, name, **labels):
    """Return the sum of the samples with these labels, or -1 if there is none."""
    samples = re.findall(rf"^walpost_{name}\{{(.*)\}} (\S+)$", relay.get("/metrics")[1], re.M)
    expected = [f'{key}="{value}"' for key, value in labels.items()]
    values = [
        float(value)
        for sample_labels, value in samples
        if all(label in sample_labels for label in expected)
    ]
    return sum(values) if values else -1


def wait_for_metric(relay, name, predicate, **labels):
    relay.wait_for(
        lambda: predicate(sum_metric(relay, name, **labels)),
        f"{name} {labels} to satisfy the predicate",
    )


def test_counters_match_the_records_in_kafka(outbox):
    relay = outbox.start("--max-buffer", "8MB", "--dead-letter-topic", f"{outbox.name}-dead")
    outbox.insert_events(300, "order")
    outbox.insert_events(20, "invoice")
    outbox.insert_event(1, "not a topic")
    records = outbox.read(320)
    outbox.wait_confirmed()

    assert (
        sum_metric(relay, "events_total", topic=outbox.get_topic("order"), slot=outbox.name) == 300
    )
    assert sum_metric(relay, "events_total", topic=outbox.get_topic("invoice")) == 20
    invoices = [record for record in records if record.topic == outbox.get_topic("invoice")]
    assert sum_metric(relay, "event_bytes_total", topic=outbox.get_topic("invoice")) == sum(
        len(record.key + record.value) + len("id" + record.id) for record in invoices
    )
    assert sum_metric(relay, "dead_letters_total") == 1
    assert sum_metric(relay, "events_total") == 320
    assert sum_metric(relay, "delivery_latency_seconds_count") == 320
    assert sum_metric(relay, "delivery_latency_seconds_bucket", le="300") == 320
    assert sum_metric(relay, "delivery_latency_seconds_sum") > 0
    assert sum_metric(relay, "state", state="streaming") == sum_metric(relay, "state") == 1
    assert sum_metric(relay, "oldest_undelivered_age_seconds") == 0
    assert sum_metric(relay, "buffer_limit_bytes") == 8 << 20
    assert sum_metric(relay, "postgres_reconnects_total") == 0
    assert sum_metric(relay, "kafka_recoveries_total") == 0
    wait_for_metric(relay, "outbox_table_bytes", lambda size: size > 320 * 50)


def test_a_kafka_outage_shows_in_the_probes_and_the_gauges(outbox):
    relay = outbox.start(proxied=True)
    outbox.wait_confirmed(outbox.insert_event(1))
    outbox.kafka.drop_traffic()
    before = time.time()
    outbox.insert_event(2)
    outbox.write_unrelated_wal(5000)

    assert "kafka" in relay.wait_not_ready().lower()
    assert relay.get("/healthz") == (200, "ok\n")
    assert sum_metric(relay, "ready") == 0
    wait_for_metric(relay, "oldest_undelivered_age_seconds", lambda age: age > 2)
    assert sum_metric(relay, "oldest_undelivered_age_seconds") <= time.time() - before
    assert sum_metric(relay, "buffer_bytes") > 0
    wait_for_metric(relay, "slot_lag_bytes", lambda lag: lag > 5000 * 500)
    assert sum_metric(relay, "slot_lag_bytes") <= outbox.db.get_lsn() - outbox.get_slot().confirmed
    wait_for_metric(relay, "slot_retained_bytes", lambda size: size > 5000 * 500)
    assert sum_metric(relay, "events_total") == 1

    outbox.kafka.restore()
    relay.wait_ready()
    outbox.wait_confirmed()
    assert sum_metric(relay, "events_total") == 2
    assert sum_metric(relay, "oldest_undelivered_age_seconds") == 0
    assert sum_metric(relay, "delivery_latency_seconds_sum") > 2


def test_a_postgres_outage_shows_in_the_probes_and_in_json_logs(outbox, postgres):
    conninfo = outbox.db.get_conninfo(port=postgres.proxy.port)
    relay = outbox.start("--postgres", conninfo, "--log-format", "json", env={"TZ": "Asia/Tokyo"})
    postgres.proxy.refuse()
    assert "postgres" in relay.wait_not_ready().lower()
    assert relay.get("/healthz")[0] == 200
    assert sum_metric(relay, "state", state="connecting") == 1

    postgres.proxy.restore()
    outbox.wait_confirmed(outbox.insert_event(1))
    assert relay.get("/readyz") == (200, "streaming\n")
    assert sum_metric(relay, "postgres_reconnects_total") >= 1
    assert relay.stop() == 0
    entries = [json.loads(line) for line in relay.log.splitlines()]
    assert {entry["level"] for entry in entries} >= {"info", "warning"}
    for entry in entries:
        assert entry["message"]
        assert abs(datetime.now(UTC) - datetime.fromisoformat(entry["time"])).total_seconds() < 3600


def test_a_standby_is_ready_and_shows_its_takeover(outbox):
    first = outbox.start()
    wait_for_metric(first, "state", bool, state="streaming")
    standby = outbox.start()
    assert standby.get("/readyz") == (200, "standby\n")
    assert standby.get("/healthz")[0] == 200
    assert sum_metric(standby, "state", state="standby") == sum_metric(standby, "ready") == 1

    assert first.stop() == 0
    outbox.wait_confirmed(outbox.insert_event(1))
    assert (
        sum_metric(standby, "state", state="streaming") == sum_metric(standby, "events_total") == 1
    )


def test_a_standby_that_cannot_reach_kafka_is_not_ready(outbox):
    """Otherwise a rollout with a wrong address would replace the relay that works."""
    wait_for_metric(outbox.start(), "state", bool, state="streaming")
    standby = outbox.start("--brokers", f"{HOST}:{reserve_port()}", ready=False)
    standby.wait_for(lambda: "kafka" in standby.get("/readyz")[1].lower(), "/readyz to name Kafka")
    assert sum_metric(standby, "ready") == 0


def test_a_healthy_relay_logs_nothing_for_its_events(outbox):
    relay = outbox.start()
    outbox.wait_confirmed(outbox.insert_event(1))
    log = relay.log
    outbox.insert_events(1000)
    outbox.wait_confirmed()
    assert relay.get("/metrics")[0] == 200
    assert relay.log == log


def test_slow_large_and_many_requests_do_not_disturb_delivery(outbox, enter_context):
    relay = outbox.start(prefix=["prlimit", "--nofile=160"])
    slow_clients = [enter_context(socket.create_connection((HOST, relay.port))) for _ in range(300)]
    for client in slow_clients:
        with contextlib.suppress(ConnectionError):
            client.sendall(b"GET /metrics HTTP/1.1\r\nX: ")
    with socket.create_connection((HOST, relay.port)) as client, pytest.raises(ConnectionError):
        client.sendall(b"GET /" + b"a" * (64 << 20))

    outbox.insert_events(1000)
    outbox.wait_complete()
    assert relay.get("/readyz")[0] == 200
    assert len(os.listdir(f"/proc/{relay.pid}/fd")) < 128

    def is_slow_request_closed():
        try:
            slow_clients[-1].sendall(b"a")
        except ConnectionError:
            return True
        return False

    wait_until(is_slow_request_closed, "a request that never ends to be closed")
    assert "could not accept" not in relay.log


def test_run_exits_if_the_listen_address_is_unusable(outbox, enter_context):
    used_port = enter_context(socket.create_server((HOST, 0))).getsockname()[1]
    assert "already in use" in outbox.call("run", listen=used_port, code=78).log
    assert "ADDR:PORT" in outbox.call("run", "--listen", "9782", code=64).log


def test_alert_rules_pass_their_promtool_tests_and_are_documented():
    run([require_tool(tools.find_promtool), "check", "rules", ALERTS])
    run([require_tool(tools.find_promtool), "test", "rules", ALERT_TESTS])
    for rule in RULES:
        assert rule["alert"] in ALERT_TESTS.read_text()
        assert f"`{rule['alert']}`" in (ROOT / "docs/monitoring.md").read_text()


def start_prometheus(enter_context, directory, target_port):
    """Return a function that calls the Prometheus API and returns the data, or None."""
    job = {"job_name": "walpost", "static_configs": [{"targets": [f"{HOST}:{target_port}"]}]}
    config = directory / "prometheus.yaml"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    port = reserve_port()
    flags = [f"--config.file={config}", f"--web.listen-address={HOST}:{port}"]
    enter_context(
        Process(
            [require_tool(tools.find_prometheus), *flags, f"--storage.tsdb.path={directory}/data"]
        )
    )

    def call_api(path, parameters):
        with contextlib.closing(HTTPConnection(HOST, port)) as connection:
            try:
                connection.request("GET", f"/api/v1/{path}?{urlencode(parameters)}")
            except ConnectionError:
                return None
            response = connection.getresponse()
            assert response.status in (200, 503), response.read()
            return json.load(response)["data"] if response.status == 200 else None

    return call_api


def test_prometheus_answers_every_query_of_the_dashboard(
    new_outbox, new_postgres, enter_context, tmp_path
):
    promtool = require_tool(tools.find_promtool)
    outbox = new_outbox(new_postgres({"max_slot_wal_keep_size": "1GB"}))
    relay = outbox.start()
    call_api = start_prometheus(enter_context, tmp_path, relay.port)

    def expand_variables(text):
        variables = {
            "job": "walpost",
            "slot": outbox.name,
            "__rate_interval": "5m",
            "__range": "1h",
        }
        return re.sub(r"\$(\w+)", lambda item: variables[item[1]], text)

    def query_values(query):
        results = (call_api("query", {"query": expand_variables(query)}) or {}).get("result", [])
        return [float(item["value"][1]) for item in results if item["value"][1] != "NaN"]

    def query_values_under_load(query):
        outbox.insert_events(1)
        return query_values(query)

    dashboard = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
    panel_values = {
        panel["title"]: [
            wait_until(lambda query=target["expr"]: query_values_under_load(query), target["expr"])[
                0
            ]
            for target in panel["targets"]
        ]
        for panel in dashboard["panels"]
    }
    assert panel_values["Delivering"] == [1]
    assert panel_values["Dead letters"] == [0]
    assert 2**29 < panel_values["WAL left before invalidation"][0] < 2**31
    assert 0 < panel_values["Commit to acknowledgement"][0] < 300
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert call_api(f"label/{label}/values", {"match[]": expand_variables(series)}) == [
            expand_variables(f"${label}")
        ]

    page = relay.get("/metrics")[1]
    enter_context(Process([promtool, "check", "metrics"], stdin=page)).check()
    for rule in RULES:
        for name in re.findall(r"\b(?:walpost|process)_\w+", rule["expr"]):
            assert query_values(name), f"{rule['alert']} reads {name}, which walpost does not serve"
    for name in re.findall(r"^# TYPE (\S+)", page, re.M):
        assert f"`{name}`" in (ROOT / "docs/monitoring.md").read_text()

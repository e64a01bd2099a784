"""The container, Compose, Helm and sidecar files. No engine or cluster is needed: each is checked
by its own tool, and the command line and environment that it yields run against real servers."""

import json
import re
import secrets
import signal

import pytest
import yaml

import stack
from deploy_support import DEPLOY, require_tool
from stack import ROOT, Process, Relay, reserve_port, tools
from stack.ports import HOST
from stack.process import run

CHART = DEPLOY / "helm/walpost"
VALUES = ROOT / "tests/deploy/values.yaml"
SIDECAR = DEPLOY / "kubernetes/sidecar.yaml"


def render_chart(*options):
    return run([require_tool(tools.find_helm), "template", "shop", CHART, *options])


def filter_by_kind(kind, manifest):
    return [item for item in yaml.safe_load_all(manifest) if item and item["kind"] == kind]


def prepare_container(pod, container, files, root):
    """Mount the secrets in `files` under `root`; return a loopback port and the environment."""
    volumes = {item["name"]: item["secret"] for item in pod["volumes"] if "secret" in item}
    for mount in container["volumeMounts"]:
        for key, text in files.get(volumes.get(mount["name"], {}).get("secretName"), {}).items():
            path = root / mount["mountPath"].lstrip("/") / key
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    env = {
        item["name"]: item["value"].replace("$$", "$").replace("/etc/", f"{root}/etc/")
        for item in container["env"]
    }
    assert env["WALPOST_LISTEN"] == f":{container['ports'][0]['containerPort']}"
    port = reserve_port()
    return port, {**env, "WALPOST_LISTEN": f"{HOST}:{port}"}


@pytest.fixture
def password_outbox(new_outbox, new_postgres):
    """An outbox on a server where the role `walpost` needs its `password`."""
    server = new_postgres(at_least=15, hba=["host all walpost all scram-sha-256"])
    outbox = new_outbox(server)
    outbox.password = secrets.token_hex(8)
    outbox.db.run_sql(f"CREATE ROLE walpost SUPERUSER LOGIN PASSWORD '{outbox.password}'")
    return outbox


def test_every_file_names_the_version(walpost):
    version = walpost("--version").output.split()[1]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
    for path in SIDECAR, DEPLOY / "container/Dockerfile", ROOT / "docs/deployment.md":
        assert set(re.findall(r"walpost:(\d+\.[\d.]+)", path.read_text())) == {version}


def test_the_image_passes_its_linter_and_has_every_library():
    dockerfile = DEPLOY / "container/Dockerfile"
    run([require_tool(tools.find_hadolint), dockerfile])
    final_stage = dockerfile.read_text().split("\nFROM ")[-1]
    packages = re.findall(r"\blib[\w.-]+", final_stage)
    needed = re.findall(r"NEEDED.*\[(.*)\.so", run(["readelf", "-d", stack.get_walpost_binary()]))
    # libssl's package has libcrypto too.
    for library in set(needed) - {"libc", "libm", "libcrypto", "libasan", "libubsan"}:
        assert any(package.startswith(library.replace("_", "-")) for package in packages), library
    assert re.search(r"^USER [1-9]", final_stage, re.M)


def test_the_compose_services_deliver_an_event(new_postgres, new_outbox):
    file = DEPLOY / "container/compose.yaml"
    services = json.loads(
        run([require_tool(tools.find_compose), "-f", file, "config", "--format=json"])
    )
    postgres, walpost = (services["services"][name] for name in ("postgres", "walpost"))
    assert (ROOT / walpost["build"]["context"] / walpost["build"]["dockerfile"]).exists()
    for service in services["services"].values():
        assert {port["host_ip"] for port in service["ports"]} == {HOST}
    env = walpost["environment"]
    assert env["PGPASSWORD"] == postgres["environment"]["POSTGRES_PASSWORD"]
    advertised = services["services"]["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    assert f"://{env['WALPOST_BROKERS']}" in advertised

    server = new_postgres(dict(word.split("=") for word in postgres["command"][2::2]))
    outbox = new_outbox(server, create=False)
    port = reserve_port()
    env["WALPOST_POSTGRES"] += f" host={HOST} port={server.port}"
    env.update(WALPOST_BROKERS=outbox.kafka.bootstrap, WALPOST_LISTEN=f"{HOST}:{port}")
    relay = Relay(*walpost["command"], env=env)
    relay.port = port
    relay.wait_ready()
    insert = re.search(r"INSERT INTO outbox[^\"]*", (ROOT / "docs/deployment.md").read_text())[0]
    server.run_sql(insert.replace("'order'", f"'{outbox.name}'"))
    (record,) = outbox.kafka.read(prefix=f"outbox.event.{outbox.name}", count=1)
    assert (record.key, record.value) == (b"42", b'{"total": 9}')


def test_the_manifests_are_valid_and_restricted(tmp_path):
    run([require_tool(tools.find_helm), "lint", "--strict", CHART, "-f", VALUES])
    manifest = render_chart("-f", VALUES)
    (tmp_path / "all.yaml").write_text(manifest)
    run([require_tool(tools.find_kubernetes_validate), "--strict", tmp_path / "all.yaml", SIDECAR])

    deployments = filter_by_kind("Deployment", manifest)
    assert [item["spec"]["replicas"] for item in deployments] == [2, 1]
    (budget,) = filter_by_kind("PodDisruptionBudget", manifest)
    assert budget["spec"]["selector"] == deployments[0]["spec"]["selector"]
    (monitor,) = filter_by_kind("PodMonitor", manifest)
    for deployment in deployments:
        template = deployment["spec"]["template"]
        (container,) = template["spec"]["containers"]
        labels = template["metadata"]["labels"]
        assert monitor["spec"]["selector"]["matchLabels"].items() <= labels.items()
        assert monitor["spec"]["podMetricsEndpoints"][0]["port"] == container["ports"][0]["name"]
        assert (template["spec"]["securityContext"] | container["securityContext"]).items() >= {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        }.items()
    (rule,) = filter_by_kind("PrometheusRule", manifest)
    assert rule["spec"] == yaml.safe_load((DEPLOY / "monitoring/alerts.yaml").read_text())
    (dashboard,) = filter_by_kind("ConfigMap", manifest)
    assert json.loads(dashboard["data"]["walpost.json"])["uid"] == "walpost"


@pytest.mark.parametrize(
    "values, reason",
    [
        ({"kafka": {"brokers": ""}}, "set kafka.brokers"),
        ({"postgres": {"connection": ""}}, "set postgres.connection"),
        ({"postgres": {"connection": "postgres://u:hush@db/x"}}, "use postgres.passwordSecret"),
        ({"postgres": {"connection": "host=db password = hush"}}, "use postgres.passwordSecret"),
        ({"kafka": {"properties": {"sasl.password": "hush"}}}, "use kafka.passwordSecret"),
        ({"flags": {"new-slot": True}}, "hide every later loss"),
        ({"slots": [{"name": "a"}, {"name": "a"}]}, "slots has a twice"),
        ({"slots": [{"name": "Not-A-Slot"}]}, "pattern"),
        ({"replicas": 2}, "replicas"),
    ],
)
def test_the_chart_rejects_invalid_values(values, reason, tmp_path):
    base = {"postgres": {"connection": "host=db"}, "kafka": {"brokers": "kafka:9092"}}
    (tmp_path / "base").write_text(json.dumps(base))
    (tmp_path / "case").write_text(json.dumps(values))
    with pytest.raises(RuntimeError, match=reason) as error:
        render_chart("-f", tmp_path / "base", "-f", tmp_path / "case")
    assert "hush" not in str(error.value)


def test_the_charts_pods_shard_the_events_and_survive_a_rollout(password_outbox, tmp_path):
    local_values = {
        "postgres": {"connection": password_outbox.db.get_conninfo(user="walpost")},
        "kafka": {"brokers": password_outbox.kafka.bootstrap},
        "flags": {"topic": password_outbox.get_topic("{aggregate_type}")},
    }
    (tmp_path / "local-values").write_text(json.dumps(local_values))
    files = {
        "database": {"password": password_outbox.password},
        "kafka": {"client.properties": "client.id=chart\n"},
    }

    def start_pod(deployment):
        pod = deployment["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        port, env = prepare_container(pod, container, files, tmp_path)
        assert env["WALPOST_HEADER"] == """price='$(HOME) $$5 "é"'\nat=@position"""
        relay = Relay(*container["args"], env=env)
        relay.port = port
        for probe in "livenessProbe", "readinessProbe":
            path = container[probe]["httpGet"]["path"]
            relay.wait_for(lambda path=path: relay.get(path)[0] == 200, probe)
        assert Relay("status", env=env).wait() == 0  # as under `kubectl exec`
        return relay

    even, odd = filter_by_kind(
        "Deployment", render_chart("-f", VALUES, "-f", tmp_path / "local-values")
    )
    old = start_pod(even)
    start_pod(odd)
    password_outbox.insert_events(100)
    start_pod(even)
    assert old.stop() == 0
    password_outbox.insert_events(100)
    assert password_outbox.wait_complete().duplicates == 0


def test_the_sidecar_survives_a_failed_relay_and_forwards_sigterm(
    password_outbox, tmp_path, enter_context
):
    pod = yaml.safe_load(SIDECAR.read_text())["spec"]["template"]["spec"]
    (container,) = pod["initContainers"]
    assert not [key for key in container if key.endswith("Probe")]
    files = {"walpost-postgres": {"password": password_outbox.password}}
    _, env = prepare_container(pod, container, files, tmp_path)
    env |= {**password_outbox.env, "WALPOST_SLOT": "shop", "PATH": f"{tmp_path}:/usr/bin:/bin"}
    env["WALPOST_POSTGRES"] = password_outbox.db.get_conninfo(user="walpost")
    # The kernel ends the rest of a container with its first process; here nothing else would.
    for program, real_path in ("walpost", stack.get_walpost_binary()), ("sleep", "/bin/sleep"):
        (tmp_path / program).write_text(
            f'#!/bin/sh\nexec setpriv --pdeathsig KILL {real_path} "$@"\n'
        )
        (tmp_path / program).chmod(0o755)

    failing = enter_context(Process(container["command"], env=env))
    failing.wait_for_log('"level":"error"')
    stack.assert_remains_true(lambda: failing.running, 1, "the container runs")
    assert failing.stop() == 0

    password_outbox.call("init", "--slot", "shop")
    working = enter_context(Process(container["command"], env=env))
    password_outbox.insert_event(1)
    assert len(password_outbox.read(1)) == 1
    before = password_outbox.db.get_lsn()
    password_outbox.insert_event(2)
    password_outbox.read(2)
    working.signal(signal.SIGTERM)
    assert working.wait() == 0
    assert password_outbox.db.get_slot("shop").confirmed > before

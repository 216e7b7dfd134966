"""Metrics, alerts, the dashboard and the Compose file, with a real Prometheus."""

import contextlib
import json
import math
import os
import re
import shutil
import time
from pathlib import Path

import pytest
import yaml
from programs import CHART, DEPLOY, daemon, free_ports, render, run

from octavo.config.loading import load_models
from octavo.protocol.messages import SHUTDOWN_TIMEOUT_S
from support.servers import wait_for

COMPOSE = DEPLOY / "compose"
DASHBOARD = json.loads((COMPOSE / "grafana/dashboard.json").read_text())
ALERTS = CHART / "files/alerts.yaml"


def make_traffic(server):
    """A repeated prompt, for the prefix cache, and a repetitive reply, for speculation."""
    body = {"prompt": [65] * 100, "max_tokens": 40, "logit_bias": {"65": 100}}
    server.complete(**body).raise_for_status()


@pytest.fixture
def server(serve):
    return serve("--threads=1")


@pytest.fixture
def prometheus(server, tmp_path):
    """Configured as in Compose, but faster, and with the label that a ServiceMonitor adds."""
    config = yaml.safe_load((COMPOSE / "prometheus.yaml").read_text())
    config["global"]["scrape_interval"] = "1s"
    target = {"targets": [f"127.0.0.1:{server.port}"], "labels": {"namespace": "default"}}
    config["scrape_configs"][0]["static_configs"] = [target]
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    shutil.copy(ALERTS, tmp_path)
    (port,) = free_ports(1)
    with daemon(
        tmp_path / "prometheus.log",
        "prometheus",
        f"--config.file={tmp_path}/prometheus.yaml",
        f"--storage.tsdb.path={tmp_path}/series",
        f"--web.listen-address=127.0.0.1:{port}",
        ready_url=f"http://127.0.0.1:{port}/-/ready",
    ) as http:
        yield (
            lambda path, **query: (
                http.get(f"/api/v1/{path}", params=query).raise_for_status().json()["data"]
            )
        )


def test_promtool_objects_only_to_the_colon_in_vllms_names(server):
    make_traffic(server)
    text = server.http.get("/metrics").text
    complaints = run("promtool", "check", "metrics", input=text, check=False).stderr.splitlines()
    assert all(re.fullmatch(r"vllm:\w+ .* should not contain ':'", line) for line in complaints)
    run("promtool", "check", "metrics", input=text.replace("vllm:", "vllm_"))


def test_promtool_passes_the_rules(tmp_path):
    rules = render("cpu", alerts={"enabled": True})["PrometheusRule"]["spec"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    run("promtool", "check", "rules", ALERTS, tmp_path / "rules.yaml")
    run("promtool", "test", "rules", Path(__file__).with_name("alerts_test.yaml"))


def test_every_query_returns_data(server, prometheus):
    panels = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    queries = {text.replace("$job", "octavo").replace("$__rate_interval", "1m") for text in panels}
    scaling = render("cpu", autoscaling={"enabled": True, "prometheusUrl": "http://prometheus"})
    queries.add(scaling["ScaledObject"]["spec"]["triggers"][0]["metadata"]["query"])
    # An alert returns nothing while all is well, so ask for each series that it reads.
    (group,) = prometheus("rules")["groups"]
    queries |= {s for rule in group["rules"] for s in re.findall(r"[\w:]+{.*?}", rule["query"])}
    assert len(queries) > len(panels) > 0

    def has_data(query):
        results = prometheus("query", query=query)["result"]
        return results and all(math.isfinite(float(result["value"][1])) for result in results)

    def all_have_data():
        make_traffic(server)
        time.sleep(0.5)
        queries.difference_update([query for query in queries if has_data(query)])
        return not queries

    with contextlib.suppress(AssertionError):
        wait_for(all_have_data, 60)
    assert queries == set()

    (variable,) = [item for item in DASHBOARD["templating"]["list"] if item["type"] == "query"]
    series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
    assert prometheus(f"label/{label}/values", **{"match[]": series}) == ["octavo"]


@pytest.mark.parametrize("variables", [{}, {"BACKEND": "openvino", "OCTAVO_API_KEY": "key"}])
def test_the_compose_file_is_whole_and_local(variables, tmp_path):
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)} | variables
    result = run("docker-compose", "config", "--format=json", cwd=COMPOSE, env=environment)
    services = json.loads(result.stdout)["services"]
    for service in services.values():
        assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
        binds = [Path(item["source"]) for item in service["volumes"] if item["type"] == "bind"]
        assert all(path.is_file() for path in binds)

    octavo = services["octavo"]
    assert Path(octavo["build"]["context"], octavo["build"]["dockerfile"]).is_file()
    given = {name: value for name, value in octavo["environment"].items() if value is not None}
    (settings,) = load_models({}, given, None)
    assert bool(settings.api_key) is ("OCTAVO_API_KEY" in variables)
    assert settings.backend == variables.get("BACKEND", "cpu")
    minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", octavo["stop_grace_period"]).groups()
    assert int(minutes) * 60 + int(seconds) > settings.drain_timeout + SHUTDOWN_TIMEOUT_S

"""The Helm chart, on a real API server and controller manager. There is no kubelet."""

import base64
import json
import os
import secrets
import ssl
from pathlib import Path

import pytest
import yaml
from programs import CHART, daemon, free_ports, helm, render, router, run
from pydantic import ByteSize, TypeAdapter

from octavo.cli.commands import calibrate
from octavo.config.loading import load_models
from octavo.config.settings import Settings
from octavo.protocol.messages import SHUTDOWN_TIMEOUT_S
from support.servers import wait_for

PROFILES = ["cpu"], ["cpu-fp8"], ["openvino"], ["hpu"], ["openvino", "two-sockets"]
EVERYTHING = {
    "apiKey": {"value": "a key"},
    "hubToken": {"existingSecret": "hub"},
    "chatTemplate": "{{ messages }}",
    "image": {"pullSecrets": ["registry"]},
    "service": {"port": 80, "annotations": {"a": "1"}},
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    "podLabels": {"team": "true"},
    "podAnnotations": {"note": "a: b"},
    "tolerations": [{"key": "inference", "operator": "Exists"}],
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "alerts": {"enabled": True},
    "autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus:9090"},
    "inferencePool": {"enabled": True, "endpointPicker": {"name": "picker"}},
}
CALIBRATION = {"calibration": {"enabled": True, "data": "A sample.\n"}}
TWO_CARDS = {"config": {"tensor_parallel_size": 2}, "resources": {"limits": {"habana.ai/gaudi": 2}}}
CUSTOM_KINDS = {
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "ScaledObject": "keda.sh/v1alpha1",
    "InferencePool": "inference.networking.k8s.io/v1",
}


def custom_definitions():
    """Those in the folder $UPSTREAM_CRDS, or else ones that take any fields."""
    if folder := os.environ.get("UPSTREAM_CRDS"):
        yield from (yaml.safe_load(path.read_text()) for path in Path(folder).glob("*.yaml"))
        return
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind, api_version in CUSTOM_KINDS.items():
        (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
        approval = {"api-approved.kubernetes.io": "unapproved, for tests"}
        yield {
            "metadata": {"name": f"{plural}.{group}", "annotations": approval},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
            },
        }


class Cluster:
    def __init__(self, http, kubeconfig):
        self.http, self.kubeconfig = http, kubeconfig

    def create(self, path, item):
        response = self.http.post(path, json=item)
        assert response.status_code == 201, response.text

    def patch(self, path, changes):
        headers = {"Content-Type": "application/merge-patch+json"}
        self.http.patch(path, json=changes, headers=headers).raise_for_status()

    def namespace(self, level):
        name = f"n{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/enforce": level}
        self.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        self.create(f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})
        return name

    def install(self, namespace, files, values=None, release="octavo"):
        flags = f"--kubeconfig={self.kubeconfig}", f"--namespace={namespace}"
        result = helm("upgrade", "--install", release, *flags, files=files, values=values)
        assert "Warning" not in result.stderr, result.stderr

    def items(self, namespace, plural, api_version="v1"):
        root = "apis" if "/" in api_version else "api"
        response = self.http.get(f"/{root}/{api_version}/namespaces/{namespace}/{plural}")
        return response.raise_for_status().json()["items"]

    def wait_pods(self, namespace, count, component="server"):
        def pods():
            every = self.items(namespace, "pods")
            label = "app.kubernetes.io/component"
            return [pod for pod in every if pod["metadata"]["labels"][label] == component]

        wait_for(lambda: len(pods()) == count, 60)
        return pods()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    store_port, peer_port, port, manager_port = free_ports(4)
    store, peer = f"http://127.0.0.1:{store_port}", f"http://127.0.0.1:{peer_port}"
    url, token = f"https://127.0.0.1:{port}", secrets.token_hex()
    key, certificate, kubeconfig = folder / "key", folder / "certificate", folder / "kubeconfig"
    run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate),
        *("-addext", "basicConstraints=CA:FALSE"),  # the router takes no CA as a server
    )
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    server = {"server": url, "certificate-authority": str(certificate)}
    access = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    kubeconfig.touch(0o600)
    kubeconfig.write_text(json.dumps(access))
    serving = (
        "--bind-address=127.0.0.1",
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={key}",
    )
    trust = ssl.create_default_context(cafile=certificate)
    with (
        daemon(
            folder / "etcd.log",
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            ready_url=f"{store}/health",
        ),
        daemon(
            folder / "api.log",
            "kube-apiserver",
            *serving,
            f"--secure-port={port}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # any other refuses a loopback address
            f"--etcd-servers={store}",
            f"--token-auth-file={folder}/tokens",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={url}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=192.0.2.0/24",
            ready_url=f"{url}/readyz",
            verify=trust,
            headers={"Authorization": f"Bearer {token}"},
        ) as http,
        daemon(
            folder / "manager.log",
            "kube-controller-manager",
            *serving,
            f"--secure-port={manager_port}",
            f"--kubeconfig={kubeconfig}",
            "--leader-elect=false",
            "--controllers=deployment,replicaset,job,disruption",
            ready_url=f"https://127.0.0.1:{manager_port}/healthz",
            verify=trust,
        ),
    ):
        cluster = Cluster(http, kubeconfig)
        for definition in custom_definitions():
            cluster.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        for kind, api_version in CUSTOM_KINDS.items():
            wait_for(lambda k=kind, v=api_version: f'"{k}"' in http.get(f"/apis/{v}").text, 60)
        yield cluster


def settings_in(config_map, tmp_path, environment=()):
    (path := tmp_path / "octavo.yaml").write_text(config_map["data"]["octavo.yaml"])
    return load_models({}, dict(environment), path)[0]


def pod_of(objects, kind="Deployment"):
    return objects[kind]["spec"]["template"]["spec"]


@pytest.mark.parametrize("files", PROFILES, ids="+".join)
def test_each_profile_makes_pods_and_settings(cluster, files, tmp_path):
    namespace = cluster.namespace("privileged" if "hpu" in files else "restricted")
    cluster.install(namespace, files)
    pods = cluster.wait_pods(namespace, 2 if "two-sockets" in files else 1)
    (container,) = pods[0]["spec"]["containers"]
    assert pods[0]["status"]["qosClass"] == "Guaranteed"  # which pinning needs
    assert pods[0]["spec"]["enableServiceLinks"] is False
    backend = files[0].removesuffix("-fp8")
    assert container["image"] == f"octavo:{backend}"
    assert container["securityContext"]["readOnlyRootFilesystem"] is ("hpu" not in files)
    assert ("habana.ai/gaudi" in container["resources"]["requests"]) is ("hpu" in files)

    (config_map,) = cluster.items(namespace, "configmaps")
    settings = settings_in(config_map, tmp_path)
    assert (settings.backend, settings.host) == (backend, "0.0.0.0")
    assert (settings.kv_cache_dtype == "fp8_e4m3") == ("cpu-fp8" in files)
    assert settings.port == container["ports"][0]["containerPort"]

    (service,) = cluster.items(namespace, "services")
    assert service["spec"]["selector"].items() <= pods[0]["metadata"]["labels"].items()

    def guarded_pods():
        (budget,) = cluster.items(namespace, "poddisruptionbudgets", "policy/v1")
        return budget["status"]["expectedPods"]

    wait_for(lambda: guarded_pods() == len(pods), 60)


def test_a_restricted_namespace_refuses_the_gaudi_pod(cluster):
    pod = {"metadata": {"name": "gaudi"}, "spec": pod_of(render("hpu"))}
    path = f"/api/v1/namespaces/{cluster.namespace('restricted')}/pods"
    response = cluster.http.post(path, json=pod)
    assert response.status_code == 403
    assert "SYS_NICE" in response.text


@pytest.mark.parametrize("release", ["octavo", "1." + "long" * 12])
def test_every_option_is_accepted(cluster, release):
    namespace = cluster.namespace("privileged")
    cluster.install(namespace, ["hpu"], EVERYTHING, release)
    (pod,) = cluster.wait_pods(namespace, 1)
    made = {
        kind: cluster.items(namespace, f"{kind.lower()}s", api_version)[0]
        for kind, api_version in CUSTOM_KINDS.items()
    }
    (service,) = cluster.items(namespace, "services")
    (deployment,) = cluster.items(namespace, "deployments", "apps/v1")
    for kind, chosen in ("ServiceMonitor", service), ("InferencePool", pod):
        selector = made[kind]["spec"]["selector"]["matchLabels"]
        assert selector.items() <= chosen["metadata"]["labels"].items()
    assert made["ScaledObject"]["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    series = f'job="{service["metadata"]["name"]}",namespace="{namespace}"'
    rules = made["PrometheusRule"]["spec"]["groups"][0]["rules"]
    assert all(rule["expr"].count(series) == rule["expr"].count("{") > 0 for rule in rules)


def test_calibration_takes_the_servers_place_and_shares_their_volume(cluster):
    namespace = cluster.namespace("privileged")
    cluster.install(namespace, ["hpu"], EVERYTHING)
    cluster.wait_pods(namespace, 1)
    cluster.install(namespace, ["hpu"], EVERYTHING | CALIBRATION)
    (job_pod,) = cluster.wait_pods(namespace, 1, "calibration")
    cluster.wait_pods(namespace, 0)
    assert not cluster.items(namespace, "scaledobjects", CUSTOM_KINDS["ScaledObject"])
    (service,) = cluster.items(namespace, "services")
    assert not service["spec"]["selector"].items() <= job_pod["metadata"]["labels"].items()
    (container,) = job_pod["spec"]["containers"]
    command, *arguments = container["args"]
    given = calibrate.make_context(command, arguments).params
    mounts = {mount["name"]: Path(mount["mountPath"]) for mount in container["volumeMounts"]}
    (config_map,) = cluster.items(namespace, "configmaps")
    assert command == calibrate.name
    assert config_map["data"][str(given["data"].relative_to(mounts["config"]))] == "A sample.\n"
    assert given["output"].is_relative_to(mounts["cache"])

    cluster.install(namespace, ["hpu"], EVERYTHING)
    (server_pod,) = cluster.wait_pods(namespace, 1)
    (claim,) = cluster.items(namespace, "persistentvolumeclaims")
    cache = {"name": "cache", "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}}
    assert cache in job_pod["spec"]["volumes"]
    assert cache in server_pod["spec"]["volumes"]


def test_a_70b_model_is_measured_on_two_cards_and_served_on_one(cluster, tmp_path):
    bf16_bytes, gaudi2_bytes = 2 * 70.6e9, 96e9
    namespace, files = cluster.namespace("privileged"), ["hpu", "hpu-70b"]
    cluster.install(namespace, files, CALIBRATION)
    (job,) = cluster.wait_pods(namespace, 1, "calibration")[0]["spec"]["containers"]
    given = calibrate.make_context("calibrate", job["args"][1:]).params
    cluster.install(namespace, files)
    (server,) = cluster.wait_pods(namespace, 1)[0]["spec"]["containers"]
    (config_map,) = cluster.items(namespace, "configmaps")
    (claim,) = cluster.items(namespace, "persistentvolumeclaims")

    def amount(container, name):
        text = container["resources"]["requests"][name]
        return TypeAdapter(ByteSize).validate_python(text.replace("i", "iB"))

    assert amount(job, "habana.ai/gaudi") == int(given["flags"]["tensor_parallel_size"]) == 2
    assert amount(job, "habana.ai/gaudi") * gaudi2_bytes > 1.25 * bf16_bytes
    served_on = settings_in(config_map, tmp_path).tensor_parallel_size
    assert amount(server, "habana.ai/gaudi") == given["cards"] == served_on == 1
    # Room for the weights as they were loaded, and for their FP8 copy.
    assert min(amount(job, "memory"), amount(server, "memory")) > 1.5 * bf16_bytes
    assert amount(claim["spec"], "storage") > 1.5 * bf16_bytes


@pytest.mark.parametrize("values", [{}, {"startupSeconds": 100}])
def test_the_startup_probe_outlasts_the_start_timeout(values, tmp_path):
    objects = render("hpu", **values)
    probe = pod_of(objects)["containers"][0]["startupProbe"]
    timeout_s = settings_in(objects["ConfigMap"], tmp_path).start_timeout
    assert timeout_s == values.get("startupSeconds", Settings(model="a").start_timeout)
    assert 0 < probe["periodSeconds"] * probe["failureThreshold"] - timeout_s < 120


def test_text_and_large_numbers_arrive_unchanged(cluster, tmp_path):
    text = ' {{ .Values }} "é" \\n 😀 <no value> $(HOME): # yes\n---\n\n'
    config = {
        "model": "no",
        "revision": "0123456",
        "served_model_name": text.strip(),
        "kv_cache_size": 3 * 2**33 + 1,
        "max_model_len": 1_048_576,
        "openvino_properties": {"CACHE_SIZE": 20_000_000, "ENABLE_CPU_PINNING": "NO"},
    }
    values = {"config": config, "chatTemplate": text, "apiKey": {"value": text}}
    namespace = cluster.namespace("restricted")
    cluster.install(namespace, ["openvino"], values | {"startupSeconds": 10_000_000})
    (config_map,) = cluster.items(namespace, "configmaps")
    settings = settings_in(config_map, tmp_path)
    assert json.dumps(settings.model_dump(include=set(config)), sort_keys=True) == json.dumps(
        config | {"served_model_name": [text.strip()]}, sort_keys=True
    )
    assert config_map["data"][settings.chat_template.name] == text
    (secret,) = [item for item in cluster.items(namespace, "secrets") if item["type"] == "Opaque"]
    assert base64.b64decode(secret["data"]["api-key"]).decode() == text


def test_secrets_reach_the_pod_by_reference_only():
    objects = render("cpu", apiKey={"value": "hunter2"}, hubToken={"existingSecret": "hub"})
    assert "hunter2" not in json.dumps(objects)
    environment = pod_of(objects)["containers"][0]["env"]
    assert {v["name"]: v["valueFrom"]["secretKeyRef"] for v in environment if "value" not in v} == {
        "OCTAVO_API_KEY": {"name": objects["Secret"]["metadata"]["name"], "key": "api-key"},
        "HF_TOKEN": {"name": "hub", "key": "hub-token"},
    }


@pytest.mark.parametrize("config", [{}, {"drain_timeout": 0}, {"drain_timeout": 300.5}])
def test_the_grace_period_covers_the_delay_the_drain_and_the_shutdown(config, tmp_path):
    objects = render("cpu", config=config)
    pod, drain_s = pod_of(objects), settings_in(objects["ConfigMap"], tmp_path).drain_timeout
    delay_s = pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    spare_s = pod["terminationGracePeriodSeconds"] - delay_s - drain_s - SHUTDOWN_TIMEOUT_S
    assert 5 < spare_s < 15


def test_new_settings_replace_the_pods_and_scaling_does_not():
    def template(**values):
        return render("cpu", **values)["Deployment"]["spec"]["template"]

    assert template(replicas=3) == template() != template(config={"max_num_seqs": 2})


def test_pods_stay_on_one_node_only_if_their_claim_needs_it():
    spread = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}}
    once = pod_of(render("cpu", cache={"existingClaim": "mine"}, affinity=spread))
    assert set(once["affinity"]) == {"podAffinity", "podAntiAffinity"}
    many = pod_of(render("cpu", cache={"persistent": True, "accessMode": "ReadWriteMany"}))
    assert "affinity" not in many


def test_the_probes_keep_a_loading_server_alive_and_out_of_service(serve):
    container = pod_of(render("cpu"))["containers"][0]
    probes = [container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
    loading = serve("--api-key=key", faults={"load_s": 600}, wait=False)
    wait_for(loading.status, 60)
    assert [loading.status(probe["httpGet"]["path"]) for probe in probes] == [503, 503, 200]


def test_the_router_follows_the_pods(cluster, serve, tmp_path, monkeypatch):
    """A server on the chart's ConfigMap stands for the pod, and this test for the kubelet."""
    namespace = cluster.namespace("restricted")
    cluster.install(namespace, ["cpu"])
    (pod,) = cluster.wait_pods(namespace, 1)
    (config_map,) = cluster.items(namespace, "configmaps")
    (config := tmp_path / "octavo.yaml").write_text(config_map["data"]["octavo.yaml"])
    server = serve(f"--config={config}", "--host=127.0.0.1")
    path = f"/api/v1/namespaces/{namespace}/pods/{pod['metadata']['name']}"
    ready = {"type": "Ready", "status": "True"}
    status = {"phase": "Running", "podIP": "127.0.0.1", "conditions": [ready]}
    cluster.patch(f"{path}/status", {"status": status})

    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
    with router(
        tmp_path / "router.log",
        "--service-discovery",
        f"--service-discovery-namespace={namespace}",
        f"--service-discovery-port={server.port}",
        *("--selector", "app.kubernetes.io/instance=octavo", "app.kubernetes.io/component=server"),
    ) as http:

        def workers():
            return [worker["url"] for worker in http.get("/workers").json()["workers"]]

        assert wait_for(workers, 60) == [server.url]
        response = http.post("/v1/completions", json={"prompt": "Once"})
        assert response.status_code == 200, response.text
        # The finalizer holds the pod in Terminating, as the pre-stop delay would.
        cluster.patch(path, {"metadata": {"finalizers": ["octavo.test/stopping"]}})
        cluster.http.delete(path).raise_for_status()
        wait_for(lambda: not workers(), 60)


def test_the_schema_knows_every_setting():
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert set(schema["properties"]["config"]["properties"]) == {"models", *Settings.model_fields}


def test_a_list_of_models_replaces_the_default_one(tmp_path):
    listed = [{"model": "a/chat", "served_model_name": ["chat", "b"], "threads": 2}, "a/embedder"]
    config_map = render("cpu", config={"models": listed})["ConfigMap"]
    (path := tmp_path / "octavo.yaml").write_text(config_map["data"]["octavo.yaml"])
    served = [(s.names, s.threads, s.backend) for s in load_models({}, {}, path)]
    assert served == [(["chat", "b"], 2, "cpu"), (["a/embedder"], None, "cpu")]


@pytest.mark.parametrize(
    ("hardware", "values", "cause"),
    [
        ("cpu", {"replicaCount": 2}, "replicaCount"),
        ("cpu", {"config": {"max_num_seq": 2}}, "max_num_seq"),
        ("cpu", {"config": {"model": ""}}, "model"),
        ("cpu", {"config": {"revision": 123}}, "revision"),
        ("cpu", {"config": {"drain_timeout": "1m"}}, "drain_timeout"),
        ("cpu", {"config": {"api_key": "key"}}, "not secret"),
        ("hpu", {"config": {"vllm_args": {"hf_token": "token"}}}, "not secret"),
        ("cpu", {"config": {"drain_timeout": None}}, "drain_timeout"),
        ("cpu", {"config": {"models": [{"model": "a", "thread": 1}]}}, "thread"),
        ("cpu", {"config": {"models": [{"threads": 1}]}}, "model"),
        ("cpu", {"config": {"models": [{"model": "a", "api_key": "key"}]}}, "whole server"),
        ("cpu", {"config": {"models": ["a", "b"], "revision": "v2"}}, "for one model"),
        ("cpu", {"config": {"port": 80}}, "service.port"),
        ("cpu", {"config": {"chat_template": "/a"}, "chatTemplate": "a"}, "not both"),
        ("cpu", {"apiKey": {"value": "key", "existingSecret": "mine"}}, "not both"),
        ("cpu", {"apiKey": {"value": "a"}, "hubToken": {"value": "b", "key": "api-key"}}, "differ"),
        ("cpu", {"cache": {"size": "50 GB"}}, "size"),
        ("hpu", {"config": {"tensor_parallel_size": 2}}, "1 of habana.ai/gaudi"),
        ("cpu", {"config": {"start_timeout": 60}}, "Set startupSeconds"),
        (
            "hpu",
            TWO_CARDS | {"calibration": {"enabled": True, "data": "a", "cards": 3}},
            "multiple",
        ),
        ("cpu", CALIBRATION, "for Gaudi"),
        ("hpu", {"calibration": {"enabled": True}}, "calibration.data"),
        ("hpu", CALIBRATION | {"cache": {"persistent": False}}, "needs a claim"),
        ("cpu", {"autoscaling": {"enabled": True}}, "prometheusUrl"),
        ("cpu", EVERYTHING | {"replicas": 5}, "maxReplicas"),
        ("cpu", {"inferencePool": {"enabled": True}}, "endpointPicker.name"),
    ],
)
def test_bad_values_are_refused_by_name(hardware, values, cause):
    result = helm("template", "octavo", files=[hardware], values=values, check=False)
    assert result.returncode == 1
    assert cause in result.stderr

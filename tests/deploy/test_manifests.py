"""Offline checks of what cannot be run without Docker or Kubernetes."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
import yaml
from prometheus_client import CollectorRegistry, Gauge, start_http_server

import pipeline
from pipeline.broker import jvm
from pipeline.broker.local import POM as KAFKA_POM
from pipeline.cli import TASKS
from pipeline.runners.base import parse_options
from pipeline.runners.java import POM as BEAM_POM
from tests.support import ROOT
from tests.wheel import program

DEPLOY = ROOT / "deploy"


def check_with(tool, *arguments, **options):
    path = shutil.which(tool, path=os.path.dirname(sys.executable)) or shutil.which(tool)
    if path is None:
        pytest.skip(f"{tool} is not on the PATH")
    done = subprocess.run([path, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def documents(name):
    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


def test_the_dockerfiles_pass_hadolint():
    check_with("hadolint", DEPLOY / "Dockerfile", DEPLOY / "dataflow/Dockerfile")


def test_compose_accepts_its_file(tmp_path):
    variables = os.environ | {"STUDY": str(tmp_path), "STUDY_OWNER": "1000:1000"}
    check_with(
        program("docker-compose", "docker-compose"), "-f", DEPLOY / "compose.yaml", "config", "--quiet", env=variables
    )


def test_the_kubernetes_resources_fit_their_schemas():
    check_with("kubernetes-validate", "--strict", DEPLOY / "kubernetes/earshot.yaml")


def test_the_flink_deployments_pod_templates_are_valid_pods(tmp_path):
    spec = documents("kubernetes/flink.yaml")[0]["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "flink"}}
    (tmp_path / "pods.yaml").write_text(
        yaml.dump_all(pod | owner["podTemplate"] for owner in (spec, spec["taskManager"]))
    )
    check_with("kubernetes-validate", "--strict", tmp_path / "pods.yaml")


def test_containers_run_commands_and_options_that_exist():
    services = documents("compose.yaml")[0]["services"]
    commands = [services[name]["command"] for name in ("connector", "pipeline", "archiver")]
    pod = documents("kubernetes/earshot.yaml")[1]["spec"]["template"]["spec"]
    for command, _, *arguments in commands + [container["args"] for container in pod["containers"]]:
        assert f"study.{command}" in [*TASKS.values()][-1]
        assert parse_options(arguments)[1] == []


def test_the_images_install_pinned_versions_and_take_every_package_and_only_extras_that_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for file in DEPLOY.rglob("Dockerfile"):
        text = file.read_text()
        assert re.search(r"--constraint \S+/constraints.txt", text)
        extras = set(re.search(r"(?:EXTRAS=|source\[)([a-z0-9,]+)", text)[1].split(","))
        assert {"embeddings"} < extras <= set(project["project"]["optional-dependencies"])
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert {f"!{package}" for package in packages} <= set((ROOT / ".dockerignore").read_text().split())


def test_the_images_fetch_their_jars_with_names_that_exist():
    for file in DEPLOY.rglob("Dockerfile"):
        module, names = re.search(r'-c "from (\S+) import ([^;]+);', file.read_text()).groups()
        assert set(names.split(", ")) <= set(dir(importlib.import_module(module)))


def test_the_workers_and_the_task_manager_borrow_a_network_that_neither_owns():
    services = documents("compose.yaml")[0]["services"]
    (network,) = {services[name]["network_mode"] for name in ("taskmanager", "workers")}
    assert services[network.removeprefix("service:")]["entrypoint"] == ["sleep", "infinity"]


def test_the_liveness_probe_fails_when_windows_are_overdue():
    pod = documents("kubernetes/earshot.yaml")[1]["spec"]["template"]["spec"]
    *_, probe = pod["containers"][0]["livenessProbe"]["exec"]["command"]
    assert '"earshot_lag_seconds"' in (ROOT / "pipeline/live/monitoring.py").read_text()
    registry = CollectorRegistry()
    lag = Gauge("earshot_lag_seconds", "", registry=registry)
    server, _ = start_http_server(0, "127.0.0.1", registry)
    with server:
        statuses = []
        for seconds in (3, 4000):
            lag.set(seconds)
            command = [sys.executable, "-c", probe.replace("9464", str(server.server_port))]
            statuses.append(subprocess.run(command, env=os.environ | {"no_proxy": "*"}).returncode)
        server.shutdown()
    assert statuses == [0, 1]


@pytest.mark.flink
def test_images_and_jars_have_matching_versions(java):
    def version(pom, artifact):
        (jar,) = jvm.jars(pom).glob(f"{artifact}-[0-9]*.jar")
        return jar.stem.rpartition("-")[2]

    text = "".join(file.read_text() for pattern in ("*.yaml", "Dockerfile") for file in DEPLOY.rglob(pattern))
    assert version(BEAM_POM, "beam-sdks-java-core") == importlib.metadata.version("apache-beam")
    for image, wanted in {
        "flink": version(BEAM_POM, "flink-runtime"),
        "apache/kafka": version(KAFKA_POM, "kafka-clients"),
        "_sdk": importlib.metadata.version("apache-beam"),
        "earshot": pipeline.__version__,
    }.items():
        assert set(re.findall(rf"{image}:(\d+\.\d+\.\d+(?:\.dev\d+)?)", text)) == {wanted}

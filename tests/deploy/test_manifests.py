"""Offline checks of what cannot be run without Docker or Kubernetes."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from pipeline.broker import jvm
from pipeline.broker.local import POM as KAFKA_POM
from pipeline.cli import COMMANDS
from pipeline.runners import options
from pipeline.runners.services import POM as BEAM_POM
from tests.support import ROOT

DEPLOY = ROOT / "deploy"


def check_with(tool, *arguments, **options):
    program = shutil.which(tool, path=os.path.dirname(sys.executable)) or shutil.which(tool)
    if program is None:
        pytest.skip(f"{tool} is not on the PATH")
    done = subprocess.run([program, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def documents(name):
    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


def test_the_dockerfiles_pass_hadolint():
    check_with("hadolint", DEPLOY / "Dockerfile", DEPLOY / "dataflow/Dockerfile")


def test_compose_accepts_its_file(tmp_path):
    variables = os.environ | {"STUDY": str(tmp_path), "STUDY_OWNER": "1000:1000"}
    check_with("docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--quiet", env=variables)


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
        assert command in COMMANDS["live"]
        assert options.parse(arguments)[1] == []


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
        "earshot": importlib.metadata.version("earshot"),
    }.items():
        assert set(re.findall(rf"{image}:(\d+\.\d+\.\d+)", text)) == {wanted}

"""The Dataflow job graph, built without contacting anything. It has never been sent to the service."""

import importlib.util
import json
import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest

from pipeline.runners import open_runner
from policy_state.errors import EarshotError
from tests.support import ROOT

HAS_GOOGLE = bool(importlib.util.find_spec("google.cloud") and importlib.util.find_spec("google.cloud.dataflow"))
OPTIONS = [
    "--runner=DataflowRunner",
    "--dry_run=true",  # with which Beam neither looks at the bucket nor makes a client
    "--project=some-project",
    "--region=europe-west1",
    "--temp_location=gs://some-bucket/tmp",
    "--sdk_container_image=some-registry/earshot:0.1.0",
]

STUDY = """
keywords = ["vote"]
out = "gs://some-bucket/run"
source = { type = "external" }
kafka = { servers = "127.0.0.1:1", tls = true, sasl = "PLAIN", username = "ada", password_env = "KAFKA_SECRET" }
"""

# In a process of its own, because an audit hook cannot be removed. gRPC, which the hook does not see, is given
# only the expansion service's address on loopback.
BUILD = """
import json, sys

refused = []
def refuse_all_but_loopback(event, arguments):
    host = {"socket.connect": lambda: arguments[1][0], "socket.getaddrinfo": lambda: arguments[0],
            "socket.gethostbyname": lambda: arguments[0]}.get(event, lambda: "127.0.0.1")()
    if host != "127.0.0.1" or (event == "subprocess.Popen" and "gcloud" in str(arguments[1])):
        refused.append(f"{event} {host}")
        raise PermissionError(refused[-1])
sys.addaudithook(refuse_all_but_loopback)

from google.protobuf.json_format import MessageToDict
from pipeline.live.graph import add_live_loop
from pipeline.connectors.registry import load_study
from pipeline.config.rules import new_loop
from pipeline.runners import open_runner

translate, path, *options = sys.argv[1:]
study, job = load_study(path), None
with open_runner(options, job="earshot-My_Study", streaming=True) as runner:
    add_live_loop(runner, study, study.kafka, new_loop(study))
    if translate == "True":
        runner.run()
        graph, job = runner.pipeline.runner.proto_pipeline, json.loads(runner.pipeline.runner.job.json())
    else:
        graph = runner.pipeline.to_runner_api()
raw = graph.SerializeToString().hex()
print(json.dumps({"graph": MessageToDict(graph), "raw": raw, "job": job, "refused": refused}))
"""


@pytest.fixture(scope="module")
def built(java, tmp_path_factory):
    study = tmp_path_factory.mktemp("dataflow") / "study.toml"
    study.write_text(STUDY)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KAFKA_SECRET", "correct horse")
        output = subprocess.check_output([sys.executable, "-c", BUILD, str(HAS_GOOGLE), study, *OPTIONS], cwd=ROOT)
    return json.loads(output)


def leaves(built):
    transforms = built["graph"]["components"]["transforms"].values()
    return {transform["uniqueName"]: transform for transform in transforms if not transform.get("subtransforms")}


@pytest.mark.kafka
def test_the_graph_streams_through_kafka_io_and_holds_no_secret(built):
    assert built["refused"] == []
    components = built["graph"]["components"]
    (policy_input,) = leaves(built)["ChooseAccounts/Policy/ParDo(ChooseFn)"]["inputs"].values()
    assert components["pcollections"][policy_input]["isBounded"] == "UNBOUNDED"
    assert "beam:requirement:pardo:stateful:v1" in built["graph"]["requirements"]
    raw = bytes.fromhex(built["raw"])
    assert b"beam_java" in raw
    assert b"beam-sdks-java-io-kafka" in raw
    assert b"flink-runtime" not in raw
    assert b"${secret:KAFKA_SECRET}" in raw
    assert b"correct horse" not in raw


@pytest.mark.kafka
def test_transform_names_are_those_that_running_jobs_have(built):
    """An update matches state to transforms by name, so a change here strands the state of every running job."""
    assert sorted(leaves(built)) == (ROOT / "tests/deploy/transform_names.txt").read_text().splitlines()


@pytest.mark.kafka
@pytest.mark.skipif(not HAS_GOOGLE, reason="Dataflow's own translation needs the dataflow extra")
def test_dataflow_translates_the_graph_into_a_streaming_job(built):
    assert (built["job"]["name"], built["job"]["type"]) == ("earshot-my-study", "JOB_TYPE_STREAMING")
    assert b"some-registry/earshot:0.1.0" in bytes.fromhex(built["raw"])


def test_options_that_beam_would_guess_at_are_required():
    with (
        pytest.raises(EarshotError, match="Dataflow needs --region, --temp_location, --sdk_container_image"),
        open_runner(OPTIONS[:3], job="study", streaming=True),
    ):
        pass


def test_the_launcher_turns_the_template_parameters_into_earshot_run(monkeypatch):
    metadata = json.loads((ROOT / "deploy/dataflow/metadata.json").read_text())
    version = "projects/p/secrets/kafka/versions/1"
    values = {"study": "gs://b/study.toml", "sdk_container_image": "image", "secrets": f"KAFKA_SECRET={version}"}
    assert [parameter["name"] for parameter in metadata["parameters"]] == list(values)

    # Google's client would look for credentials, so a stand-in takes its place.
    secrets = {version: SimpleNamespace(payload=SimpleNamespace(data=b"hunter2\n"))}
    client = SimpleNamespace(access_secret_version=lambda name: secrets[name])
    manager = SimpleNamespace(SecretManagerServiceClient=lambda: client)
    monkeypatch.setitem(sys.modules, "google.cloud", SimpleNamespace(secretmanager=manager))
    monkeypatch.setenv("KAFKA_SECRET", "")
    commands = []
    monkeypatch.setattr("pipeline.cli.main", lambda: commands.append([os.environ["KAFKA_SECRET"], *sys.argv[1:]]))
    flags = [f"--{name}={value}" for name, value in values.items()]
    monkeypatch.setattr(sys, "argv", ["launcher.py", "--runner=DataflowRunner", *flags])
    runpy.run_path(str(ROOT / "deploy/dataflow/launcher.py"), run_name="__main__")
    assert commands == [["hunter2", "run", values["study"], "--runner=DataflowRunner", "--sdk_container_image=image"]]

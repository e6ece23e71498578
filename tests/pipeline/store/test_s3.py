"""Inputs, models and runs on a real S3-compatible server, SeaweedFS, on loopback."""

import json
import os
import socket
import subprocess
import zipfile
from contextlib import ExitStack, suppress

import fsspec.config
import pyarrow.parquet as pq
import pytest

from pipeline.store import files
from pipeline.store.run import RunDirectory
from pipeline.store.tables import TABLES
from policy_state.errors import EarshotError
from tests.pipeline.replay.test_replay import chatter, save
from tests.pipeline.runs import command, files_holding
from tests.pipeline.store.test_files import count_in_turns
from tests.pipeline.studies import follow_sets, wait_for, write_study
from tests.support import ROOT, earshot
from tests.wheel import program

KEY, SECRET = "dummy-key", "dummy-secret"


def free_ports(names):
    with ExitStack() as stack:
        return {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """The URL of a bucket. This process and its children are given its endpoint and keys, and look nowhere else."""
    weed = program("weed", "seaweedfs")
    folder = tmp_path_factory.mktemp("s3")
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = free_ports(f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc"))
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
    }
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }

    def has_bucket():
        with suppress(EarshotError), socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0:
                with files.located("s3://study") as (system, name):
                    system.makedirs(name, exist_ok=True)
                files.write("s3://study/ready", b"yes")
                return True
        return False

    arguments = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    with pytest.MonkeyPatch.context() as patch, open(folder / "log", "wb") as log:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        server = subprocess.Popen(arguments, cwd=folder, stdout=log, stderr=log)
        for name, value in environment.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": KEY, "secret": SECRET})
        try:
            wait_for(has_bucket, "the S3 server")
            yield "s3://study"
        finally:
            server.kill()
            server.wait()


def downloaded(url, folder):
    with files.located(url) as (system, name):
        system.get(name, str(folder), recursive=True)
    return folder


def test_holders_of_a_lock_take_turns(bucket):
    assert count_in_turns(f"{bucket}/lock", turns=3) == 12


def test_a_replay_with_its_input_its_model_and_its_run_in_a_bucket(bucket, tmp_path):
    posts = save(tmp_path / "posts.jsonl", chatter(600))
    with zipfile.ZipFile(ROOT / "tests" / "stored" / "v1.zip") as archive:
        model = archive.extract("model.npz", tmp_path)
    files.write(f"{bucket}/in/posts.jsonl", posts.read_bytes())
    files.write(f"{bucket}/model.npz", files.read(model))
    flags = ["--topic", "water", "--window", "10m", "--k", "8"]
    command("replay", posts, "--model", model, "--out", tmp_path / "local", *flags)
    command("replay", f"{bucket}/in", "--model", f"{bucket}/model.npz", "--out", f"{bucket}/replay", *flags)

    copy = downloaded(f"{bucket}/replay", tmp_path / "copy")
    assert len(pq.read_table(copy / "posts")) > 50
    assert all(pq.read_table(copy / table).equals(pq.read_table(tmp_path / "local" / table)) for table in TABLES)
    assert (copy / "report.html").exists()
    assert "are whole" in command("verify", f"{bucket}/replay")

    files.write(damaged := f"{bucket}/replay/posts/{files.names(f'{bucket}/replay/posts')[-1]}", b"PAR1")
    with pytest.raises(EarshotError, match=f"{damaged} is damaged"):
        command("report", f"{bucket}/replay")
    command("verify", f"{bucket}/replay", "--repair")
    assert len(RunDirectory(f"{bucket}/replay").read("gaps"))


@pytest.mark.kafka
def test_a_live_study_in_a_bucket_and_forgetting_from_it(bucket, broker, tmp_path):
    rows = [row | {"author": f"person-{row['author']}x", "target": None, "kind": "post"} for row in chatter(600)]
    posts, out = save(tmp_path / "posts.jsonl", rows), f"{bucket}/live"
    source = {"type": "recording", "files": ["posts.jsonl"]}
    study = write_study(tmp_path, broker, source, out=out, keywords=["flood"], k=8, discover="active")
    earshot("up", study)
    command("replay", posts, "--keywords", "flood", "--window", "900s", "--k", "8", "--out", tmp_path / "replay")
    before = downloaded(out, tmp_path / "before")
    assert follow_sets(before) == follow_sets(tmp_path / "replay")
    assert files_holding(before / "posts", "person-a0x")

    command("forget", study, "person-a0x")
    assert files_holding(downloaded(out, tmp_path / "after"), "person-a0x") == []
    assert "are whole" in command("verify", study)


def test_a_bucket_that_is_not_there_is_named(bucket, tmp_path):
    with pytest.raises(EarshotError, match="s3://absent/in"):
        command("replay", "s3://absent/in", "--keywords", "flood", "--out", tmp_path / "run")
    with pytest.raises(EarshotError, match="Cannot write in s3://no_such_bucket/run"):
        RunDirectory("s3://no_such_bucket/run").lock().__enter__()

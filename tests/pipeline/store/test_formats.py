"""What a release stored or sent opens in every later one.

tests/stored holds an archive of synthetic files for each format version. Never rewrite one: add the next beside it.
"""

import json
import zipfile

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from pipeline.connectors.registry import load_study
from pipeline.live.archiver import Archiver
from pipeline.live.preparation import starting_state
from pipeline.live.schemas import schemas
from pipeline.store.manifest import LiveProgress, Summary
from pipeline.store.orders import read_orders
from pipeline.store.run import RunDirectory
from policy_state import Listener
from tests.support import ROOT, earshot
from tests.transforms.windows.test_sealed import Job
from transforms.classify.analyser import load_analyser
from transforms.classify.answers import Answer, load_answers
from transforms.classify.spec import TopicSpec
from transforms.windows.orders import steering_for
from transforms.windows.wire import Control

POSTS_SENT = ["0-0", "0-1", "0-2", "1-0", "1-1", "1-2", "2-0", "2-1", "3-0"]
POSTS_STORED = {"v1": 131, "v2": 166, "v3": 114}
# Models and messages are still at their first format. The stopped studies hold the messages that were added since.
first_format = pytest.mark.parametrize("version", ["v1"], indirect=True)


@pytest.fixture(params=sorted(path.stem for path in (ROOT / "tests" / "stored").glob("v*.zip")))
def version(request):
    return request.param


@pytest.fixture
def stored(version, tmp_path):
    with zipfile.ZipFile(ROOT / "tests" / "stored" / f"{version}.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path


def test_the_published_schemas_are_those_in_use():
    published = {path.name: json.loads(path.read_text()) for path in (ROOT / "docs" / "schemas").iterdir()}
    assert published == json.loads(json.dumps(schemas()))


def test_a_run_opens_whole(stored, version):
    run = RunDirectory(str(stored / "run"))
    assert len(run.read("posts")) == run.summary().counts.posts == POSTS_STORED[version]
    assert sum(run.read("exposure")["reward"].to_pylist()) == pytest.approx(run.summary().total_reward)
    steering = steering_for(read_orders(run.path).values(), 0)
    assert (steering.pinned, len(steering.excluded)) == (["a1"], 1)
    earshot("report", run.path)
    earshot("export", run.path, "--format", "ids", "--out", stored / "ids.txt")
    assert len((stored / "ids.txt").read_text().split()) == POSTS_STORED[version]


def test_a_study_file_opens_and_still_fits_its_state(stored):
    assert len(starting_state(load_study(str(stored / "study.toml"))).listener.accounts) >= 64


def test_every_policys_state_carries_on(stored):
    paths = list((stored / "policies").iterdir())
    assert len(paths) >= 24
    for path in paths:
        listener = Listener.from_bytes(path.read_bytes())
        assert listener.policy.state().keys() == Listener(listener.rules).policy.state().keys()
        listener.add(["new"])
        listener.learn(4, dict.fromkeys(listener.choose(4).accounts, 0.5))
        assert (len(listener.choose(5).accounts), listener.policy.t) == (2, 6), path.stem


@pytest.mark.parametrize("version", ["v2"], indirect=True)
def test_a_labelled_sample_opens(stored):
    printed = earshot("preview", "--labels", stored / "sample.csv", "--keywords", "flood").stdout
    assert "By your 30 labels\n  Precision: 1.00" in printed


def test_a_sheet_of_answers_opens_with_whose_words_it_holds():
    yes, test, open_question = load_answers(str(ROOT / "tests" / "stored" / "answers-1.csv"))
    assert yes == Answer(True, "The weir is under water", "1", "a1")
    assert test == Answer(False, "=Soup again", "2", "a2", "test", "the rest", "40")
    assert (open_question.label, open_question.credits.split()) == (None, ["1", "@a1"])


@pytest.mark.parametrize("version", ["v3"], indirect=True)
def test_an_export_and_a_polled_run_open(stored):
    export, polled = (RunDirectory(str(stored / name)) for name in ("export", "polled"))
    assert len(export.read("posts")) == POSTS_STORED["v3"]
    assert polled.read("posts")["caught"].null_count == polled.read("gaps")["account"].null_count == 0
    assert (len(polled.read("posts")), len(polled.read("gaps"))) == (204, 97)
    for run in (export, polled):
        earshot("report", run.path)


@first_format
def test_a_model_opens(stored):
    analyser = load_analyser(TopicSpec(model=str(stored / "model.npz"), topic="water"))
    on_topic, terms = analyser.analyse(pa.array(["flood lunch", "cats lunch"]), terms=True)
    assert on_topic.tolist() == [True, False]
    assert analyser.contexts(terms, np.arange(2), 2).sum(axis=1) == pytest.approx(1)


@first_format
def test_messages_are_understood(stored):
    records = [(key.encode(), value.encode()) for key, value in json.loads((stored / "posts-topic.json").read_text())]
    assert [row["id"] for row in Job(stored / "job").feed(records).rows("posts")] == POSTS_SENT
    assert msgspec.json.decode((stored / "control.json").read_bytes(), type=Control).accounts == ["ann", "bob"]

    run = RunDirectory(str(stored / "archived"))
    run.create(Summary(mode="live", name="study", window_seconds=60, seed=0, settings={}, progress=LiveProgress()))
    archiver = Archiver(run)
    for offset, message in enumerate((stored / "results-topic.jsonl").read_bytes().splitlines()):
        archiver.receive(offset, message)
    archiver.commit()
    assert run.read("posts")["id"].to_pylist() == POSTS_SENT

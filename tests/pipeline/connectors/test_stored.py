"""Each source carries on from the file that it left in a run's connector folder, whichever release wrote it."""

import json
import shutil
from contextlib import closing

import httpx
import pytest

from pipeline.connectors import recording
from pipeline.connectors.kafka.source import Bookmarks
from pipeline.connectors.source import Tick
from pipeline.connectors.web import Reply
from pipeline.connectors.x.source import Budget
from tests.pipeline.connectors.jetstream import Network, did
from tests.pipeline.connectors.rig import source_in
from tests.pipeline.studies import wait_for
from tests.support import ROOT
from tests.transforms.parse.test_feeds import ADDRESS, RSS
from transforms.posts import MICROSECONDS

NEW_YEAR = 1_767_225_600  # of 2026, which is the time in every sample
STOPPED = NEW_YEAR * MICROSECONDS


@pytest.fixture(params=sorted((ROOT / "tests" / "stored").glob("connector-*")), ids=lambda folder: folder.name)
def run(request, tmp_path):
    shutil.copytree(request.param, tmp_path / "run" / "connector")
    return tmp_path / "run"


def test_x_remembers_what_the_day_has_cost(run, monkeypatch):
    monkeypatch.setattr("pipeline.connectors.x.source._today", lambda: NEW_YEAR // 86400)
    assert Budget(str(run), 1000).left == 600


def test_a_topic_resumes_at_the_offsets_of_its_last_seal(run):
    assert Bookmarks(str(run), "firehose").resume(STOPPED) == {0: (5, 9, STOPPED), 1: (7, 7, STOPPED)}


def test_a_recordings_clock_has_run_on(run, tmp_path, monkeypatch):
    posts = [{"id": str(n), "author": "ann", "text": "rain", "time": NEW_YEAR + 100 * n} for n in range(10)]
    (tmp_path / "posts.jsonl").write_text("\n".join(map(json.dumps, posts)))
    monkeypatch.setattr(recording.time, "time", lambda: NEW_YEAR + 30)
    table = {"type": "recording", "files": "posts.jsonl", "speed": 10}
    with source_in(tmp_path, table, resume_at=STOPPED) as source:
        assert source.poll(0) == [Tick(STOPPED + 300 * MICROSECONDS)]


def test_bluesky_keeps_its_cursor_and_when_its_set_was_chosen(run, tmp_path):
    bookmark = run / "connector" / "bluesky.json"
    stored = json.loads(bookmark.read_text())
    bookmark.write_text(json.dumps(stored, indent=1))  # so that being written anew shows
    with closing(Network([])) as network, source_in(tmp_path, network.settings(), resume_at=STOPPED) as source:
        source.follow(frozenset([did("heron")]))
    assert "\n" not in bookmark.read_text()
    assert json.loads(bookmark.read_text()).items() >= stored.items()


def test_bluesky_fetches_the_history_that_was_waiting(tmp_path):
    shutil.copytree(ROOT / "tests" / "stored" / "histories-1", tmp_path / "run" / "connector")
    heron = frozenset([did("heron")])
    with (
        closing(Network([])) as network,
        source_in(tmp_path, network.settings(history="1d"), resume_at=STOPPED, in_force=heron) as source,
    ):
        source.follow(heron)
        wait_for(lambda: network.api.asked("getAuthorFeed"), "the call", 20)


def test_a_polled_source_remembers_its_items_and_its_pauses(asker, tmp_path):
    shutil.copytree(ROOT / "tests" / "stored" / "polled-1", tmp_path / "run" / "connector")
    asker.sealed = STOPPED
    with asker.started({"type": "feeds", "gap": 0}) as source:
        assert "its site answered HTTP 429" in asker.ask("http://127.0.0.1/feed").failures["http://127.0.0.1/feed"]

        async def saved(address, headers_for):
            return Reply(200, httpx.Headers(), RSS, address, address)

        source.web.get = saved
        answers = asker.ask(ADDRESS)
    assert (answers.posts, answers.requests[ADDRESS].since) == ([], STOPPED - 1)

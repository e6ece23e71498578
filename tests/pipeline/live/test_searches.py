"""Searches reach a live study through its log, and give the choices that a replay makes."""

import json
from datetime import UTC, datetime

import msgspec
import pytest

from pipeline.connectors.registry import load_study
from pipeline.connectors.topics import in_pieces
from pipeline.live.preparation import prepare_run
from pipeline.store.orders import read_orders
from tests.pipeline.connectors.rig import stored_bytes
from tests.pipeline.live.test_live import TOPIC, assert_same_run
from tests.pipeline.studies import congress_recording, follow_sets, replay, rows_of, write_study
from tests.support import earshot
from transforms.searches import Search
from transforms.windows.orders import Order, OrderBook


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return congress_recording(tmp_path_factory.mktemp("recording"))


def settings_for(recording, folder):
    (seeds := folder / "seeds.txt").write_text(json.loads(recording.read_text().partition("\n")[0])["author"])
    return TOPIC | {"window": "2h", "reward": "count", "hears": "own", "discover": "interactions", "seeds": seeds}


@pytest.mark.kafka
@pytest.mark.parametrize("budget", [{}, {"daily_posts": 120}], ids=["free", "paid"])
def test_a_study_that_searches_makes_the_choices_of_replay(budget, broker, recording, tmp_path):
    settings = settings_for(recording, tmp_path) | {"search_every": "13h"} | budget
    earshot("up", write_study(tmp_path, broker, {"type": "recording", "files": [recording]}, **settings))
    run = tmp_path / "run"
    assert_same_run(run, replay(recording, tmp_path / "replayed", **settings))
    found = [row["account"] for row in rows_of(run, "accounts") if row["how"] == "search"]
    assert len(found) > 30

    name = max(found, key=len)
    assert name.encode() in stored_bytes(run / "steering")
    earshot("forget", run, name)
    assert name.encode() not in stored_bytes(run / "steering")
    assert "on-topic posts</td>" in (run / "report.html").read_text()


@pytest.mark.kafka
def test_the_researchers_own_search_gives_the_choices_of_replay(broker, recording, tmp_path):
    # `hybrid` explores less where it can count on searches, and a researcher's own come unannounced.
    settings = settings_for(recording, tmp_path) | {"policy": "latest-search"}
    replayed = replay(recording, tmp_path / "replayed", **settings, search_every="30h")
    first = min(follow_sets(replayed))
    posts = [json.loads(line) for line in recording.read_text().splitlines() if line.endswith("}")]
    period = [post for post in posts if datetime.fromisoformat(post["time"]).timestamp() // 7200 < first + 15]
    (search := tmp_path / "search.jsonl").write_text("\n".join(map(json.dumps, period)))

    path = write_study(tmp_path, broker, {"type": "recording", "files": [recording]}, **settings)
    study = load_study(str(path))
    prepare_run(study, broker)
    assert "on-topic posts by" in earshot("steer", path, "--pilot", search).stdout
    assert [order.window for order in read_orders(study.out).values() if order.search] == [first + 15]
    earshot("up", path)
    assert_same_run(tmp_path / "run", replayed)

    for text, time, cause in [("lunch", "2020-09-21", "is on the study's topic"), ("vote", "2099-01-01", "future")]:
        search.write_text(json.dumps({"id": "1", "author": "ann", "text": text, "time": f"{time}T00:00:00Z"}))
        assert cause in earshot("steer", path, "--pilot", search, expect=2).stderr


def test_a_large_search_travels_in_parts_and_is_obeyed_only_when_whole():
    search = Search.of(range(9), [(number // 300, f"u{number:04}", "", 0) for number in range(2500)])
    order = Order(time=datetime.now(UTC), window=9, action="search", search=search)
    first, *rest = (msgspec.json.decode(msgspec.json.encode(piece), type=Order) for piece in in_pieces(order))
    book = OrderBook()
    book.add(rest)
    assert (len(rest), book.take_due(9)) == (2, [])
    book.add([first, *rest])
    assert [due.search.hits for due in book.take_due(10)] == [search.hits]
    assert not book.waiting


@pytest.mark.parametrize("search", [None, {"stop": 10}, {"hits": [[9, "ann", "", 0]]}, {"hits": [[1, "ann", "", 7]]}])
def test_a_search_that_could_not_have_been_made_is_no_order(search):
    order = {"time": "2024-05-01T00:00:00Z", "window": 9, "action": "search"}
    whole = {"start": 0, "stop": 9, "hits": []}
    assert msgspec.convert(order | {"search": whole}, Order)
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(order | {"search": search and whole | search}, Order)

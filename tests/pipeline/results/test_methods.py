"""The Methods paragraph describes the study that was run, and leaves out nothing that shaped its data."""

import json
import re
from contextlib import closing
from typing import get_args

import pytest
from msgspec import inspect as types

from pipeline.config.keys import keys_of
from pipeline.config.settings import ReplayOptions
from pipeline.config.study import Study
from pipeline.connectors.registry import _SOURCES, settings_type
from pipeline.results.methods import methods_paragraph
from pipeline.results.protocol import protocol_of
from pipeline.results.snapshot import Snapshot
from pipeline.store.orders import file_order
from tests.pipeline.connectors.appview import Api
from tests.pipeline.connectors.jetstream import did
from tests.pipeline.connectors.test_recheck import run_of, uri
from tests.pipeline.runs import FIRST, Live, Page, at, command, post, watch
from transforms.searches import Search
from transforms.windows.orders import Action, Order

# A new setting needs `in_methods` in its field, or else a place here, under the reason why it needs no sentence.
UNSAID = {
    "where things are": "name out folder source kafka kafka.topic hosts api registry token_env token_file "
    "alerts contact gap allow_private metrics_host metrics_port handle password_env login_api",
    "how it is run, and any loss is a gap": "workers batch_size format_version patience catch_up lateness max_silence "
    "speed protocol max_url_bytes max_rules rule_length key",
    "adds names, and no posts": "buy_profiles",
    "told from the run's tables and summary": "seeds seed window files",
}
STRUCTS = {"study": Study, "reading": ReplayOptions} | {name: settings_type(name) for name in _SOURCES}
SAID = [
    (where, name)
    for where, struct in STRUCTS.items()
    for name in keys_of(struct)
    if {name, f"{where}.{name}"}.isdisjoint(" ".join(UNSAID.values()).split())
]


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    return Live(folder, sample_rate=0.5).window([], [watch("a")]).window([], [watch("a")])


def paragraph(live, summary):
    snapshot = Snapshot(live.run, summary)
    return methods_paragraph(snapshot, protocol_of(snapshot))


def values_of(kind):
    """Values of a setting's type, one of which at least is not its default."""
    match kind:
        case types.LiteralType():
            return kind.values
        case types.BoolType():
            return [True, False]
        case types.IntType() | types.FloatType():
            return [77 if isinstance(kind, types.IntType) else 0.77]
        case types.ListType():
            return [["x77"]]
        case types.DictType() | types.UnionType():
            return [{"x77": {"keywords": ["x77"]}}]
        case types.StructType():
            return [{"x77": 77}]
    return ["77m"]


@pytest.mark.parametrize(("where", "name"), SAID)
def test_every_setting_that_shapes_the_data_changes_the_paragraph(where, name, live):
    def said(**changes):
        summary = live.run.summary()
        summary.topic |= {"describe": "floods"}  # without it, an embedding model has no bearing
        if where == "reading":
            summary.reading, summary.settings["source"] = changes, {}
        elif where == "study":
            (summary.topic if name in summary.topic else summary.settings).update(changes)
        else:
            del summary.settings["hears"]  # so that it follows from the source
            summary.settings["source"] = {"type": where} | changes
        return paragraph(live, summary)

    assert any(said(**{name: value}) != said() for value in values_of(keys_of(STRUCTS[where])[name].kind))


@pytest.mark.parametrize("action", get_args(Action))
def test_every_kind_of_order_changes_the_paragraph(action, tmp_path):
    live = Live(tmp_path).window([], [watch("a")])
    before = paragraph(live, live.run.summary())
    search = Search(start=FIRST - 1, stop=FIRST, hits=[]) if action == "search" else None
    file_order(live.run.path, Order(time=at(0), window=FIRST, action=action, accounts=["b"], search=search))
    row = {"setting": "k", "before": "3", "after": "4"}
    live.window(amendments=[row] if action == "amend" else [])
    assert paragraph(live, live.run.summary()).count(". ") == before.count(". ") + 1


def test_a_steered_and_rechecked_study_says_so(tmp_path):
    heron, otter, coot, vole = map(did, ("heron", "otter", "coot", "vole"))
    posts = [post(uri(heron, number), heron) for number in range(6)] + [post(uri(vole, 1), vole)]
    with closing(Api()) as api:
        for row in posts[3:]:
            api.add_record(row["id"], {"text": "flood"})
        source = {"type": "bluesky", "hosts": "ws://127.0.0.1:1", "api": api.url}
        live = run_of(tmp_path, source, posts, [heron, otter, coot, vole])
        command("steer", live.path, "--pin", f"{heron},{otter}")
        assert "from the policy (this had yet to take effect)." in Page(live.path).text
        command("steer", live.path, "--exclude", coot)
        command("forget", live.path, vole)
        live.window()
        command("recheck", live.study)
    command("export", live.path, "--out", tmp_path / "out")
    for said in (Page(live.path).text, " ".join((tmp_path / "out/README.md").read_text().split())):
        for expected in (
            "chose those not pinned.",
            "we pinned 2 accounts, which took up to 2 of the slots at a time from the policy.",
            "we excluded 1 account from being followed.",
            "we erased all that was held of one or more accounts.",
            "This gave 7 posts",
            "which posts were gone, and removed 3. We removed 1 other post as deleted or erased. That left 3 posts.",
        ):
            assert expected in said


def test_kept_matches_are_not_called_missed(tmp_path):
    live = Live(tmp_path, ["a"], discover="topic", keep_matches=True)
    posts = [post("1", "a"), post("2", "b", why="matched")]
    live.window(posts, [watch("a")], truth=[{"day": at(0), "kind": "post", "caught": 1, "on_topic": 2}])
    text = Page(live.path).text
    assert "Following alone brought 1 of the 2 on-topic posts in the stream (50%), and the rest were kept" in text
    assert "all stored of those in the stream; following alone brought 50%" in text
    assert not re.search(r"recall of|% recall|missed|misrepresents", text)


def test_the_note_claims_no_checksum_that_it_lacks(tmp_path):
    rows = (post(str(day), "a", time=f"2026-01-0{day}T00:00:00Z") for day in (1, 2))
    (tmp_path / "posts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "judge.py").write_text("def score(texts):\n    return [1.0] * len(texts)\n")
    flags = ["--scorer", f"{tmp_path}/judge.py:score", "--window", "1d"]
    command("replay", tmp_path / "posts.jsonl", *flags, "--out", tmp_path / "run")
    command("export", tmp_path / "run", "--out", tmp_path / "out")
    assert "ask its owner for the very same:\n\n    judge.py:score" in (tmp_path / "out/README.md").read_text()

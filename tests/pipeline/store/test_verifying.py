"""Damage is named, and a repair leaves a run that every command can use."""

import random
import shutil

import pyarrow.parquet as pq
import pytest

from pipeline.config.settings import ReplayOptions, Settings
from pipeline.connectors.registry import load_study
from pipeline.live.archiver import Archiver
from pipeline.live.preparation import starting_state
from pipeline.replay import launch
from pipeline.results.snapshot import Snapshot
from pipeline.results.status import status_of
from pipeline.store import changes
from pipeline.store.checkpoints import load_checkpoint
from pipeline.store.orders import give_order
from pipeline.store.run import RunDirectory
from pipeline.store.tables import TABLES
from pipeline.store.verifying import repair, verify
from policy_state.errors import EarshotError
from tests.pipeline.replay.test_replay import chatter, save
from tests.pipeline.runs import FIRST, Live, at, command, files_holding, post, watch
from tests.pipeline.studies import rows_of
from transforms.loop import Loop

SECOND_POSTS = "posts/000002000002_0000.parquet"


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    path.write_bytes(data)


def remove(path):
    path.unlink()


@pytest.fixture
def live(tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "FULL_ROWS", 2)
    live = Live(tmp_path, ["ann", "bob"])
    give_order(live.run.path, "pin", ["bob"], FIRST)
    for window in range(5):
        live.window([post(str(window), "ann")], [watch("ann", 0.5, messages=1, on_topic=1)])
    return live


@pytest.mark.parametrize("damage", [cut, flip, remove])
def test_damage_to_any_file_is_named(live, damage):
    paths = [path for path in live.path.rglob("[!.]*") if path.is_file()]
    assert len(paths) > 25
    for path in paths:
        name, whole = str(path.relative_to(live.path)), path.read_bytes()
        if damage is flip and name.endswith("/0.parquet"):  # it has no rows, and any that opens will do
            continue
        damage(path)
        assert [fault.path for fault in verify(live.run).faults] in ([name], ["state/"]), name
        path.write_bytes(whole)
    assert "are whole" in command("verify", live.path)


def test_a_damaged_order_or_list_of_accounts_does_not_hide_how_the_capture_is_doing(live):
    state = status_of(Snapshot.of(live.run)).state
    for path in [*live.path.glob("steering/*"), *live.path.glob("accounts/00*")]:
        cut(path)
    assert status_of(Snapshot.of(live.run)).state == state


@pytest.mark.parametrize("damage", [cut, remove])
def test_a_lost_file_of_posts_stops_an_export_but_not_the_capture_and_becomes_a_gap(live, damage, tmp_path):
    damage(live.path / SECOND_POSTS)
    damage(live.path / "posts/000002000004_0000.parquet")
    with pytest.raises(EarshotError, match=f"{SECOND_POSTS} is .*earshot verify"):
        command("export", live.path, "--out", tmp_path / "posts.csv")
    live.archiver = Archiver(live.run)
    live.window([post("5", "ann")])
    assert SECOND_POSTS in command("verify", live.study, expect=1)

    command("verify", live.path, "--repair")
    assert [row["id"] for row in rows_of(live.path, "posts")] == ["0", "1", "5"]
    assert [(gap["start"], gap["end"], gap["lost"]) for gap in rows_of(live.path, "gaps")] == [
        (at(window), at(window + 1), True) for window in (2, 3, 4)
    ]
    assert (live.path / "damaged" / SECOND_POSTS.replace("/", "-")).exists() == (damage is cut)
    command("verify", live.path)
    command("export", live.path, "--out", tmp_path / "posts.csv")


@pytest.mark.parametrize(
    "names",
    [
        "summary.json",
        "files.json",
        "summary.json files.json",
        "windows/000002000002_0000.parquet",
        "index/posts-000002000000_0000.keys posts/0.parquet",
        "state/000002000000.npz",
    ],
)
def test_what_can_be_rebuilt_is_and_the_study_goes_on(live, names):
    before, summary = {table: rows_of(live.path, table) for table in TABLES}, live.run.summary()
    for name in names.split():
        cut(live.path / name)
    command("verify", live.study, "--repair")
    command("verify", live.path)
    assert {table: rows_of(live.path, table) for table in TABLES} == before
    assert (live.run.summary().counts, live.run.summary().last_window) == (summary.counts, summary.last_window)
    state = starting_state(load_study(str(live.study)))
    if names.startswith("state"):
        assert (state.choice.window, state.listener.pinned) == (FIRST + 5, ["bob"])
    live.archiver = Archiver(live.run)
    live.window([post("0", "ann"), post("5", "ann")])
    assert [row["id"] for row in rows_of(live.path, "posts")] == list("012345")


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def restore(folder, contents):
    shutil.rmtree(folder)
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def add_window(live, **others):
    posts = [post(f"{live.windows}-{n}", "ann") for n in range(3)]
    live.window(posts, [watch("ann", 0.5, messages=3, on_topic=3)], **others)


def test_a_copy_whose_tables_are_newer_than_its_manifest_keeps_every_row(tmp_path):
    live = Live(tmp_path, ["ann"])
    for _ in range(3):
        add_window(live)
    older = {name: (live.path / name).read_bytes() for name in ("files.json", "summary.json")}
    add_window(live)
    rows, counts = {table: rows_of(live.path, table) for table in TABLES}, live.run.summary().counts
    for name, data in older.items():
        (live.path / name).write_bytes(data)
    command("verify", live.path, "--repair")
    assert {table: rows_of(live.path, table) for table in TABLES} == rows
    assert (live.run.summary().counts, verify(live.run).faults) == (counts, [])
    assert not (live.path / "damaged").exists()


@pytest.mark.parametrize("repaired", [True, False], ids=["repaired", "only resumed"])
def test_any_mixture_of_two_commits_restores_with_at_most_the_last_window_lost(tmp_path, monkeypatch, repaired):
    monkeypatch.setattr(changes, "FULL_ROWS", 6)  # so that the last commit begins a file of posts, and adds to others
    live, rng = Live(tmp_path, ["ann"]), random.Random(1)
    for _ in range(4):
        add_window(live)
    before, deletions = files_of(live.path), [{"id": "0-0", "account": "ann"}]
    add_window(live, deletions=deletions)
    after = files_of(live.path)
    for _ in range(12):
        mixed = {name: rng.choice([before, after]).get(name) for name in sorted(after)}
        restore(live.path, {name: data for name, data in mixed.items() if data is not None})
        if repaired:
            repair(live.run, verify(live.run))
        live.archiver, live.windows = Archiver(live.run), 4
        live.repeating = True  # Kafka still has the last window
        add_window(live, deletions=deletions)
        add_window(live)
        if not repaired:  # what is simply missing still takes a repair
            repair(live.run, verify(live.run))
        assert verify(live.run).faults == []

        gaps = {row["start"] for row in rows_of(live.path, "gaps")}
        assert gaps <= {at(4)}
        ids = [row["id"] for row in rows_of(live.path, "posts")]
        expected = [f"{window}-{n}" for window in range(6) for n in range(3)][1:]
        assert ids == expected or (gaps and ids == [each for each in expected if each[0] != "4"])
        assert [row["window_start"] for row in rows_of(live.path, "windows")] == list(map(at, range(6)))
        watched = [row["window_start"] for row in rows_of(live.path, "exposure")]
        assert [start for start in watched if start not in gaps] == [at(n) for n in range(6) if at(n) not in gaps]
        assert len(watched) == len(set(watched))


@pytest.mark.parametrize(("column", "lost"), [("text", [1]), ("raw", [])])
def test_a_damaged_page_costs_only_its_own_rows_or_their_payloads(tmp_path, column, lost):
    live = Live(tmp_path, ["ann"])
    for window in range(3):
        live.window([post(str(window), "ann", raw="{}")])
    path = max((live.path / "posts").iterdir())
    page = pq.read_metadata(path).row_group(1).column(TABLES["posts"].names.index(column))
    data = bytearray(path.read_bytes())
    data[page.data_page_offset - 1] ^= 0xFF
    path.write_bytes(data)
    command("verify", live.path, "--repair")
    kept = [(str(window), None if window == 1 else "{}") for window in range(3) if window not in lost]
    assert [(row["id"], row["raw"]) for row in rows_of(live.path, "posts")] == kept
    assert [gap["start"] for gap in rows_of(live.path, "gaps")] == list(map(at, lost))

    live.window(deletions=[{"id": "elsewhere"}])
    assert len(list((live.path / "damaged").iterdir())) == 2
    live.window(deletions=[{"id": "1"}])
    assert list((live.path / "damaged").iterdir()) == []


def test_a_late_post_earns_nothing_in_a_rebuilt_state_either(tmp_path):
    live = Live(tmp_path, ["ann", "bob"], policy="cucb")
    live.window([post("1", "ann", late=True)], [watch("ann"), watch("bob")])
    shutil.rmtree(live.path / "state")
    seen, learn = [], Loop.learn
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Loop, "learn", lambda loop, observed: seen.append(observed) or learn(loop, observed))
        repair(live.run, verify(live.run))
    assert [(each.followed, each.heard) for each in seen] == [(["ann", "bob"], [])]


def test_a_run_without_its_summary_is_still_a_run(live):
    (live.path / "summary.json").unlink()
    for arguments in (["report", live.path], ["status", live.study]):
        with pytest.raises(EarshotError, match=r"summary\.json is missing.*--repair"):
            command(*arguments)


def test_stray_files_harm_nothing_and_are_named_only_where_pandas_would_read_them(live):
    for folder in ("", "steering", "state", "connector", "posts", "index"):
        (live.path / folder).mkdir(exist_ok=True)
        (live.path / folder / "desktop.ini").write_text("[.ShellClassInfo]")
    shutil.copy(live.path / SECOND_POSTS, live.path / "posts" / "a copy.parquet")
    command("report", live.path)
    assert len(live.run.read("posts")) == 5
    assert [fault.path for fault in verify(live.run).faults] == ["posts/a copy.parquet", "posts/desktop.ini"]
    command("verify", live.path, "--repair")
    assert len(rows_of(live.path, "posts")) == 5


def test_an_account_stays_forgotten_when_the_order_is_lost_or_a_damaged_file_holds_it(live):
    live.window([post("x", "caroline", "a secret")], [watch("caroline")])
    (live.path / "posts/000002000004_0000.parquet").write_text("PAR1 caroline")
    with pytest.raises(EarshotError, match=r"000002000004_0000\.parquet is damaged"):
        command("forget", live.path, "caroline")
    command("verify", live.path, "--repair")
    assert files_holding(live.path, "caroline") == []

    order = next((live.path / "steering").glob("*-forget.json"))
    order.unlink()
    live.window([post("y", "caroline")])
    assert files_holding(live.path, "caroline") == []
    command("verify", live.path, "--repair")
    assert order.exists()


@pytest.mark.parametrize(
    "settings",
    [{"policy": "hybrid"}, {"policy": "cucbv", "discover": "interactions", "seeds": "seeds.txt"}, {"page": 5}],
)
def test_the_rebuilt_state_chooses_as_the_lost_one_would(tmp_path, settings, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "seeds.txt").write_text("a0\na1\na2\n")
    run, posts = RunDirectory(str(tmp_path / "run")), save(tmp_path / "posts.jsonl", chatter(1000))
    launch.replay([str(posts)], Settings.of(keywords=["flood"], window="10m", k=8, **settings), ReplayOptions(), run)
    lost = load_checkpoint(run.path).choice
    shutil.rmtree(tmp_path / "run" / "state")
    command("verify", run.path, "--repair")
    rebuilt = load_checkpoint(run.path).choice
    assert (rebuilt.window, rebuilt.known, sorted(rebuilt.accounts)) == (lost.window, lost.known, sorted(lost.accounts))
    assert sorted(rebuilt.scores) == pytest.approx(sorted(lost.scores))

    # With its summary and its record gone too, a replay still opens.
    counts = run.summary().counts
    for name in ("summary.json", "files.json"):
        (tmp_path / "run" / name).unlink()
    command("verify", run.path, "--repair")
    assert (run.summary().counts.posts, run.summary().counts.windows) == (counts.posts, counts.windows)


@pytest.mark.parametrize("name", ["connector/cursors/001767225600000000.msgpack", "state/source.sign"])
def test_a_repair_clears_any_note_that_keeps_forget_from_finishing(tmp_path, name):
    live = Live(tmp_path, ["ann"]).window([post("1", "ann")])
    (path := live.path / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\xc1ann")
    with pytest.raises(EarshotError, match="--repair"):
        command("forget", live.path, "ann")
    assert f"Moved {name}" in command("verify", live.path, "--repair")
    assert list(live.path.glob("damaged/*")) == list(live.path.glob(".forgetting*")) == []

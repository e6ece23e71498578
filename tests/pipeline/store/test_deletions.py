"""One post is one row for the whole run, and a deletion is for good."""

import json

import pytest

from pipeline.live.archiver import Archiver
from pipeline.store import changes, manifest
from pipeline.store.deletions import record_deletions
from pipeline.store.tables import table_of
from tests.pipeline.runs import Live, at, command, files_holding, post, profile, watch
from tests.pipeline.studies import replay, rows_of

SECRET = "my secret view of the climate"


@pytest.fixture
def live(tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "FULL_ROWS", 2)
    return Live(tmp_path, ["ann", "bob"])


def ids(live):
    return [row["id"] for row in rows_of(live.path, "posts")]


def test_a_post_delivered_again_much_later_is_a_duplicate(live):
    live.window([post("1", "ann"), post("2", "ann")])
    for number in range(3, 7):
        live.window([post(str(number), "ann")])
    live.archiver = Archiver(live.run)
    live.window([post("1", "ann"), post("7", "ann", on_topic=False), post("5", "ann", on_topic=False)])
    assert ids(live) == list("1234567")
    counts, last = live.run.summary().counts, rows_of(live.path, "windows")[-1]
    assert (counts.posts, counts.on_topic, counts.duplicates) == (7, 6, 2)
    assert (last["posts"], last["on_topic"]) == (1, 0)


def test_another_authors_post_with_the_same_id_is_neither_a_duplicate_nor_deleted(live):
    live.window([post("1", "ann")])
    live.window([post("1", "bob")])
    assert ids(live) == ["1", "1"]
    live.window(deletions=[{"id": "1", "account": "ann"}])
    live.window([post("1", "cy")])
    assert [row["author"] for row in rows_of(live.path, "posts")] == ["bob", "cy"]


def carrying(serial, original):
    """Posts by bob that hold the text of another."""
    return [
        post(f"repost{serial}", "bob", SECRET, kind="repost", original=original),
        post(f"quote{serial}", "bob", "look", quoted=original, attached=SECRET, raw=f'{{"quoted": "{SECRET}"}}'),
        post(f"reply{serial}", "bob", "no", kind="reply", target="ann", parent=original, attached="a card"),
    ]


@pytest.mark.parametrize(
    "deletion", [{"id": "1", "account": "ann"}, {"account": "ann"}, {"id": "ann", "account": "ann"}]
)
def test_what_was_deleted_never_comes_back(live, deletion):
    live.window([post("1", "ann", SECRET), post("2", "ann")])
    live.window(carrying(1, "1"), profiles=[profile("ann", "Ann"), profile("bob", "Bob")])
    live.window(deletions=[deletion])
    live.archiver = Archiver(live.run)
    live.window([post("1", "ann", SECRET), post("3", "ann"), *carrying(2, "1")], deletions=[deletion])

    assert files_holding(live.path, SECRET) == []
    kept = {row["id"]: row["attached"] for row in rows_of(live.path, "posts")}
    is_one_post = deletion.get("id") == "1"
    others = {"quote1": None, "reply1": "a card", "quote2": None, "reply2": "a card"}
    assert kept == others | ({"2": None, "3": None} if is_one_post else {})
    assert [row["account"] for row in rows_of(live.path, "profiles")] == (["ann", "bob"] if is_one_post else ["bob"])
    counts = live.run.summary().counts
    assert (counts.deletions, counts.duplicates, counts.withheld) == (1, 1, 1 if is_one_post else 2)


def test_a_deleted_account_is_known_by_the_ids_of_posts_that_were_never_stored(live):
    live.window(carrying(1, "at://did:plc:ann/p/1")).window(deletions=[{"account": "did:plc:ann"}])
    live.window([*carrying(2, "at://did:plc:ann/p/2"), post("r", "bob", SECRET, kind="repost", target="did:plc:ann")])
    assert (ids(live), files_holding(live.path, SECRET)) == (["quote1", "reply1", "quote2", "reply2"], [])


def test_a_deletion_opens_only_the_file_that_holds_the_post(live, monkeypatch):
    for window in range(5):
        live.window([post(f"{window}a", "ann"), post(f"{window}b", "ann")])
    opened, open_file = [], manifest.open_file
    monkeypatch.setattr(manifest, "open_file", lambda *given: opened.append(given[2].path) or open_file(*given))
    deletions = table_of("deletions", [("2a", "ann"), ("unknown", None)])
    assert [record_deletions(live.run, deletions) for _ in range(2)] == [1, 0]
    assert opened == ["posts/000002000002_0000.parquet"]
    assert (len(ids(live)), len(rows_of(live.path, "deletions"))) == (9, 2)


def test_a_report_goes_only_with_a_post_that_it_quotes(live):
    posts = [post("1", "ann", SECRET), post("2", "ann", "lunch was dull today", on_topic=False)]
    live.window(posts, [watch("ann", 0.5, on_topic=1)])
    command("report", live.path)
    live.window(deletions=[{"id": "2"}])
    assert "report.html" in files_holding(live.path, SECRET)
    live.window(deletions=[{"id": "1"}])
    assert files_holding(live.path, SECRET) == []


def test_a_file_restored_after_a_deletion_does_not_bring_the_post_back(live):
    live.window([post("1", "ann", SECRET), post("2", "ann")])
    path = max((live.path / "posts").iterdir())
    backup = path.read_bytes()
    path.unlink()
    live.window([post("3", "ann")], deletions=[{"id": "1"}])
    path.write_bytes(backup)
    assert live.run.read("posts")["id"].to_pylist() == ["2", "3"]
    Archiver(live.run)
    assert files_holding(live.path, SECRET) == []


def test_a_mastodon_servers_deletion_spares_the_posts_of_another_server_with_its_number(tmp_path):
    def status(number, name, server):
        account = {"id": "1", "acct": name, "url": f"https://{server}/@{name}"}
        payload = {"id": number, "account": account, "content": f"{name} {number}", "created_at": at(0).isoformat()}
        return {"event": "update", "payload": json.dumps(payload)}

    streams = {
        "a-monday": [status(number, "ann", "a.example") for number in "12"],
        "a-tuesday": [status("4", "ann", "a.example"), *({"event": "delete", "payload": number} for number in "134")],
        "b-monday": [status(number, "bob", "b.example") for number in "13"],
    }
    (folder := tmp_path / "streams").mkdir()
    for name, frames in streams.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, frames)))
    (tmp_path / "seeds.txt").write_text("ann@a.example\nbob@b.example\n")
    run = replay(folder, tmp_path / "run", keywords=["ann"], k=2, seeds=tmp_path / "seeds.txt")
    assert sorted(row["text"] for row in rows_of(run, "posts")) == ["ann 2", "bob 1", "bob 3"]
    assert [row["id"] for row in rows_of(run, "deletions")] == ["1", "a.example/3", "4"]

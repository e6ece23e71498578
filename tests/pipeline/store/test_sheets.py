"""Every kind of removal reaches the sheets of answers, and spares the rest of a person's work."""

import json
from contextlib import closing

import pytest

from pipeline.experiments.preview import write_answers
from pipeline.store import sheets
from tests.pipeline.connectors.appview import HIDDEN
from tests.pipeline.connectors.jetstream import Network, did
from tests.pipeline.runs import Live, at, command, files_holding, post, profile
from tests.pipeline.studies import replay, write_study
from tests.support import earshot
from transforms.classify.answers import Answer, load_answers
from transforms.posts import NOT_IN_PUBLIC

SECRET = "my secret view of the climate"
POSTS = [
    post("1", "ann", SECRET),
    post("2", "bob", SECRET, kind="repost", target="ann", original="1"),
    post("3", "bob", "the climate, she says", quoted="1", attached=SECRET, attached_from=["1", "@ann"]),
    post("4", "bob", "the climate of the valley"),
    post("5", "bob", "soup, says @ann"),
]
REMOVALS = {
    "post": lambda live: live.window(deletions=[{"id": "1"}]),
    "account": lambda live: live.window(deletions=[{"account": "ann"}]),
    "opt-out": lambda live: live.window(profiles=[profile("ann", "ann", labels=[NOT_IN_PUBLIC])]),
    "forget": lambda live: command("forget", live.path, "ann"),
}


def sample(posts, out):
    earshot("preview", posts, "--keywords", "climate", "--out", out)
    return out


def ids_in(sheet):
    return sorted(row.id for row in load_answers(str(sheet)))


@pytest.mark.parametrize("how", REMOVALS)
def test_a_removal_reaches_every_sheet_in_the_studys_folder(tmp_path, how, caplog):
    live = Live(tmp_path, ["ann", "bob"]).window(POSTS)
    samples = [sample(live.path, tmp_path / name) for name in ("sample.csv", "labels/round 1/Bob.CSV", "run/mine.csv")]
    # As 0.2.0 wrote one, and as a German spreadsheet then saved it.
    header, kept = "Notizen;label;text;format_version\r\n", 'schön;yes;"the climate; of the valley";1\r\n'
    (saved := tmp_path / "saved.csv").write_bytes(f"{header};no;{SECRET};1\r\n{kept}".encode("cp1252"))
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "study.toml").touch()
    others = [sample(live.path, tmp_path / "other" / "sample.csv"), tmp_path / "data.csv"]
    others[1].write_text(f"id,author,text,label\n1,ann,{SECRET},yes\n")
    assert ids_in(samples[0]) == list("12345")

    REMOVALS[how](live)
    assert [ids_in(sheet) for sheet in samples] == [["4", "5"]] * 3
    assert f"Removed 3 answers from {samples[0]}" in caplog.text
    assert ("@ann" in samples[0].read_text()) == (how != "forget")
    assert saved.read_bytes() == (header + kept).encode("cp1252")
    assert [name for name in files_holding(tmp_path, SECRET) if name.lower().endswith(".csv")] == [
        "data.csv",
        "other/sample.csv",
    ]
    assert SECRET not in sample(live.path, tmp_path / "later.csv").read_text()


def test_forget_on_a_replay_reaches_the_sheets_beside_it(tmp_path):
    records = [each | {"time": at(0).isoformat()} for each in POSTS]
    (recording := tmp_path / "posts.jsonl").write_text("\n".join(map(json.dumps, records)))
    run = replay(recording, tmp_path / "run", keywords=["climate"], k=2, discover="active")
    assert ids_in(sheet := sample(recording, tmp_path / "sample.csv")) == list("12345")
    assert f"Removed 3 answers from {sheet}" in earshot("forget", run, "ann").stderr
    assert ids_in(sheet) == ["4", "5"]


def test_no_sample_has_a_post_that_its_recording_says_was_deleted(tmp_path):
    user = {"id_str": "7", "screen_name": "ann"}
    tweets = [{"id_str": id, "user": user, "text": f"climate {id}", "created_at": at(0).isoformat()} for id in "12"]
    deletion = {"delete": {"status": {"id_str": "1", "user_id_str": "7"}}}
    (recording := tmp_path / "tweets.jsonl").write_text("\n".join(map(json.dumps, [*tweets, deletion])))
    assert ids_in(sample(recording, tmp_path / "sample.csv")) == ["2"]


def test_recheck_asks_about_answered_posts_that_the_run_never_stored(tmp_path):
    with closing(Network([])) as network:
        authors = [did(name) for name in ("ann", "bob", "shy")]
        uris = [network.create(author, text="flood") for author in authors]
        del network.api.records[uris[0]]
        network.api.labels[authors[2]] = [HIDDEN]
        answers = [Answer(True, "flood", uri, author) for uri, author in zip(uris, authors, strict=True)]
        write_answers(str(tmp_path / "answers.csv"), answers)
        Live(tmp_path).window()
        command("recheck", write_study(tmp_path, None, network.settings(), keywords=["flood"], k=3))
    assert ids_in(tmp_path / "answers.csv") == [uris[1]]


def test_no_sheet_however_mangled_stops_the_archiver_or_loses_a_row_that_may_stay(tmp_path):
    header = b"label,text,id,author,format_version\n"
    bodies = [b"", b"\n\nyes\n", b'yes,"never closed\n', b"yes,a\0b,9,bob,1,more\n", b"no," + b"long " * 50_000]
    for number, body in enumerate(bodies):
        (tmp_path / f"{number}.csv").write_bytes(header + body)
    (tmp_path / "folder.csv").mkdir()
    (tmp_path / "link.csv").symlink_to("nowhere")
    Live(tmp_path).window(POSTS).window(deletions=[{"id": "1"}])
    assert [(tmp_path / f"{number}.csv").read_bytes() for number in range(5)] == [header + body for body in bodies]


def test_an_answer_that_is_saved_while_a_sheet_is_being_erased_is_kept(tmp_path, monkeypatch):
    answers = [Answer(True, SECRET, "1", "ann"), Answer(True, "the valley", "4", "bob"), Answer(False, "soup", "5")]
    write_answers(path := str(tmp_path / "answers.csv"), answers[:2])
    live, save = Live(tmp_path).window(POSTS), sheets._save

    def interrupted(*arguments):
        monkeypatch.undo()
        write_answers(path, answers)
        save(*arguments)

    monkeypatch.setattr(sheets, "_save", interrupted)
    live.window(deletions=[{"id": "1"}])
    assert load_answers(path) == answers[1:]


def test_a_large_folder_is_not_searched_again_at_each_deletion(tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "_MANY_FILES", 0)
    write_answers(path := str(tmp_path / "answers.csv"), [Answer(True, SECRET, "1", "ann")])
    live = Live(tmp_path).window(POSTS)
    monkeypatch.setattr(sheets.os, "walk", None)
    live.window(deletions=[{"id": "1"}])
    monkeypatch.undo()
    assert SECRET not in (tmp_path / path).read_text()

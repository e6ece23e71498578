"""Nobody who asks not to be shown, or who has not been asked, reaches an export or a report."""

import json
import random
import re

import pandas as pd
import pyarrow as pa
import pytest

from pipeline.store import names
from pipeline.store.names import Names
from tests.pipeline.runs import Live, Page, at, command, post, profile, watch
from tests.support import earshot
from transforms.posts import NOT_IN_PUBLIC

HERON, SHY, STRANGER, QUOTED = (f"did:plc:{name}" for name in ("heron", "vole", "newt", "coot"))


def uri(account, key=1):
    return f"at://{account}/app.bsky.feed.post/{key}"


def bluesky_run(folder):
    live = Live(folder, [HERON])
    summary = live.run.summary()
    summary.settings["source"] = {"type": "bluesky", "hosts": "ws://127.0.0.1:1", "api": "http://127.0.0.1:1"}
    live.run.write_summary(summary)
    return live


def published(live, folder):
    """All that an export, the ranking and the report show."""
    command("export", live.path, "--format", "jsonl", "--out", folder, "--overwrite")
    shown = [Page(live.path).source, command("sources", live.path)]
    return "".join([*shown, *(path.read_text() for path in folder.iterdir())])


def test_whoever_has_not_been_asked_is_withheld_and_counted(tmp_path):
    posts = [
        post(uri(HERON), HERON, "aloud"),
        post(uri(STRANGER), STRANGER, "murmured", why="matched"),
        post(uri(HERON, 2), HERON, "look", quoted=uri(QUOTED), attached="muttered"),
        post(uri(SHY), SHY, "whispered"),
    ]
    met = [{"window_start": at(1), "account": "did:plc:pike", "how": "topic"}]
    known = [profile(HERON, "heron.example.org"), profile(SHY, "vole.example.org", labels=None)]
    live = bluesky_run(tmp_path)
    live.window(posts, [watch(HERON, 0.1, on_topic=2), watch(SHY, 0.1, on_topic=1)], profiles=known, accounts=met)

    shown = published(live, tmp_path / "out")
    assert not re.findall("newt|murmured|coot|muttered|vole|whispered|pike", shown)
    assert pd.read_json(tmp_path / "out/posts.jsonl", lines=True)["text"].tolist() == ["aloud", "look"]
    told = earshot("export", live.path, "--out", tmp_path / "posts.csv").stderr
    for said in (told, Page(live.path).text, (tmp_path / "out/README.md").read_text()):
        assert "3 accounts whose wish to be shown or not is unknown" in said

    answers = [profile(STRANGER, "newt.example.org"), profile(QUOTED, None), profile(SHY, None, labels=[NOT_IN_PUBLIC])]
    shown = published(live.window(profiles=answers), tmp_path / "out")
    assert set(re.findall("murmured|muttered|vole|whispered|is unknown", shown)) == {"murmured", "muttered"}


@pytest.mark.parametrize("begin", [bluesky_run, Live])
def test_an_opt_out_outlives_the_account(begin, tmp_path):
    reply = post(uri(HERON), HERON, "hi @vole.example.org", kind="reply", target=SHY)
    posts = [post(uri(SHY), SHY, "whispered"), reply]
    profiles = [profile(HERON, "heron.example.org"), profile(SHY, "vole.example.org", labels=[NOT_IN_PUBLIC])]
    live, met = begin(tmp_path), [{"account": SHY, "how": "topic"}]
    live.window(posts, [watch(HERON, 0.1, on_topic=1), watch(SHY, 0.1, on_topic=1)], profiles=profiles, accounts=met)
    live.window(deletions=[{"id": None, "account": SHY}])
    shown = published(live, tmp_path / "out")
    assert "vole" not in shown
    assert "1 account asking not to be shown" in shown


def test_an_export_copes_with_very_many_opt_outs(tmp_path):
    rng = random.Random(0)
    shy = [(f"did:plc:{rng.randbytes(12).hex()}", f"shy{number}.example.org") for number in range(30_000)]
    live = Live(tmp_path)
    texts = ["hi @shy7.example.org.", "shy7.example.org.uk stays", "as does shy7"]
    posts = [post(uri(HERON, n), HERON, text) for n, text in enumerate(texts)] + [post(uri(shy[9][0]), shy[9][0])]
    live.window(posts, [watch(HERON)], profiles=[profile(*each, labels=[NOT_IN_PUBLIC]) for each in shy])
    command("export", live.path, "--out", tmp_path / "out.jsonl")
    exported = [json.loads(line)["text"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert exported == ["hi @[forgotten].", *texts[1:]]


def test_many_names_are_found_just_as_few_are(monkeypatch):
    rng = random.Random(0)
    wanted = ["alice", "Alice.bsky.social", "did:plc:ab", "bob@host.org", "Bob Smith", "名前", "12", "İlker_x", "a--b"]
    pieces = [*wanted, "ALICE", "İLKER_X", "Then", "x", *"..--@@  :/", "\\n", '"id":"', "RT @", "é"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 7))) for _ in range(3000)]

    def found():
        each = Names(wanted)
        return [(each.erased(text), each.in_payload(text), each.in_record(text)) for text in texts]

    among_few = found()
    monkeypatch.setattr(names, "_FEW", 0)
    assert found() == among_few
    is_named = [erased != text or any(rest) for text, (erased, *rest) in zip(texts, among_few, strict=True)]
    assert 500 < sum(is_named) < 2500
    assert Names(wanted).may_be_in(pa.chunked_array([texts]))[is_named].all()

"""Every kind of removal in a polled study, whose run also has cursors, failures, its sources' gaps and searches."""

import json
from contextlib import closing
from datetime import UTC, datetime

import msgspec
import pytest

from pipeline.connectors.polled import digest
from pipeline.results.pseudonyms import KEY_VARIABLE
from tests.pipeline.connectors.asking import Site, item, rss
from tests.pipeline.connectors.fediverse import Fediverse
from tests.pipeline.runs import Live, command, files_holding, gap, post, watch
from tests.pipeline.studies import rows_of

ANN, BOB = "ann_b@river.example", "bob@river.example"
PAST = datetime(2024, 3, 1, tzinfo=UTC)
SECRET = "my secret view of the climate"


def with_cursors(run):
    """The accounts' hashes, in any of the files."""
    files = (run / "connector" / "cursors").iterdir()
    return {key for path in files for key in msgspec.msgpack.decode(path.read_bytes())["cursors"]}


@pytest.mark.parametrize("platform", ["mastodon", "feeds"])
def test_forget_takes_an_accounts_cursor_even_from_a_connector_that_still_knows_it(platform, asker, monkeypatch):
    monkeypatch.setattr("pipeline.connectors.polled._FILES_KEPT", 1)  # so that each file has every cursor
    with closing(Fediverse()) as servers, closing(Site()) as site:
        if platform == "mastodon":
            table, (gone, stays) = servers.settings(), map(servers.join, [ANN, BOB])
        else:
            table = {"type": "feeds", "allow_private": True, "gap": 0}
            gone, stays = (site.serve(f"/{name}", rss([item(name)])) for name in ("ann", "bob"))
        live = Live(asker.folder, [gone, stays])
        with asker.started(table):
            asker.ask(gone, stays)
            assert with_cursors(live.path) == {digest(gone), digest(stays)}
            command("forget", live.path, gone)
            assert with_cursors(live.path) == {digest(stays)}
            asker.ask(stays)
            live.archiver.sweep()
            assert with_cursors(live.path) == {digest(stays)}
        with asker.started(table):
            assert asker.ask(stays).posts == []


@pytest.mark.parametrize("how", ["opt-out", "recheck", "deletion"])
def test_no_export_shows_what_history_a_search_a_gap_or_a_failure_tells_of_it(how, asker, monkeypatch):
    folder = asker.folder
    with closing(Fediverse()) as servers:
        servers.post(servers.join(ANN), SECRET)
        servers.post(servers.join(BOB), "the climate of the valley")
        with asker.started(servers.settings()):
            answers = asker.ask(ANN, BOB)
        live = Live(folder, [ANN, BOB], policy="static", **{"set.accounts": f"{ANN},{BOB}"})
        live.window(
            [post(each.id, each.author, each.text, why="history", time=PAST) for each in answers.posts],
            [watch(ANN, None, failure="it is suspended"), watch(BOB, None, failure=f"it has moved to {ANN}")],
            gaps=[gap(0) | {"account": ANN}, gap(0, cause=f"{ANN} was refused")],
            profiles=[each._asdict() | {"fetched": PAST} for each in answers.profiles],
        )
        (folder / "found.jsonl").write_text(json.dumps(post("9", ANN, SECRET, time=PAST.isoformat())))
        command("steer", live.path, "--pilot", folder / "found.jsonl", "--pin", ANN)
        command("report", live.path)
        if how == "deletion":
            live.window(deletions=[{"account": ANN}])
        else:
            servers.join(ANN, noindex=True) if how == "opt-out" else servers.posts[ANN].clear()
            table = "\n".join(f"{key} = {json.dumps(value)}" for key, value in servers.settings().items())
            live.study.write_text(f"{live.study.read_text().partition('[source]')[0]}[source]\n{table}\n")
            command("recheck", live.study)
    assert [row["text"] for row in rows_of(live.path, "posts")].count(SECRET) == (how == "opt-out")
    assert bool(files_holding(live.path, SECRET)) == (how == "opt-out")

    monkeypatch.setenv(KEY_VARIABLE, "a key that is long enough")
    for number, flags in enumerate([["csv"], ["parquet"], ["graphml"], ["parquet", "--pseudonyms"]]):
        command("export", live.path, "--out", folder / "shared" / str(number), "--format", *flags)
    command("report", live.path, "--out", folder / "shared" / "report.html")
    assert files_holding(folder / "shared", "of the valley")
    for trace in [SECRET, *(["ann_b"] if how == "opt-out" else [])]:
        assert files_holding(folder / "shared", trace) == []

"""Small runs with known contents, made without Beam or a broker: rows go through the real archiver."""

import json
import zipfile
from datetime import UTC, datetime
from functools import cache
from html.parser import HTMLParser

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from typer.testing import CliRunner

from pipeline.cli import build_app
from pipeline.config.rules import new_loop
from pipeline.connectors.registry import load_study
from pipeline.live.archiver import Archiver
from pipeline.live.graph import results_of
from pipeline.store.checkpoints import save_checkpoint
from pipeline.store.manifest import LiveProgress
from pipeline.store.run import RunDirectory, new_summary
from pipeline.store.tables import TABLES
from policy_state.feedback import Steering
from tests.pipeline.studies import write_study
from transforms.windows.wire import WindowStats

FIRST = 2_000_000  # the first window
LENGTH = 900

HOSTILE = [
    "<script>alert(1)</script> climate",
    "=cmd|' /C calc'!A0 climate",
    "\x1b]0;owned\x07\x1b[2J climate \u202e",
    '</data></node><node id="x">&amp;]]> climate \uffff',
]


_app = cache(build_app)


def command(*arguments, expect=0):
    """The standard output of a command run in this process, which saves its imports. An EarshotError is raised."""
    result = CliRunner().invoke(_app(), [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.stdout


def at(window, seconds=0):
    return datetime.fromtimestamp((FIRST + window) * LENGTH + seconds, UTC)


def post(id, author, text="on the climate", **values):
    return {"id": id, "author": author, "text": text, "kind": "post", "on_topic": True, "why": "followed"} | values


def watch(account, reward=0.0, **values):
    usual = {"seconds": LENGTH, "score": 1.0, "reason": "policy", "messages": 0, "on_topic": 0, "received": 0}
    return usual | {"account": account, "reward": reward} | values


def profile(account, handle, **values):
    return {"account": account, "handle": handle, "labels": [], "fetched": at(0)} | values


def gap(window, start=0, end=LENGTH, cause="the platform refused the connection", lost=True):
    return {"start": at(window, start), "end": at(window, end), "cause": cause, "lost": lost}


class Page(HTMLParser):
    """A run's report, written afresh."""

    def __init__(self, run):
        super().__init__()
        self.tags, self.attributes, self.links, self.text = set(), set(), set(), ""
        command("report", run)
        self.source = (run / "report.html").read_text()
        self.feed(self.source)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)
        self.links.update(value for name, value in attributes if (tag, name) == ("a", "href"))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.text += f" {data} "


class Live:
    """A live study of a recording, whose windows a test stores one by one."""

    repeating = False  # whether a window may be one that the run already has

    def __init__(self, folder, known=(), broker=None, **settings):
        settings = {"keywords": ["climate"], "k": 3, "discover": "active"} | settings
        self.study = write_study(folder, broker, {"type": "recording", "files": ["posts.jsonl"]}, **settings)
        (folder / "posts.jsonl").write_text(json.dumps(post("0", "someone", time=at(0).isoformat())))
        study = load_study(str(self.study))
        self.path, self.run, self.windows = folder / "run", RunDirectory(study.out), -1
        summary, self.loop = new_summary(study, "live", study.name), new_loop(study)
        summary.progress = LiveProgress()
        self.run.create(summary)
        self.loop.open(FIRST, Steering(seeds=known))
        save_checkpoint(self.run.path, self.loop)
        self.archiver, self._known = Archiver(self.run), len(known)
        self._send(WindowStats(opening=True), accounts=[{"account": account, "how": "seed"} for account in known])

    def window(self, posts=(), exposure=(), *, final=False, **others):
        earned = [row["reward"] for row in exposure if row["reward"] is not None]
        totals = {"known": self._known, "followed": len(earned), "posts": len(posts), "reward": sum(earned)}
        totals["on_topic"] = sum(row["on_topic"] for row in posts)
        sealed_at = int(datetime.now(UTC).timestamp() * 1000)
        outcome = WindowStats(final=final, sealed_at=sealed_at, requested=len(exposure), applied=len(earned))
        self._send(outcome, posts=posts, exposure=exposure, windows=[totals], **others)
        return self

    def stray(self, record):
        rows = {"rejected": pa.table([["posts topic"], ["late"], [record]], schema=TABLES["rejected"])}
        self.archiver.receive(0, msgspec.json.encode(results_of("test", None, WindowStats(), rows, 1 << 20)[0]))

    def _send(self, outcome, **tables):
        times = {"window_start": at(max(self.windows, 0)), "time": at(self.windows, 1)}
        rows = {
            name: pa.Table.from_pylist([times | row for row in table], TABLES[name]) for name, table in tables.items()
        }
        for result in results_of("test", FIRST + self.windows, outcome, rows, 1 << 20):
            self.archiver.receive(0, msgspec.json.encode(result))
        assert self.archiver.commit() or self.repeating
        self.windows += 1


def files_holding(folder, text):
    """Looks inside Parquet and NumPy archives, whose bytes would hide it."""
    return sorted(
        str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and text in _contents(path)
    )


def _contents(path):
    if path.suffix == ".parquet":
        return json.dumps(pq.read_table(path).to_pylist(), default=str, ensure_ascii=False).lower()
    if path.suffix == ".npz":
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist())).decode("latin-1").lower()
    return path.read_text("latin-1").lower()

"""Set up studies and replays of the same posts, and read what they chose."""

import json
import re
import subprocess
import time
import uuid
import zipfile
from collections import defaultdict
from contextlib import contextmanager

import msgspec
import psutil
import pyarrow.compute as pc
import pyarrow.parquet as pq
from kafka.record import MemoryRecords

from pipeline.broker import clients
from pipeline.broker.topics import Topics
from tests.forking import Fork
from tests.support import EARSHOT, ROOT, earshot, real_data
from transforms import ipc
from transforms.windows.wire import Result

WINDOW_SECONDS = 900


def congress_recording(folder, windows=220):
    """The start of a real stream as JSON lines, with one bad record and every tenth post written twice."""
    posts = pq.read_table(real_data("streams/congress.parquet"))
    window = pc.divide(posts["time"].cast("int64"), WINDOW_SECONDS * 1_000_000)
    rows = posts.filter(pc.less(window, pc.min(window).as_py() + windows)).to_pylist()
    lines = [json.dumps(row | {"time": row["time"].isoformat()}) for row in rows]
    path = folder / "posts.jsonl"
    path.write_text("\n".join([*lines, '{"id": "1", "text": "cut off', *lines[::10]]) + "\n")
    return path


def write_study(folder, broker, source, **settings):
    """A study file with a name of its own. `broker` may be None, for a local one."""
    settings = {"name": f"test-{uuid.uuid4().hex[:8]}", "out": "run", "window": f"{WINDOW_SECONDS}s"} | settings
    tables = {"source": source} | ({"kafka": {"servers": broker.servers}} if broker else {})
    lines = [f"{key} = {json.dumps(value, default=str)}" for key, value in settings.items()]
    for name, table in tables.items():
        lines += [f"[{name}]", *(f"{key} = {json.dumps(value, default=str)}" for key, value in table.items())]
    path = folder / "study.toml"
    path.write_text("\n".join(lines) + "\n")
    return path


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def stopped_study(folder, version=1):
    """A study of a synthetic recording as a release left it on Ctrl-C. topics.json has Kafka's records."""
    with zipfile.ZipFile(ROOT / "tests" / "stored" / f"stopped-live-{version}.zip") as archive:
        archive.extractall(folder)
    return folder / "study.toml"


def topics_of(study):
    return Topics(re.search(r'^name = "(.*)"', study.read_text(), re.MULTILINE)[1])


def replay(recording, out, *extra, **settings):
    """`earshot replay` with a study's settings as flags."""
    flags = []
    for key, value in ({"window": f"{WINDOW_SECONDS}s"} | settings).items():
        flags.append(f"--{key.replace('_', '-')}")
        if value is not True:
            flags.append(",".join(value) if isinstance(value, list) else value)
    earshot("replay", recording, "--out", out, *flags, *extra)
    return out


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def rows_of(run, table):
    return pq.read_table(run / table).to_pylist()


def follow_sets(run):
    """The accounts asked for in each window, empty sets included."""
    length = summary_of(run)["window_seconds"]
    sets = {int(row["window_start"].timestamp()) // length: set() for row in rows_of(run, "windows")}
    for row in rows_of(run, "exposure"):
        if row["reason"] != "previous":
            sets[int(row["window_start"].timestamp()) // length].add(row["account"])
    return sets


def read_topic(broker, topic):
    with clients.reading(broker, topic) as reader:
        return sorted(clients.read_until(reader), key=lambda record: record.partition)


def kafka_bytes(segment):
    """All that a file of Kafka's holds, decoded: its records' keys and values, and the rows in any results."""
    decoded = []
    for record in (record for batch in MemoryRecords(segment.read_bytes()) for record in batch):
        decoded += [getattr(record, "key", None) or b"", getattr(record, "value", None) or b""]
        if ".results-" in segment.parent.name:
            tables = msgspec.json.decode(record.value, type=Result).tables.values()
            decoded += [str(ipc.from_bytes(table).to_pylist()).encode() for table in tables]
    return b"\n".join(decoded)


def all_in_kafka(folder):
    """Every byte in a built-in broker's folder, as it is and with the segments decoded."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    segments = [path for path in paths if ".log" in path.suffixes and path.parent.name.startswith("earshot.")]
    return b"\n".join([*(path.read_bytes() for path in paths), *map(kafka_bytes, segments)])


def control_sets(broker, study, without=None):
    """The set sent for each window. Any that was sent again must have been the same."""
    sent = defaultdict(set)
    for record in read_topic(broker, topics_of(study).control):
        message = json.loads(record.value)
        sent[message["window"]].add(frozenset(message["accounts"]) - {without})
    assert all(len(versions) == 1 for versions in sent.values())
    return {window: set(*versions) for window, versions in sent.items()}


def wait_for(condition, what, seconds=180):
    """The condition's first true value. A costly one is tried less often, so that it takes little of a core."""
    deadline, spent = time.monotonic() + seconds, time.thread_time()
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(min(0.05 + 20 * (time.thread_time() - spent), 0.5))
        spent = time.thread_time()
    return result


def part_of(study, role):
    """The process of this study in a role, whoever its parent is."""
    for process in psutil.process_iter(["cmdline"]):
        arguments = process.info["cmdline"] or []
        if role in arguments and any(argument.startswith(f"{study.parent}/") for argument in arguments):
            return process
    return None


def processes_of(study):
    return [part_of(study, role) for role in ("up", "capture", "run", "archive")]


def windows_archived(run):
    return summary_of(run)["counts"]["windows"] if (run / "summary.json").exists() else 0


@contextmanager
def running(*arguments, afresh=False, **options):
    """An `earshot` command in the background, stopped as a service manager would. It is a fork, unless `afresh`."""
    with (subprocess.Popen if afresh else Fork)([*EARSHOT, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(240)
            finally:
                process.kill()

"""Small invented records of each format, and ways to save and read them."""

import csv
import io
import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from pipeline.config.settings import ReplayOptions
from pipeline.inputs.paths import expand
from pipeline.inputs.recording import Recording
from pipeline.store.files import scratch_folder
from transforms.parse.lists import read_columns
from transforms.posts import Parsed, Post

NOON = 1_709_294_400_000_000  # 2024-03-01 12:00 UTC
ISO = "2024-03-01T12:00:00.000Z"
ANN, BEN = "did:plc:ann", "did:plc:ben"


def tweet(id=1, **fields):
    user = {"id": 10, "id_str": "10", "screen_name": "Ann"}
    return {"id_str": str(id), "user": user, "text": "hi", "created_at": "Fri Mar 01 12:00:00 +0000 2024", **fields}


def x_tweet(id=1, **fields):
    return {"id": str(id), "author_id": "10", "text": "hi", "created_at": ISO, **fields}


def status(id=1, **fields):
    return {"id": str(id), "account": {"id": "10"}, "content": "<p>hi</p>", "created_at": ISO, **fields}


def commit(collection="post", operation="create", **record):
    return {"operation": operation, "collection": f"app.bsky.feed.{collection}", "rkey": "k", "record": record}


def jetstream_v1(commit):
    return {"did": ANN, "time_us": NOON, "kind": "commit", "commit": commit}


def jetstream_v2(commit):
    return {"$type": "message", "payload": {"did": ANN, "seq": 5, "time": ISO, **commit}}


def canonical(id=1, **fields):
    return {"id": str(id), "author": "ann", "text": "hi", "time": ISO, "kind": "post", "target": None, **fields}


def moment(microseconds):
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=microseconds)


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def delimited(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def save(folder, content, name="data"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(*paths, **options):
    """All that a replay finds in the files, duplicates included."""
    with scratch_folder() as scratch:
        recording = Recording.open(list(map(str, paths)), ReplayOptions(**options), scratch)
        found = [each for index in range(len(recording.pieces)) for each in recording.read(index)]
    recording.check_files(rest.brief() for _, rest in found)
    return Parsed.join(replace(rest.block, posts=posts) for posts, rest in found)


def columns_of(path, wanted, **options):
    """What `earshot train` finds in a table of labels."""
    with scratch_folder() as scratch:
        return read_columns(expand([str(path)], scratch), wanted, **options)


def posts_of(block):
    table = block.posts.set_column(3, "time", block.posts["time"].cast("int64"))
    return [Post(**row) for row in table.to_pylist()]


def ids_of(block):
    return block.posts["id"].to_pylist()

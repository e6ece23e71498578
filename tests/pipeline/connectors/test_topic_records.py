"""What the records of someone else's topic may look like: codecs, fields, encodings, tombstones and rubbish."""

import base64
import io
import json
import random
import re
import threading
from contextlib import closing
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fastavro
import pytest
from msgspec.structs import replace

from pipeline.broker import clients
from pipeline.connectors.kafka import RegistrySettings
from pipeline.connectors.kafka.records import Failure, Failures, Registry, RegistryAway, TopicReader, plain
from policy_state.errors import EarshotError
from tests.pipeline.connectors.feed import Feed
from tests.pipeline.connectors.rig import Rig, source_in
from tests.pipeline.studies import wait_for
from transforms.parse.problems import Unusable
from transforms.parse.records import parse_record
from transforms.posts import Deletion

COLUMNS = {"id": "ref", "author": "by.name", "text": "body.plain", "time": "sent"}
NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)
PERSON = {"type": "record", "name": "Person", "fields": [{"name": "name", "type": "string"}]}
BODY = {"type": "record", "name": "Body", "fields": [{"name": "plain", "type": ["null", "string"]}]}
MESSAGE = {
    "type": "record",
    "name": "Message",
    "fields": [
        {"name": "ref", "type": "long"},
        {"name": "by", "type": "Person"},
        {"name": "body", "type": BODY},
        {"name": "sent", "type": {"type": "long", "logicalType": "timestamp-millis"}},
    ],
}
REGISTERED = {
    "/schemas/ids/1": {
        "schema": json.dumps(MESSAGE),
        "references": [{"name": "Person", "subject": "person", "version": 1}],
    },
    "/subjects/person/versions/1": {"subject": "person", "version": 1, "id": 4, "schema": json.dumps(PERSON)},
    "/schemas/ids/2": {"schemaType": "JSON", "schema": "{}"},
    "/schemas/ids/3": {"schemaType": "PROTOBUF", "schema": 'syntax = "proto3";'},
    "/schemas/ids/5": {"schema": '"string"'},
}


def message(ref, name="ann", text="flood é"):
    return {"ref": ref, "by": {"name": name}, "body": {"plain": text}, "sent": NOON}


def as_json(record):
    return json.dumps(record, default=datetime.isoformat).encode()


def framed(schema_id, payload):
    return b"\0" + schema_id.to_bytes(4) + payload


def as_avro(record):
    named, payload = {}, io.BytesIO()
    fastavro.parse_schema(PERSON, named)
    fastavro.schemaless_writer(payload, fastavro.parse_schema(MESSAGE, named), record)
    return framed(1, payload.getvalue())


@pytest.fixture
def registry(monkeypatch):
    """A schema registry on loopback. Set its `status` to make it fail, or list paths in `cut` to have it hang up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            server.asked.append(path)
            if path in server.cut:
                return
            admitted = self.headers["Authorization"] == f"Basic {base64.b64encode(b'key:secret').decode()}"
            status = server.status or (401 if not admitted else 200 if path in REGISTERED else 404)
            self.send_response(status)
            self.end_headers()
            failure = {"error_code": 100 * status + 3, "message": "No"}
            self.wfile.write(json.dumps(REGISTERED[path] if status == 200 else failure).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("REGISTRY_SECRET", "secret")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.status, server.cut = [], None, []
        server.table = {"url": f"http://127.0.0.1:{server.server_port}", "username": "key"}
        server.table["password_env"] = "REGISTRY_SECRET"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def feed(broker):
    with closing(Feed(broker, [])) as feed:
        yield feed


def send(broker, feed, *values, key=None, compression="none"):
    with closing(clients.producer(replace(broker, compression=compression))) as writer:
        clients.confirm(broker, writer, [writer.send(feed.topic, value, key, partition=0) for value in values])


def items(content):
    return [item for payload in content for item in parse_record(payload.raw)]


@pytest.mark.kafka
def test_every_codec_and_encoding_gives_the_same_post(broker, feed, registry, tmp_path):
    rig, long = Rig(tmp_path), "flood é" + " and more" * 100  # a batch that would not shrink is sent uncompressed
    with rig.capturing(feed.settings(columns=COLUMNS, registry=registry.table)):
        rig.hear("ann")
        for ref, codec in enumerate(["none", "gzip", "snappy", "lz4", "zstd"], 1):
            send(broker, feed, as_json(message(ref, text=long)), as_json(message(99, "stranger")), compression=codec)
        registry.status = 503
        send(broker, feed, as_avro(message(2**62 + 1, text=long)), framed(2, as_json(message(7, text=long))))
        wait_for(lambda: len(registry.asked) > 1, "a second try")
        registry.cut, registry.status = ["/subjects/person/versions/1"], None
        wait_for(lambda: registry.asked.count(registry.cut[0]) > 1, "a second try for the reference")
        registry.cut = []
        send(broker, feed, None, key=b"3")
        wait_for(rig.notices, "the deletion", 60)
    posts = [post for post, _ in rig.posts()]
    assert [post.id for post in posts] == ["1", "2", "3", "4", "5", str(2**62 + 1), "7"]
    assert {(post.author, post.text, post.time) for post in posts} == {("ann", long, NOON.timestamp() * 10**6)}
    assert [parse_record(notice.encode()) for notice in rig.notices()] == [[Deletion("3", None)]]
    assert not rig.failures()


@pytest.mark.kafka
def test_a_change_of_schema_is_counted_and_is_a_gap_and_copies_few_records(broker, feed, tmp_path):
    rig = Rig(tmp_path)

    def reasons():
        return [json.loads(notice)["unusable"]["reason"] for notice in rig.notices()]

    def counted():
        return sum(int(more[0]) if (more := re.match(r"\d+(?= more)", reason)) else 1 for reason in reasons())

    with rig.capturing(feed.settings(columns=COLUMNS)):
        rig.hear("ann")
        send(broker, feed, *(as_json({"renamed": f"stranger {number}"}) for number in range(2000)))
        rig.wait_for_gap("most records")
        send(broker, feed, *(as_json(message(ref)) for ref in range(1, 31)))
        rig.wait_until(["ann"])
        wait_for(lambda: counted() >= 2000, "the count", 60)
    assert counted() == 2000
    assert sum("stranger" in notice for notice in rig.notices()) in (5, 10)  # twice as many across midnight
    assert len(rig.posts()) == 30
    with pytest.raises(Unusable, match=re.escape(reasons()[0])):
        parse_record(rig.notices()[0].encode())


@pytest.mark.kafka
def test_check_fails_until_most_records_can_be_used(broker, feed, tmp_path):
    send(broker, feed, *(base64.b64encode(as_json(message(ref))) for ref in range(1, 4)), b"!")
    with source_in(tmp_path, feed.settings()) as source, pytest.raises(EarshotError, match="4 of the latest 4"):
        source.check()
    (tmp_path / "decode.py").write_text(
        "import base64, json\ndef decode(value):\n    return json.loads(base64.b64decode(value, validate=True))\n"
    )
    with source_in(tmp_path, feed.settings(columns=COLUMNS, decoder="decode.py:decode")) as source:
        assert re.search("1 of the latest 4 .* the decoder failed with Error", source.check()[-1])


def test_usual_names_need_no_columns_and_a_platforms_record_is_kept_whole():
    read = TopicReader(plain, plain, {}, "id").read
    row = {"tweet_id": "8", "user_id": "70", "text": "flood", "created_at": "2024-03-01 12:00:00"}
    for value in (as_json(row), framed(9, as_json(row))):
        assert [post[:4] for post in items(read(5, None, value))] == [("8", "70", "flood", NOON.timestamp() * 10**6)]
    del row["created_at"]
    assert items(read(int(NOON.timestamp()) * 10**6, None, as_json(row)))[0].time == NOON.timestamp() * 10**6
    known = as_json({"id": "8", "author": "ann", "text": "flood", "time": NOON, "mood": "wet"})
    assert [payload.raw for payload in read(5, None, known)] == [known]
    assert "[source.registry]" in read(5, None, as_avro(message(1))).reason


@pytest.mark.parametrize(
    ("key", "named"),
    [
        (b"12345678", "12345678"),
        ((2**60 + 1).to_bytes(8), str(2**60 + 1)),
        ((77).to_bytes(8), "77"),
        (b'"abc"', "abc"),
        (b'{"id": 77}', "77"),
        (framed(5, b"\x08abcd"), "abcd"),
        (b'{"id": 1, "shard": 2}', None),
        (b"\xff\xfe", None),
        (None, None),
    ],
)
def test_a_tombstone_deletes_what_its_key_names(key, named, registry):
    decode = Registry(RegistrySettings(**registry.table))
    by_id, by_author, ignored = (
        TopicReader(decode, decode, {}, role).read(5, key, None) for role in ("id", "author", "none")
    )
    assert ignored == []
    if named is None:
        assert "tombstone" in by_id.reason
    else:
        assert (items(by_id), items(by_author)) == ([Deletion(named, None)], [Deletion(None, named)])
        assert by_author[0].subject == named


def test_what_the_registry_cannot_decode_is_explained_and_asked_for_once(registry, monkeypatch):
    decode = Registry(RegistrySettings(**registry.table))
    for value, reason in 2 * [
        (framed(3, b"\0\x08"), "PROTOBUF, which needs a `decoder`"),
        (framed(404, b"x"), "lacks its schema, 404"),
        (as_avro(message(1))[:-9], "does not fit its Avro schema, 1"),
    ]:
        with pytest.raises(Unusable, match=reason):
            decode(value)
    assert len(registry.asked) == len(set(registry.asked))
    monkeypatch.setenv("REGISTRY_SECRET", "wrong")
    with pytest.raises(EarshotError, match="refused the login"):
        Registry(RegistrySettings(**registry.table))(as_avro(message(1)))


@pytest.mark.parametrize("path", ["/schemas/ids/1", "/subjects/person/versions/1"])
def test_a_record_waits_for_a_registry_that_hangs_up_or_goes_away(path, registry):
    decode = Registry(RegistrySettings(**registry.table))
    read = TopicReader(decode, decode, COLUMNS, "id").read
    registry.cut = [path]
    with pytest.raises(RegistryAway, match="does not answer"):
        read(5, None, as_avro(message(1)))
    registry.cut = []
    assert [post.author for post in items(read(5, None, as_avro(message(1))))] == ["ann"]
    registry.shutdown()
    registry.server_close()
    assert [post.id for post in items(read(5, None, as_avro(message(2))))] == ["2"]
    with pytest.raises(RegistryAway, match="does not answer"):
        read(5, None, framed(2, as_json(message(3))))


@pytest.mark.parametrize(("share", "is_gap"), [(0.01, False), (0.3, False), (0.7, True), (1.0, True)])
def test_a_steady_share_of_failures_is_a_gap_throughout_or_never(share, is_gap):
    failures, draw, verdicts = Failures("topic"), random.Random(1).random, set()
    for number in range(20_000):
        failures.note(0, Failure("why", b"") if draw() < share else [])
        if number > 100:
            verdicts.add(failures.are_most)
    assert verdicts == {is_gap}

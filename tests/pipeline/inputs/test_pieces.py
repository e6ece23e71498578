import bz2
import gzip
import io
import json
import lzma
import pickle
import random
import tarfile
import zipfile
import zlib

import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.config.settings import ReadOptions
from pipeline.inputs import pieces
from pipeline.inputs.pieces import read_piece
from policy_state.errors import EarshotError
from tests.transforms.parse import samples as s
from tests.transforms.parse.samples import ids_of, read, save
from tests.transforms.parse.test_feeds import RSS
from transforms.parse import containers, json_text, problems
from transforms.parse.problems import MAX_RECORD_BYTES
from transforms.parse.records import read_items
from transforms.posts import Deletion, Parsed, Post, Profile, latest_profiles, post_table, profile_table

IDS = [str(n) for n in range(100, 130)]
TWEETS = [s.tweet(id) for id in IDS]
LINES = s.json_lines(TWEETS).encode()
COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, zstandard.compress]


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred(data, **others):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in {"./posts": data, **others}.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf\r\n" + LINES.replace(b"\n", b"\r\n\r\n"),
        LINES.replace(b"\n", b""),
        LINES.replace(b"\n", b",\n"),
        json.dumps(TWEETS),
        json.dumps({"statuses": TWEETS}, indent=4),
        "".join(json.dumps(tweet, indent=2) for tweet in TWEETS),
        s.json_lines(map(json.dumps, TWEETS)),
        s.json_lines([TWEETS[:9], TWEETS[9:]]),
        *(compress(LINES[:500]) + compress(LINES[500:]) for compress in COMPRESSORS),
        zipped(posts=gzip.compress(LINES), README="about", __MACOSX="x"),
        gzip.compress(tarred(LINES)),
    ],
    ids=lambda data: "",
)
def test_containers_are_recognised_by_content(tmp_path, data):
    block = read(save(tmp_path, data))
    assert (ids_of(block), block.rejected) == (IDS, [])


def test_every_line_is_accounted_for(tmp_path):
    records = [{"limit": {"track": 3}}, TWEETS[0], {"delete": {"status": {"id": 1}}}, {"odd": 1}, TWEETS[0]]
    path = save(tmp_path, "Connected\n" + s.json_lines(records) + '\r\n{"id_str": "1", "te')
    block = read(path)
    assert (ids_of(block), len(block.losses), len(block.deletions), block.skipped) == (["100", "100"], 1, 1, 1)
    assert [(record.place, record.record) for record in block.rejected] == [
        (f"{path}, line 1", "Connected"),
        (f"{path}, line 5", '{"odd": 1}'),
        (f"{path}, line 8", '{"id_str": "1", "te'),
    ]


def test_a_stray_notice_does_not_hide_a_table(tmp_path):
    rows = [{"id": id, "user": "ann", "date": s.ISO, "text": "hi"} for id in IDS]
    block = read(save(tmp_path, s.json_lines([{"limit": {"track": 3}}, *rows])))
    assert (ids_of(block), len(block.rejected)) == (IDS, 1)


@pytest.mark.parametrize(("kind", "author"), [({"kind": "post"}, "Ann"), ({}, "ann")])
def test_earshots_own_notices_count_among_its_posts_in_a_file(tmp_path, kind, author):
    posts = [{"id": id, "author": "Ann", "text": "hi", "time": s.ISO} | kind for id in IDS]
    notices = [{"deleted": {"id": "100"}}, {"deleted": {"account": "Ann"}}, {"lost": {"cause": "a limit"}}]
    notices.append({"profile": {"account": "Ann", "name": "Ann Ash"}})
    block = read(save(tmp_path, s.json_lines([notices[0], *posts, *notices[1:]])))
    assert (ids_of(block), set(block.posts["author"].to_pylist()), block.rejected) == (IDS, {author}, [])
    assert (block.deletions, len(block.losses)) == ([Deletion("100", None), Deletion(None, author)], 1)
    assert block.profiles["account"].to_pylist() == [author]


def test_one_bad_tweet_does_not_cost_its_page(tmp_path):
    tweets = [s.x_tweet(1), s.x_tweet(2, created_at="0001-01-01"), s.x_tweet(3, author_id=["x"]), s.x_tweet(4)]
    block = read(save(tmp_path, json.dumps({"data": tweets, "includes": {}})))
    assert (ids_of(block), len(block.rejected)) == (["1", "4"], 2)


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress, zstandard.compress, tarred])
def test_a_cut_off_file_is_read_up_to_the_damage(tmp_path, compress):
    noise = random.Random(0)
    whole = compress(s.json_lines(s.tweet(n, text=noise.randbytes(200).hex()) for n in range(1000)).encode())
    block = read(save(tmp_path, whole[: len(whole) * 3 // 4]))
    assert len(block.posts) > 600
    assert ids_of(block) == list(map(str, range(len(block.posts))))
    assert "cut off" in block.rejected[-1].reason


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("name", "data"), [("README.md", b"x"), ("query", b"flood\n"), ("feed.xml", RSS)], ids=["readme", "query", "feed"]
)
def test_a_cut_archive_is_never_taken_for_a_whole_one(tmp_path, caplog, pack, name, data):
    whole = tarred(LINES, **{name: data, ".hidden": b"x" * 2000, "lost": LINES})
    hidden, lost = whole.index(b".hidden"), whole.index(b"lost\0")
    for cut in (hidden + 1000, lost, lost + 100):  # in a file, between two, and in a header
        caplog.clear()
        block = read(save(tmp_path, pack(whole[:cut])))
        assert ids_of(block)[:30] == IDS
        assert "cut off" in str(block.rejected) + caplog.text
    assert "cut off" not in str(read(save(tmp_path, pack(whole))).rejected)


def noisy_lines(ids):
    noise = random.Random(0)
    return s.json_lines(s.tweet(n, text=noise.randbytes(100).hex()) for n in ids).encode()


@pytest.mark.parametrize("count", [5, 4000])
@pytest.mark.parametrize("lost_bytes", [0, 77])
def test_a_gzip_file_that_was_appended_to_after_a_crash_gives_both_parts(tmp_path, count, lost_bytes):
    writer = zlib.compressobj(wbits=31)
    crashed = writer.compress(noisy_lines(range(count))) + writer.flush(zlib.Z_SYNC_FLUSH)
    crashed = crashed[: len(crashed) - lost_bytes]
    saved = zlib.decompressobj(31).decompress(crashed).count(b"\n")
    block = read(save(tmp_path, crashed + gzip.compress(noisy_lines(range(count, 2 * count)))))
    assert ids_of(block) == [str(n) for n in (*range(saved), *range(count, 2 * count))]
    assert ["appended to" in record.reason for record in block.rejected] == [True]


def test_gzip_files_within_a_gzip_file_are_no_break(tmp_path):
    inner = b"".join(gzip.compress(noisy_lines(range(n, n + 100))) for n in range(0, 4000, 100))
    block = read(save(tmp_path, gzip.compress(tarred(inner), compresslevel=0) + bytes(20)))
    assert (len(block.posts), block.rejected) == (4000, [])


def test_text_after_an_unclosed_gzip_member_costs_nothing_before_it(tmp_path):
    writer = zlib.compressobj(wbits=31)
    block = read(save(tmp_path, writer.compress(LINES) + writer.flush(zlib.Z_SYNC_FLUSH) + b"\x07oops"))
    assert (ids_of(block), len(block.rejected)) == (IDS, 1)


def test_tweets_read_many_at_a_time_are_as_those_read_one_by_one(tmp_path):
    def user(n, followers):
        return {"id": n, "screen_name": f"u{n}", "followers_count": followers}

    records = [s.tweet(n, user=user(n % 3, n), created_at=f"Fri Mar 01 12:00:{n % 7:02} +0000 2024") for n in range(40)]
    records[3] |= {"retweeted_status": s.tweet(90, user=user(8, 1), entities={"hashtags": [{"text": "a"}]})}
    records[9] |= {"text": "half \ud83d"}
    records[10] |= {"entities": {"urls": {}}, "quoted_status": s.tweet(91)}
    records[20:23] = [{"delete": {"status": {"id": 1}}}, {"statuses": records[21:23]}, s.tweet(5, user=None)]
    items = [item for record in records for item in read_items(json.dumps(record).encode())]
    block = read(save(tmp_path, s.json_lines(records)))
    assert s.posts_of(block) == [item for item in items if isinstance(item, Post)]
    assert (len(block.posts), len(block.deletions), len(block.rejected)) == (39, 1, 1)
    one_by_one = latest_profiles(profile_table([item for item in items if isinstance(item, Profile)]))
    assert block.profiles.sort_by("account") == one_by_one.sort_by("account")
    assert len(one_by_one) == 4


def test_half_a_row_of_an_unclosed_csv_is_not_a_post(tmp_path):
    unclosed = gzip.compress(f"user,time,text\nann,{s.ISO},whole\nann,{s.ISO},ha".encode())[:-8]
    block = read(save(tmp_path, unclosed))
    assert (block.posts["text"].to_pylist(), len(block.rejected)) == (["whole"], 1)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("document", [TWEETS, {"count": 30, "statuses": TWEETS}], ids=["array", "page"])
def test_a_cut_off_document_is_read_up_to_the_damage(tmp_path, document, indent):
    block = read(save(tmp_path, json.dumps(document, indent=indent)[:-30]))
    assert (ids_of(block), [record.reason for record in block.rejected]) == (IDS[:-1], ["the JSON is cut off"])


def test_an_indented_array_is_resumed_after_a_broken_record(tmp_path):
    block = read(save(tmp_path, json.dumps(TWEETS, indent=2).replace('"105"', "oops")))
    assert (ids_of(block), len(block.rejected)) == (IDS[:5] + IDS[6:], 1)


def test_a_page_over_the_record_limit_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(json_text, "MAX_RECORD_BYTES", 1000)
    monkeypatch.setattr(containers, "CHUNK_BYTES", 100)
    block = read(save(tmp_path, json.dumps({"tweets": TWEETS}, indent=1)))
    assert (ids_of(block), block.rejected) == (IDS, [])


# Letters of each length in UTF-8, and all that marks JSON's structure.
AWKWARD = st.text(st.sampled_from('a é洪😀"\\[]{},:\n\0\x1e\ufeff\u2028'))


def split(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("ab\r\n", max_size=20), st.integers(1, 5))
def test_lines_do_not_depend_on_the_chunks(text, size):
    expected = [(len(line), line) for line in text.encode().splitlines(keepends=True)]
    found = containers.line_batches(split(text.encode(), size))
    assert [pair for lengths, lines in found for pair in zip(lengths, lines, strict=True)] == expected


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.dictionaries(AWKWARD, AWKWARD | st.integers() | st.none())), st.integers(1, 9))
def test_values_do_not_depend_on_the_chunks(records, size):
    found = json_text.values(split(json.dumps(records, ensure_ascii=False, indent=1).encode(), size))
    assert [json.loads(raw) for _, raw, _ in found] == records


def in_pieces(path, block_rows):
    planned = pickle.loads(pickle.dumps(pieces.plan([str(path)], ReadOptions(), str(path.parent))))
    assert sum(piece.size for piece in planned) == path.stat().st_size
    blocks = [block for piece in planned for block in read_piece(piece, block_rows)]
    assert max(len(block.posts) for block in blocks) <= block_rows
    return len(planned), Parsed.join(blocks)


@pytest.mark.parametrize("form", ["tweets", "table", "parquet"])
def test_results_do_not_depend_on_the_cut(tmp_path, monkeypatch, form):
    monkeypatch.setattr(containers, "LARGE_BYTES", 0)
    path = tmp_path / "data"
    if form == "parquet":
        posts = [Post(id, "ann", "hi", 0 if id == "120" else s.NOON) for id in IDS]
        pq.write_table(post_table(posts), path, row_group_size=4)
    else:
        records = [{} if id == "120" else (s.tweet if form == "tweets" else s.canonical)(id) for id in IDS]
        save(tmp_path, "\ufeff" + s.json_lines(records).replace("\n", "\r\n"))
    count, whole = in_pieces(path, 1000)
    assert (count, len(whole.posts), len(whole.rejected)) == (1, 29, 1)
    for size in (7, 333):
        monkeypatch.setattr(pieces, "PIECE_BYTES", size)
        monkeypatch.setattr(pieces, "PARQUET_PIECE_BYTES", size)
        count, joined = in_pieces(path, 3)
        assert count > 3
        assert joined == whole


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_every_member_of_a_zip_file_is_read_whatever_its_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "data", "w") as archive:
        for name, tweet in zip(["a", "a", "/b/c"], TWEETS, strict=False):
            archive.writestr(name, json.dumps(tweet))
    assert ids_of(read(tmp_path / "data")) == IDS[:3]


def test_folders_and_globs(tmp_path):
    (tmp_path / "nowhere.json").symlink_to("gone")
    (tmp_path / "day[1]").mkdir()
    save(tmp_path / "day[1]", s.json_lines(TWEETS[:1]), "a.json")
    for name, data in {"_b.json": json.dumps(TWEETS[1]), "_SUCCESS": "", "README.md": "x", "c.json": ""}.items():
        save(tmp_path, data, name)
    assert ids_of(read(tmp_path)) == ids_of(read(tmp_path / "**" / "*.json")) == ["101", "100"]
    assert ids_of(read(tmp_path / "day[1]" / "a.json")) == ["100"]
    with pytest.raises(EarshotError, match="no such file"):
        read(tmp_path / "*.csv")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n\n", "is empty"),
        (b"[]", "no posts"),
        (b"user,time,text\n", "no posts"),
        (b"user,time,text\nann,soon,hi\n", "line 2: 'soon' is not a date"),
        (b'{"delete": {"status": {"id": 1}}}\n', "only 1 deletion"),
        (b'{"errors": [{"message": "Rate limit exceeded"}]}', "columns are: errors"),
        (b"PAR1" + bytes(50), "cut off"),
        (gzip.compress(LINES)[:12], "cut off"),
        (zipped(posts=LINES)[:-30], "cut off"),
        (zipped(**{"[Content_Types].xml": "x"}), "Save it as CSV"),
        (zipped(a=zipped(b=zipped(c=LINES))), "nested too deeply"),
        (bytes(range(1, 256)), "binary"),
        (zipped(**{"data/account.js": "x", "assets/a.js": "x"}), "personal archive from X"),
        (b'window.YTD.tweets.part0 = [\n{"tweet": {}}\n]', "personal archive from X"),
        (b'{"@context": "a", "id": "outbox.json", "orderedItems": [{"type": "Create"}]}', "outbox"),
        (b'{"item_id": "1", "source_platform": "tiktok.com", "data": {"desc": "hi"}}\n', "Zeeschuimer"),
        (gzip.compress(b"X\n\0\0\0\3" + bytes(40)), r"\.rds"),
        (pickle.dumps(TWEETS), "pickle"),
        (b"SQLite format 3\0" + bytes(40), "SQLite"),
        (b'{"text": ' + b"[" * 500 + b"]" * 500 + b"}", "nested"),
        (zstandard.compress(b"a" * 2**20) * 200, "expands"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_without_posts_names_the_cause(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr(problems, "FREE_EXPANSION_BYTES", 2**19)
    with pytest.raises(EarshotError, match=cause):
        read(save(tmp_path, data))


def test_an_oversized_line_costs_only_itself(tmp_path):
    block = read(save(tmp_path, LINES + b"x" * (MAX_RECORD_BYTES + 3 * 2**20) + b"\n" + LINES))
    assert ids_of(block) == IDS * 2
    assert ["limit" in record.reason and len(record.record) < 20_000 for record in block.rejected] == [True]


def test_random_damage_never_escapes_as_another_error(tmp_path):
    rows = [s.canonical(id) for id in IDS[:5]]
    pq.write_table(post_table([Post(id, "ann", "hi", s.NOON) for id in IDS]), tmp_path / "table", row_group_size=9)
    originals = [LINES[:900], json.dumps(rows, indent=1).encode(), s.delimited(rows).encode(), zipped(a=LINES)]
    originals += [(tmp_path / "table").read_bytes(), tarred(LINES)[:2000], *(pack(LINES) for pack in COMPRESSORS)]
    noise, survived = random.Random(1), 0
    for original in originals * 30:
        data = bytearray(original)
        for _ in range(noise.randint(1, 3)):
            at = noise.randrange(len(data))
            data[at : at + noise.randint(0, 2)] = bytes(noise.choices(b'\0\xff\n",{[\\9e', k=noise.randint(0, 2)))
        try:
            read(save(tmp_path, bytes(data))).posts.validate(full=True)
        except EarshotError:
            continue
        survived += 1
    assert survived > 75

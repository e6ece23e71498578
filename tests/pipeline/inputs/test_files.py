import gzip
import json
import shutil

import pytest

from pipeline.config.settings import ReadOptions
from pipeline.inputs import inspection
from policy_state.errors import EarshotError
from tests.bucket import PREFIX, Bucket
from tests.support import earshot, real_data
from tests.transforms.parse import samples as s
from tests.transforms.parse import test_platforms as whole

EARLIER = "Fri Mar 01 11:00:00 +0000 2024"
RECORDS = [
    s.tweet(1, text="later copy"),
    s.tweet(2, user={"id": 20}, retweeted_status=s.tweet(1)),
    {"limit": {"track": 4}},
    s.tweet(1, text="earlier copy", created_at=EARLIER),
    {"delete": {"status": {"id": 2}}},
    {"\x1b[31m": 1},
]


@pytest.fixture
def stream(tmp_path):
    return s.save(tmp_path, s.json_lines(RECORDS) + "\r\n", "stream.jsonl")


def test_inspect_accounts_for_every_record_of_standard_input(tmp_path, stream):
    with s.save(tmp_path, gzip.compress(stream.read_bytes())).open("rb") as piped:
        report = json.loads(earshot("inspect", "-", "--json", stdin=piped).stdout)
    expected = {"format": "twitter-v1", "posts": 2, "accounts": 2, "duplicates": 1, "rejected": 1}
    expected |= {"first": "2024-03-01T11:00:00Z", "last": "2024-03-01T12:00:00Z"}
    expected |= {"deletions": 1, "deleted_posts": 1, "losses": 1, "skipped": 1}
    assert {key: report[key] for key in expected} == expected
    assert report["first_rejected"][0]["place"] == "standard input, line 6"


def test_inspect_shows_the_columns_taken_and_obeys_no_escape(tmp_path):
    path = s.save(tmp_path, "Who\x1b[2J,Sent,text\nAnn,01/03/2024 13:00,hi\n")
    assert "--columns author=NAME,time=NAME" in earshot("inspect", path, expect=2).stderr
    flags = ["--columns", "author=Who2J,time=Sent", "--date-order", "dmy", "--timezone", "Europe/Paris"]
    shown = earshot("inspect", path, *flags).stdout
    assert "2024-03-01 12:00:00 UTC" in shown
    assert r"author=Who\x1b[2J, text=text, time=Sent" in shown


@pytest.mark.parametrize("name", ["posts.parquet", "posts.jsonl"])
def test_convert_keeps_the_earliest_copy(tmp_path, stream, name):
    out = tmp_path / "new" / name
    assert "Wrote 2 posts" in earshot("convert", stream, "--out", out).stdout
    assert s.posts_of(s.read(out)) == s.posts_of(s.read(stream))[1:]
    assert [path.name for path in out.parent.iterdir()] == [name]


def test_convert_replaces_a_file_only_when_asked_and_only_when_done(tmp_path, stream):
    out, bad = s.save(tmp_path, "precious", "posts.parquet"), s.save(tmp_path, "user,time,text\n", "bad.csv")
    with pytest.raises(EarshotError, match="--overwrite"):
        inspection.convert([str(stream)], ReadOptions(), str(out))
    with pytest.raises(EarshotError, match=r"bad\.csv holds no posts"):
        inspection.convert([str(stream), str(bad)], ReadOptions(), str(out), overwrite=True)
    with pytest.raises(EarshotError, match=r"\.parquet or \.jsonl"):
        inspection.convert([str(stream)], ReadOptions(), str(tmp_path / "posts.xlsx"))
    assert out.read_text() == "precious"
    assert len(list(tmp_path.iterdir())) == 3
    inspection.convert([str(stream)], ReadOptions(), str(out), overwrite=True, drop_deleted=True)
    assert s.ids_of(s.read(out)) == ["1"]


def test_a_file_of_deletions_applies_to_the_posts_of_other_files(tmp_path):
    results = s.save(tmp_path, s.json_lines([{"id": "1", "action": "delete", "reason": "deleted"}]), "results")
    posts, out = s.save(tmp_path, s.json_lines([s.tweet(1), s.tweet(2)])), tmp_path / "posts.jsonl"
    report = inspection.convert([str(results), str(posts)], ReadOptions(), str(out), drop_deleted=True)
    assert (report.deleted_posts, s.ids_of(s.read(out))) == (1, ["2"])
    assert len(s.read(results, posts).deletions) == 1
    with pytest.raises(EarshotError, match="only 1 deletion"):
        inspection.inspect([str(results)], ReadOptions())


def test_a_deleted_text_does_not_live_on_in_its_reposts(tmp_path):
    records = [s.tweet(1), s.tweet(2, retweeted_status=s.tweet(1)), s.tweet(3), {"delete": {"status": {"id": 1}}}]
    path, out = s.save(tmp_path, s.json_lines(records)), tmp_path / "posts.jsonl"
    assert inspection.convert([str(path)], ReadOptions(), str(out), drop_deleted=True).deleted_posts == 2
    assert s.ids_of(s.read(out)) == ["3"]


@pytest.mark.parametrize("name", ["posts.parquet", "posts.jsonl"])
def test_convert_to_a_url_leaves_the_whole_file_or_nothing(tmp_path, stream, name, monkeypatch):
    monkeypatch.setattr(Bucket, "objects", {})
    url, bad = f"{PREFIX}study/{name}", s.save(tmp_path, "user,time,text\n", "bad.csv")
    with pytest.raises(EarshotError, match="holds no posts"):
        inspection.convert([str(stream), str(bad)], ReadOptions(), url)
    assert Bucket.objects == {}
    inspection.convert([str(stream)], ReadOptions(), url)
    assert list(Bucket.objects) == [url]
    assert inspection.inspect([url], ReadOptions()).posts == 2


def test_a_real_stream_given_twice_is_counted_once():
    path = str(real_data("streams/uk-election.jsonl.zst"))
    report = inspection.inspect([path, path], ReadOptions())
    assert (report.posts, report.accounts, report.duplicates, report.rejected) == (19_988, 11_724, 20_012, 0)


def test_a_run_reads_back_as_its_posts(tmp_path):
    source, run = s.save(tmp_path, s.json_lines([whole.TWEET, whole.TWEET | {"id_str": "7"}])), tmp_path / "run"
    seeds = s.save(tmp_path, "10", "seeds")
    earshot("replay", source, "--keywords", "title", "--seeds", seeds, "--out", run)
    copied = shutil.copytree(run / "posts", tmp_path / "copied")
    for path in (run, run / "posts", copied):
        assert s.posts_of(s.read(path)) == [whole.WHOLE, whole.WHOLE._replace(id="7")]

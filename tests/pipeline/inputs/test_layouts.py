"""Tables as the field's tools write them, and what is done when a table's columns leave a doubt."""

import io
import json

import pandas as pd
import pyarrow as pa
import pytest

from pipeline.config.settings import ReadOptions
from pipeline.inputs import inspection
from pipeline.inputs.roles import RecordReader
from policy_state.errors import EarshotError
from tests.transforms.parse import samples as s
from tests.transforms.parse import test_platforms as whole
from tests.transforms.parse.samples import ANN, BEN, ISO, NOON, posts_of, read, save
from transforms.parse.problems import Unusable
from transforms.parse.records import parse_record
from transforms.posts import Deletion, Parsed, Post

SECOND = NOON // 10**6
ANNS, BENS = (f"at://{did}/app.bsky.feed.post/k" for did in (ANN, BEN))
LONG = "The water came over the towpath before dawn " * 4
CUT = f"RT @ann: {LONG}"[:139] + "…"


def converted(path, **options):
    return posts_of(Parsed(pa.concat_tables(inspection.distinct_posts([str(path)], ReadOptions(**options)))))


def table(tmp_path, content):
    return save(tmp_path, content.replace("NOON", ISO).replace("UNIX", str(SECOND)))


# A table of each tool, and some of what its last row must give.
TOOLS = [
    (
        "academictwitteR",
        "tweet_id,author_id,created_at,text,sourcetweet_type,sourcetweet_id,sourcetweet_text,sourcetweet_author_id\n"
        "5,20,NOON,RT @ann: cu…,retweeted,1,whole,10",
        {"kind": "repost", "target": "10", "original": "1", "text": "whole"},
    ),
    (
        "academictwitteR",
        "tweet_id,author_id,created_at,text,sourcetweet_type,sourcetweet_id,sourcetweet_text,sourcetweet_author_id\n"
        "5,20,NOON,look,quoted,1,whole,10",
        {"kind": "post", "text": "look", "quoted": "1", "attached": "whole"},
    ),
    (
        "rtweet",
        "user_id,status_id,created_at,text,reply_to_status_id,reply_to_user_id,hashtags,lang\n"
        "x20,x5,NOON,no,x1,x10,flood weir,en",
        {"id": "5", "author": "20", "target": "10", "parent": "1", "hashtags": ["flood", "weir"], "language": "en"},
    ),
    (
        "atrrr",
        "uri,author_handle,author_name,text,created_at,in_reply_to,in_reply_root,quotes\n"
        f"{ANNS},ann.example.org,Ann,hi,NOON,NA,NA,NA\n{BENS},ben.example.org,Ben,no,NOON,{ANNS},{ANNS},NA",
        {"author": "ben.example.org", "kind": "reply", "target": "ann.example.org", "parent": ANNS, "root": ANNS},
    ),
    (
        "minet (Bluesky)",
        "did,uri,timestamp_utc,local_time,user_did,user_handle,text,card_title,repost_by_user_did,repost_timestamp_utc\n"
        f"k,{ANNS},1600000000,2020-09-13T14:26:40,{ANN},ann.example.org,hi,Title,{BEN},UNIX",
        {"author": BEN, "kind": "repost", "target": ANN, "original": ANNS, "attached": "Title"},
    ),
    (
        "4CAT (Bluesky)",
        "id,thread_id,created_at,author,author_id,body,replied_to_post,replied_to_user,quoted_post\n"
        f"{ANNS},{ANNS},NOON,a.example,{ANN},hi,,,\n"
        f"{BENS},{ANNS},NOON,b.example,{BEN},no,https://bsky.app/profile/a.example/post/k,a.example,DELETED",
        {"kind": "reply", "target": ANN, "parent": ANNS, "quoted": None},
    ),
    (
        "4CAT",
        "id,thread_id,timestamp,unix_timestamp,author,body,urls\n"
        '5,5,2024-03-01 13:00:00,UNIX,Ben,hi,"https://a.example/1,2,https://b.example"',
        {"links": ["https://a.example/1,2", "https://b.example"], "root": None},
    ),
    (
        "TAGS",
        "id_str,from_user,text,created_at,time\n5,Ben,hi,Fri Mar 01 12:00:00 +0000 2024,01/03/2024 13:00:00",
        {"author": "ben"},
    ),
    ("twint", "id,date,time,timezone,username,tweet\n5,2024-03-01,07:00:00,-500,ben,hi", {"text": "hi"}),
    (
        "Scweet",
        "UserScreenName,UserName,Timestamp,Text,Embedded_text,Tweet URL\n"
        'Ben,@ben_2,NOON,"Ben\n@ben_2\n·\nMar 1",hi,https://twitter.com/ben_2/status/5',
        {"id": "5", "author": "ben_2", "text": "hi", "attached": None},
    ),
    (
        "Reddit",
        "id,author,created,created_utc,title,selftext,subreddit,url\na,Ann,1,UNIX,Title,[removed],x,https://a.example",
        {"text": "Title", "kind": "post", "links": ["https://a.example"]},
    ),
    (
        "Reddit",
        json.dumps(
            {
                "kind": "Listing",
                "data": {
                    "children": [
                        {"kind": "t3", "data": {"id": "a", "author": "Ann", "created_utc": SECOND, "selftext": "x"}},
                        {
                            "kind": "t1",
                            "data": {"id": "b", "author": "Ben", "created_utc": SECOND, "body": "no"}
                            | {"parent_id": "t3_a", "link_id": "t3_a"},
                        },
                    ]
                },
            }
        ),
        {"text": "no", "kind": "reply", "target": "ann", "parent": "a", "root": "a"},
    ),
    (
        "Telegram Desktop",
        json.dumps(
            {
                "name": "Chat",
                "id": 7,
                "messages": [
                    {
                        "id": n,
                        "date": "2024-03-01T15:00:00",
                        "date_unixtime": "UNIX",
                        "from": "A B",
                        "from_id": f"user{n}",
                    }
                    | more
                    for n, more in [
                        (1, {"text": "hi"}),
                        (2, {"text": ["see ", {"type": "hashtag", "text": "#weir"}], "reply_to_message_id": 1}),
                    ]
                ],
            }
        ),
        {"author": "user2", "text": "see #weir", "hashtags": ["weir"], "target": "user1"},
    ),
    (None, f"uri,author,text,created_at,reply_to\n{BENS},{BEN},no,NOON,{ANNS}", {"target": ANN, "parent": ANNS}),
    (None, "id,user,text,date,reply_to\n1,ann,hi,NOON,\n2,ben,no,NOON,1", {"target": "ann", "parent": "1"}),
    (None, "id,user,title,body,date\n5,ann,Title,More,NOON", {"text": "Title\nMore"}),
    (None, 'id,acct,content,date\n5,ann,"<p>a &amp; <a href=""x"">#b</a></p>",NOON', {"text": "a & #b"}),
    (None, "id,author_name,twitter_handle,text,date\n5,Ann,ann_1,hi,NOON", {"author": "ann_1"}),
    (None, "id,username,author,text,date\n5,Ann Ash,ann_1,hi,NOON", {"author": "ann_1"}),
    (None, "id,user,text,time,timestamp\n5,ann,hi,2024-03-01 17:30:00,UNIX", {}),
    (None, "id,user,text,date,time_zone\n5,ann,hi,2024-03-01 21:00,Asia/Tokyo", {}),
    (None, "id,user,text,date,utc_offset\n5,ann,hi,2024-03-01 08:30,-03:30", {}),
    (None, "id,user,text,date,hashtags\n5,ann,hi,NOON,['a' 'b']", {"hashtags": ["a", "b"]}),
    (None, f"id,user,text,date,retweeted_id\n1,ann,{LONG},NOON,\n2,ben,{CUT},NOON,1", {"text": LONG, "target": "ann"}),
    (None, "id,user,text,date,quoted_id\n1,ann,hi,NOON,\n2,ben,look,NOON,1", {"attached": "hi"}),
]


@pytest.mark.parametrize(("tool", "content", "expected"), TOOLS, ids=lambda value: str(value)[:40])
def test_a_table_is_read_as_its_tool_means_it(tmp_path, tool, content, expected):
    path = table(tmp_path, content)
    last = converted(path)[-1]._asdict()
    assert {key: last[key] for key in ("time", *expected)} == {"time": NOON, **expected}
    assert inspection.inspect([str(path)], ReadOptions()).files[0].layout == tool


RECORDS = {
    "twitter-v1": [whole.TWEET, s.tweet(5, user={"id_str": "30"}, text="NA", retweeted_status=whole.TWEET)],
    "mastodon": [whole.STATUS, s.status(5, account={"id": "30"}, content="", reblog=whole.STATUS)],
    "bluesky": [{"post": whole.VIEW}, {"post": whole.VIEW, "reason": {"by": {"did": BEN}, "indexedAt": ISO}}],
}


@pytest.mark.parametrize("platform", RECORDS)
@pytest.mark.parametrize("flatten", [pd.DataFrame, pd.json_normalize])
def test_flattened_records_give_what_the_records_would(tmp_path, platform, flatten):
    path = save(tmp_path, flatten(RECORDS[platform]).to_csv())
    assert posts_of(read(path)) == parse_record(json.dumps(RECORDS[platform]).encode())
    assert inspection.inspect([str(path)], ReadOptions()).files[0].layout == f"flattened {platform}"


def test_a_cell_of_python_is_read_and_never_run(tmp_path):
    account = f"{{'id': 10, 'created_at': datetime.datetime(2020, 1, 1), 'x': open('{tmp_path}/ran', 'w')}}"
    assert posts_of(read(table(tmp_path, f'id,created_at,content,account\n1,NOON,hi,"{account}"')))[0].author == "10"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "role", "first", "second"),
    [
        ("user,date,text,content\nann,NOON,Ann Ash on Friday,the water rose", "text", "text", "content"),
        ("username,author,date,text\nann,ben,NOON,hi", "author", "username", "author"),
        ("author_id,user_id,date,text\n10,20,NOON,hi", "author_id", "author_id", "user_id"),
        ("user,created_at,timestamp,text\nann,NOON,1709380000,hi", "time", "created_at", "timestamp"),
        ("user,timestamp,date,text\nann,UNIX,2024-03-01 09:07:00,hi", "time", "timestamp", "date"),
    ],
)
def test_two_columns_that_disagree_are_both_named(tmp_path, content, role, first, second):
    path = table(tmp_path, content)
    with pytest.raises(EarshotError, match=f"--columns {role}={first} or --columns {role}={second}"):
        read(path)
    assert len(read(path, columns={role: second}).posts) == 1


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ("user,date,text\nann,NOON,hi\nann,soon,hi\nann,later,hi", "Most of it cannot be read: 2 of 3"),
        ("user,date,text\nann,NOON,\nben,NOON,", "2 of 2 posts have an empty text"),
        ("user,date,text\nann,NOON,b'caf\\xc3\\xa9'", "escapes"),
        ("user,date,text\nann,NOON,caf<U+00E9>", "escapes"),
        (f"user,date,text\nben,NOON,{CUT}", "1 of 1 texts were cut"),
        ("name,date,text\nAnn Ash,NOON,hi", "display names"),
        ("user,date,timezone,text\nann,2024-03-01 12:00,Eastern,hi", "time zone ('Eastern')"),
    ],
)
def test_a_file_that_was_read_badly_is_warned_of(tmp_path, caplog, rows, warning):
    report = inspection.inspect([str(table(tmp_path, rows))], ReadOptions())
    assert [warning in note for note in report.files[0].notes] == [True]
    assert warning in caplog.text
    assert report.cut_texts == ("cut" in warning)


def test_a_table_gives_its_authors_latest_profile(tmp_path):
    rows = "user_id,screen_name,user_name,user_followers,date,text\n10,Ann,A,9,NOON,b\n10,Old,O,3,2020-01-01,a"
    [profile] = read(table(tmp_path, rows)).profiles.select(["account", "handle", "name", "followers"]).to_pylist()
    assert profile == {"account": "10", "handle": "ann", "name": "A", "followers": 9}


def test_a_workbook_gives_its_sheets_of_posts(tmp_path, caplog):
    posts = pd.DataFrame({"id": [1205247203268341761, 1305247203268341762], "user_id": [10, 20]})
    with pd.ExcelWriter(buffer := io.BytesIO()) as book:
        pd.DataFrame({"About": ["notes"]}).to_excel(book, sheet_name="Readme")
        posts.assign(date=pd.Timestamp("2024-03-01 12:00"), text=["a\nb", "c"]).to_excel(book, startrow=2)
    found = posts_of(read(save(tmp_path, buffer.getvalue())))
    assert [post[1:4] for post in found] == [("10", "a\nb", NOON), ("20", "c", NOON)]
    assert "were rounded" in caplog.text
    assert "Passing over the sheet" in caplog.text


def test_objects_one_at_a_time_are_read_as_a_file_of_them_is(tmp_path):
    columns = {"author": "by.name", "text": "said", "replied": "to.name"}
    records = [
        {"post_id": 1, "by": {"name": "@Ann"}, "said": "hi", "created_at": ISO, "to": None, "lang": "en"},
        {"post_id": 2, "by": {"name": "Ben"}, "said": "no", "created_at": SECOND, "to": {"name": "Ann"}},
    ]
    reader = RecordReader(columns)
    found = [item for record in records for item in reader(json.dumps(record).encode())]
    assert found == posts_of(read(save(tmp_path, s.json_lines(records)), columns=columns))
    assert found[1] == Post("2", "ben", "no", NOON, "reply", "ann")
    assert reader(b'{"id": 3, "by": {"name": "cy"}, "said": "x"}', time=NOON) == [Post("3", "cy", "x", NOON)]
    assert reader(b'{"deleted": {"id": "1"}}') == [Deletion("1", None)]
    assert reader(json.dumps(s.tweet()).encode()) == [Post("1", "10", "hi", NOON)]
    for raw, reason in [(b'{"said": "x", "date": "2024-03-01"}', "no author"), (b"{oops", "not valid JSON")]:
        with pytest.raises(Unusable, match=reason):
            reader(raw)


def test_objects_with_usual_names_need_no_columns():
    raw = json.dumps({"tweet_id": 1, "user_id": 10, "text": "hi", "created_at": ISO}).encode()
    assert RecordReader({})(raw) == [Post("1", "10", "hi", NOON)]
    with pytest.raises(Unusable, match="no column for author"):
        RecordReader({})(b'{"text": "hi", "date": "2024-03-01"}')
    with pytest.raises(EarshotError, match="left of ="):
        RecordReader({"writer": "by"})

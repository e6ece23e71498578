import csv
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from policy_state.errors import EarshotError
from tests.transforms.parse import samples as s
from tests.transforms.parse.samples import ISO, NOON, ids_of, posts_of, read, save
from transforms.parse.times import EARLIEST, END
from transforms.posts import KINDS, Post, post_table

BIG = 1_205_247_203_268_341_761
POSTS = [
    Post(str(BIG), "ann", 'café; "so",\nit\tgoes \\o/', NOON),
    Post(str(BIG + 1), "ben", "RT @ann: café", NOON + 10**6, "repost", "ann", str(BIG)),
    Post(str(BIG + 2), "cy", "@ann why", NOON + 20 * 86_400 * 10**6, "reply", "ann"),
]
FRAME = post_table(POSTS).to_pandas()
CSV = FRAME.to_csv(index=False)


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        FRAME.to_csv(),
        FRAME.to_csv(index=False, sep=";", lineterminator="\r\n").encode("utf-8-sig"),
        FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
        FRAME.to_csv(index=False, sep="|", quoting=csv.QUOTE_ALL, lineterminator="\r"),
        FRAME.to_csv(index=False, na_rep="NA", date_format="%m/%d/%Y %I:%M:%S %p"),
        FRAME.to_csv(index=False, date_format="%d.%m.%y %H:%M:%S"),
        FRAME.rename(columns=lambda name: f" {name.upper()} ").to_csv(index=False),
        FRAME.assign(id='="' + FRAME["id"] + '"').to_csv(index=False),
        FRAME.to_csv(quoting=csv.QUOTE_ALL, index_label=False).replace('""so""', r"\"so\""),
        "sep=,\nPosts, by time,,,,\n,,,,,,\n" + CSV + ",,,,,,\n\n",
        FRAME[:1].to_csv(index=False) + FRAME[1:].to_csv(index=False),
        *(FRAME.to_json(orient=orient, date_format="iso") for orient in ("columns", "index", "split", "table")),
        FRAME.to_json(orient="records", date_format="iso", indent=2),
        FRAME.to_json(orient="records", date_format="iso", lines=True).encode("utf-16"),
        FRAME.to_parquet(),
        FRAME.astype({"id": "uint64", "kind": "category"}).to_parquet(use_deprecated_int96_timestamps=True),
        FRAME.assign(time=FRAME["time"].dt.tz_convert("Asia/Tokyo").dt.as_unit("ns")).to_parquet(),
        FRAME.assign(time=FRAME["time"].astype(str)).to_parquet(),
    ],
    ids=lambda content: "",
)
def test_the_same_posts_however_they_were_saved(tmp_path, content):
    block = read(save(tmp_path, content))
    assert (posts_of(block), block.rejected) == (POSTS, [])


NAMES = st.sampled_from(["a0", "e5", "b1", "x1", "nan2", "rt9", "zzz7"])
ANY_POST = st.builds(
    lambda post, kind, target: post._replace(kind=kind, target=None if kind == "post" else target),
    st.builds(
        Post,
        NAMES,
        NAMES,
        st.text(st.sampled_from(',;|\t"\\\n\r {}[]@é😀a\0'), max_size=12),
        st.integers(EARLIEST, END - 1),
        **dict.fromkeys(["original", "parent", "root", "attached_from"], st.none()),
        language=st.none() | st.just("pt-BR"),
        links=st.none() | st.just(["https://a.example/1,2?x=3", "https://b.example"]),
        hashtags=st.none() | st.just(["Flood", "é"]),
        quoted=st.none() | NAMES,
        attached=st.none() | st.just("A card\nand, more"),
    ),
    st.sampled_from(KINDS),
    st.none() | NAMES,
)


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(ANY_POST, min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_posts_survive_every_format(tmp_path, posts, separator):
    rows = [post._asdict() | {"time": s.moment(post.time).isoformat()} for post in posts]
    pq.write_table(post_table(posts), tmp_path / "parquet")
    assert posts_of(read(tmp_path / "parquet")) == posts
    for content in (s.delimited(rows, delimiter=separator), s.json_lines(rows), json.dumps(rows, indent=1)):
        assert posts_of(read(save(tmp_path, content))) == posts


# Each has a post by Ann (id 10), then Ben's (id 20) repost of it and reply to it.
COLLECTORS = {
    "twarc-csv": """id,referenced_tweets.replied_to.id,referenced_tweets.retweeted.id,author_id,in_reply_to_user_id,\
retweeted_user_id,created_at,text,author.id,author.created_at,author.username,author.name,__twarc.version
1,,,10,,,T,hi,10,2009-01-01,Ann,A N,2
2,,1,20,,10,T,hi,20,2009-01-01,Ben,B N,2
3,1,,20,10,,T,no,20,2009-01-01,Ben,B N,2""",
    "twarc json2csv": """id,created_at,user_screen_name,text,tweet_type,in_reply_to_user_id,\
retweet_or_quote_user_id,user_id
1,T,Ann,hi,quote,,30,10
2,T,Ben,hi,retweet,,10,20
3,T,Ben,no,reply,10,,20""",
    "4CAT": """id,thread_id,timestamp,author,author_id,body,is_retweet,retweeted_user,is_reply,replied_user
1,1,T,Ann,10,hi,no,,no,
2,2,T,Ben,20,hi,yes,ANN,no,
3,1,T,Ben,20,no,no,,yes,ann""",
    "TCAT": """id,time,from_user_name,text,to_user_name,in_reply_to_status_id,from_user_id
1,1709294400,Ann,hi,,0,10
2,1709294400,Ben,RT @Ann: hi,,0,20
3,1709294400,Ben,no,Ann,1,20""",
    "rtweet": """"user_id","status_id","created_at","screen_name","text","reply_to_user_id","is_retweet",\
"retweet_user_id"
10,1,T,"Ann","hi",NA,FALSE,NA
20,2,T,"Ben","hi",NA,TRUE,10
20,3,T,"Ben","no",10,FALSE,NA""",
    "pandas": """,id,created_at,author_id,text,in_reply_to_user_id,referenced_tweets,username
0,1,T,10,hi,,,Ann
1,2,T,20,RT @Ann: hi,,"[{'type': 'retweeted', 'id': '1'}]",Ben
2,3,T,20,no,10.0,"[{'type': 'replied_to', 'id': '1'}]",Ben""",
    "twint": """id,created_at,date,time,timezone,user_id,username,name,tweet,reply_to
1,2024-03-01 20:00:00 CST,2024-03-01,20:00:00,+0800,10,ann,A N,hi,[]
2,2024-03-01 20:00:00 CST,2024-03-01,20:00:00,+0800,20,ben,B N,RT @Ann hi,[]
3,2024-03-01 20:00:00 CST,2024-03-01,20:00:00,+0800,20,ben,B N,@Ann.No,[]""",
    "snscrape": s.json_lines(
        {"id": n, "date": ISO, "rawContent": "hi", "user": {"id": user, "username": f"u{user}"}} | rest
        for n, user, rest in [
            (1, 10, {"retweetedTweet": None, "inReplyToUser": None}),
            (2, 20, {"retweetedTweet": {"id": 1, "user": {"id": 10}}}),
            (3, 20, {"inReplyToUser": {"id": 10}}),
        ]
    ),
}


@pytest.mark.parametrize("collector", COLLECTORS)
def test_collectors_exports_need_no_options(tmp_path, collector):
    content = COLLECTORS[collector].replace(",T,", f",{ISO},")
    found = [(p.id, p.author, p.time, p.kind, p.target) for p in posts_of(read(save(tmp_path, content)))]
    assert found == [
        ("1", "10", NOON, "post", None),
        ("2", "20", NOON, "repost", "10"),
        ("3", "20", NOON, "reply", "10"),
    ]


def test_twarc_csv_line_breaks_are_restored(tmp_path):
    content = f"id,author_id,created_at,text,__twarc.version\n1,10,{ISO},go\\nvote,2\n"
    assert posts_of(read(save(tmp_path, content)))[0].text == "go\nvote"


def test_nested_parquet_gives_the_fullest_text(tmp_path):
    tweets = [s.tweet(1, extended_tweet=None), s.tweet(2, extended_tweet={"full_text": "in full"})]
    pq.write_table(pa.Table.from_pylist(tweets), tmp_path / "data")
    assert posts_of(read(tmp_path / "data")) == [Post("1", "10", "hi", NOON), Post("2", "10", "in full", NOON)]


def test_a_handle_becomes_the_id_that_any_file_gives_it(tmp_path):
    header = "tweet_id,user_id,screen_name,time,text\n"
    first = save(tmp_path, f"{header}5,20,Ben,{ISO},RT @ANN: hi\n6,20,Ben,{ISO},@Stranger hi\n", "a")
    second = save(tmp_path, f"{header}7,10,Ann,{ISO},hi\n", "b")
    assert [post.target for post in posts_of(read(first, second))] == ["10", "stranger", None]


def test_target_ids_are_not_used_beside_author_handles(tmp_path):
    content = f"id,screenName,created,text,replyToUID\n5,Ben,{ISO},@Ann no,10\n"
    assert posts_of(read(save(tmp_path, content))) == [Post("5", "ben", "@Ann no", NOON, "reply", "ann")]


def test_usual_names_that_hold_something_else_are_passed_over(tmp_path):
    content = f"target,id,date,user,text,type,retweet\n0,5,{ISO},ann,a,photo,1\n4,6,{ISO},ben,b,video,12\n"
    assert [post.kind for post in posts_of(read(save(tmp_path, content)))] == ["post", "post"]


@pytest.mark.parametrize(
    "ids", [["5.70306E+17"] * 4, ["5,70306E+17"] * 4, [f"57030613367776{n}000" for n in "1123"], ["7"] * 4, [""] * 4]
)
def test_rows_are_never_merged_by_untrustworthy_ids(tmp_path, caplog, ids):
    rows = [{"id": id, "user": "ann", "time": NOON + n, "text": f"t{n}"} for n, id in enumerate(ids)]
    found = ids_of(read(save(tmp_path, s.delimited([*rows, rows[0]]))))
    assert (len(found), len(set(found))) == (5, 4)
    assert ("told apart" in caplog.text) == bool(ids[0])


def test_row_numbers_of_two_files_do_not_collide(tmp_path):
    paths = [save(tmp_path, f"id,user,time,text\n1,ann,{ISO},{text}\n", text) for text in "ab"]
    assert len(set(ids_of(read(*paths)))) == 2


def test_rounded_accounts_give_way_to_handles_or_stop_the_reading(tmp_path):
    row = {"id": "5", "user_id": "9.06E+17", "time": ISO, "text": "hi"}
    assert posts_of(read(save(tmp_path, s.delimited([row | {"handle": "@Ann"}]))))[0].author == "ann"
    with pytest.raises(EarshotError, match="'user_id' were rounded"):
        read(save(tmp_path, s.delimited([row])))


def dated(tmp_path, *dates):
    return save(tmp_path, s.delimited([{"user": "ann", "text": "hi", "date": date} for date in dates]))


def test_one_late_date_settles_the_order_of_all(tmp_path):
    assert posts_of(read(dated(tmp_path, *["01/03/2024 12:00"] * 2100, "13/03/2024")))[0].time == NOON


def test_an_open_order_is_a_question(tmp_path):
    path = dated(tmp_path, "03/03/2024 9:00", "03/01/2024 13:00")
    with pytest.raises(EarshotError, match=r"line 3.*--date-order dmy or --date-order mdy"):
        read(path)
    assert posts_of(read(path, date_order="mdy", timezone="Europe/Paris"))[1].time == NOON
    with pytest.raises(EarshotError, match="not all in one order"):
        read(dated(tmp_path, "13/03/2024", "03/13/2024"))


def test_unknown_columns_are_mapped_by_the_user(tmp_path):
    path = save(tmp_path, f"Wer;Wann;Was\nAnn;{ISO};hi\n")
    with pytest.raises(EarshotError, match=r"Wer, Wann, Was.*--columns author=NAME,text=NAME,time=NAME"):
        read(path)
    columns = {"author": "wer", "time": "Wann", "text": "Was"}
    assert posts_of(read(path, columns=columns))[0][1:4] == ("ann", "hi", NOON)
    for options, message in [
        ({"columns": columns | {"text": "Wie"}}, "no column 'Wie'"),
        ({"columns": {"Wer": "author"}}, "left of ="),
        ({"timezone": "Mars"}, "--timezone"),
        ({"encoding": "rot13"}, "--encoding"),
    ]:
        with pytest.raises(EarshotError, match=message):
            read(path, **options)


def test_another_encoding_is_asked_for(tmp_path):
    path = save(tmp_path, CSV.encode("cp1252"))
    with pytest.raises(EarshotError, match=r"line 2.*--encoding cp1252"):
        read(path)
    assert posts_of(read(path, encoding="cp1252")) == POSTS


def test_a_broken_row_costs_only_itself(tmp_path):
    rows = ["5,ann,T,a", '6,ann,T,"never closed', "7,ann,T,b", "8,ann,T,one,too many", '9,ann,T,"c"', "10,an"]
    block = read(save(tmp_path, "\n".join(["id,user,time,text", *rows]).replace("T", ISO)))
    assert ids_of(block) == ["5", "7", "9"]
    assert [record.place.rpartition(" ")[2] for record in block.rejected] == ["3", "5", "7"]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r\r\n"])
def test_an_unquoted_carriage_return_stays_in_its_text(tmp_path, ending):
    content = ending.join(["user,text,time", f"ann,a\rb\r,{ISO}", f"ann,c,{ISO}", ""])
    block = read(save(tmp_path, content))
    assert (block.posts["text"].to_pylist(), block.rejected) == (["a\rb\r", "c"], [])


def test_quotes_mean_nothing_in_a_plain_tsv(tmp_path):
    texts = ['"Go" she said', '"open', "b"]
    content = "user\ttime\ttext\n" + "".join(f"ann\t{ISO}\t{text}\n" for text in texts)
    assert [post.text for post in posts_of(read(save(tmp_path, content)))] == texts


def test_bad_parquet_rows_are_rejected_one_by_one(tmp_path):
    second = NOON // 10**6
    table = {
        "id": ["1", "2", "3", "4", " 5", "6", "7", "8"],
        "author": ["a", None, "a", "a", "a", "a", "a", "a"],
        "text": [None, *"bcdefgh"],
        "time": pa.array([second, second, -(10**12), second, second, None, 10**15, second], pa.timestamp("s")),
        "kind": ["post", "post", "post", "like", "Retweet", "post", "post", "post"],
    }
    pq.write_table(pa.table(table), tmp_path / "data")
    block = read(tmp_path / "data")
    assert posts_of(block) == [Post("1", "a", "", NOON), Post("5", "a", "e", NOON, "repost"), Post("8", "a", "h", NOON)]
    expected = {2: "no author", 3: "outside", 4: "'like'", 6: "no time", 7: "outside"}
    for record, (row, reason) in zip(block.rejected, expected.items(), strict=True):
        assert record.place.endswith(f"row {row}")
        assert reason in record.reason


def test_parquet_with_stray_bytes_or_local_times(tmp_path):
    texts = pa.array(["é".encode(), b"\xff", b""])
    for column in (texts, texts.view(pa.string())):
        pq.write_table(post_table(POSTS).set_column(2, "text", column), tmp_path / "data")
        block = read(tmp_path / "data")
        assert block.posts["text"].to_pylist() == ["é", ""]
        assert [record.reason for record in block.rejected] == ["the text is not UTF-8"]
    local = FRAME.assign(time=FRAME["time"].dt.tz_localize(None) + pd.Timedelta(hours=9))
    assert posts_of(read(save(tmp_path, local.to_parquet()), timezone="Asia/Tokyo")) == POSTS

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.transforms.parse import samples as s
from tests.transforms.parse import test_platforms as whole
from tests.transforms.parse.samples import ANN, BEN, NOON
from transforms.parse.platforms.canonical import as_record, read_plain, read_post
from transforms.parse.problems import Unusable
from transforms.parse.records import BlockBuilder, parse_record
from transforms.posts import Deletion, Loss, Post, post_table

BENS = f"at://{BEN}/app.bsky.feed.post/b"
RETWEETED = [{"type": "retweeted", "id": "2"}]
LONG = s.x_tweet(2, author_id="20", text="cut…", note_tweet={"text": "in full"})
REPOST = Post("1", "10", "in full", NOON, "repost", "20", "2")
REPLY = Post("1", "10", "hi", NOON, "reply", "20")
PLAIN = Post("1", "10", "hi", NOON)

CASES = [
    (s.tweet(), [PLAIN]),
    (s.tweet(extended_tweet={"full_text": "in full"}), [PLAIN._replace(text="in full")]),
    (s.tweet(in_reply_to_user_id=20), [REPLY]),
    (s.tweet(quoted_status=s.tweet(2)), [PLAIN._replace(quoted="2", attached="hi", attached_from=["2", "@10"])]),
    (s.tweet(retweeted_status=s.tweet(2, user={"id": 20}, full_text="in full")), [REPOST]),
    (s.tweet(id_str=None) | {"id": 2**63 + 1}, [PLAIN._replace(id=str(2**63 + 1))]),
    ({"statuses": [s.tweet()], "search_metadata": {}}, [PLAIN]),
    ({"delete": {"status": {"id": 1, "user_id": 10}}}, [Deletion("1", "10")]),
    ({"scrub_geo": {"user_id": 10}}, []),
    ({"deleted": {"id": 1}}, [Deletion("1", None)]),
    ({"deleted": {"account": "ann"}}, [Deletion(None, "ann")]),
    ({"lost": {"cause": "a limit"}}, [Loss(None, "a limit")]),
    ({"data": s.x_tweet(), "errors": [{"title": "Not Found"}], "matching_rules": []}, [PLAIN]),
    ({"data": [s.x_tweet(referenced_tweets=RETWEETED)], "includes": {"tweets": [LONG]}}, [REPOST]),
    ({"data": s.x_tweet(referenced_posts=RETWEETED), "includes": {"posts": [LONG]}}, [REPOST]),
    (s.x_tweet(referenced_tweets=[{"type": "retweeted", **LONG}]), [REPOST]),
    (
        {
            "data": s.x_tweet(text="RT @Ben: cut…", referenced_tweets=RETWEETED),
            "includes": {"users": [{"id": "20", "username": "ben"}]},
        },
        [REPOST._replace(text="RT @Ben: cut…")],
    ),
    (
        s.x_tweet(referenced_tweets=[{"type": "replied_to", "id": "2"}], in_reply_to_user_id="20"),
        [REPLY._replace(parent="2")],
    ),
    (
        s.x_tweet(referenced_tweets=[{"type": "quoted", **LONG}]),
        [PLAIN._replace(quoted="2", attached="in full", attached_from=["2", "@20"])],
    ),
    ({"id": "1", "action": "delete", "reason": "deleted"}, [Deletion("1", None)]),
    ({"data": {"delete": {"tweet": {"id": "1", "author_id": "10"}}}}, [Deletion("1", "10")]),
    ({"meta": {"result_count": 0}}, []),
    (s.status(content="<p>a &amp;lt; <a>#<b>b</b></a></p><p>c<br>d</p>"), [PLAIN._replace(text="a &lt; #b\nc\nd")]),
    (s.status(in_reply_to_id="2", in_reply_to_account_id=20), [REPLY._replace(parent="2")]),
    (s.status(content="", reblog=s.status(2, account={"id": "20"}, content="in full")), [REPOST]),
    ({"event": "update", "payload": json.dumps(s.status())}, [PLAIN]),
    ({"event": "status.update", "payload": json.dumps(s.status())}, []),
    ({"event": "delete", "payload": "1"}, [Deletion("1", None)]),
    (s.canonical(author="10", kind="repost", target="20", original="2", text="in full"), [REPOST]),
    ({"did": ANN, "time_us": NOON, "account": {"active": False, "status": "deleted"}}, [Deletion(None, ANN)]),
    ({"did": ANN, "time_us": NOON, "account": {"active": False, "status": "deactivated"}}, []),
    ({"$type": "error", "error": "ConsumerTooSlow"}, []),
]


def parse(record):
    return parse_record(json.dumps(record).encode())


@pytest.mark.parametrize(("record", "expected"), CASES)
def test_a_record_gives_what_it_holds(record, expected):
    assert parse(record) == expected


@pytest.mark.parametrize(
    "item", [PLAIN._replace(time=NOON + 1), REPOST, Deletion(BENS, BEN), Deletion(None, BEN), Loss(NOON, "a limit")]
)
def test_what_a_connector_writes_is_read_back_the_same(item):
    assert parse_record(as_record(item)) == [item]


@pytest.mark.parametrize("event", [s.jetstream_v1, s.jetstream_v2])
def test_both_jetstream_protocols_agree(event):
    post, repost = (f"at://{ANN}/app.bsky.feed.{collection}/k" for collection in ("post", "repost"))
    assert parse(event(s.commit(text="hi", createdAt="0001-01-01T00:00:00Z"))) == [Post(post, ANN, "hi", NOON)]
    reply = s.commit(text="hi", reply={"root": {"uri": post}, "parent": {"uri": BENS}})
    assert parse(event(reply)) == [Post(post, ANN, "hi", NOON, "reply", BEN, parent=BENS, root=post)]
    assert parse(event(s.commit("repost", subject={"uri": BENS}))) == [Post(repost, ANN, "", NOON, "repost", BEN, BENS)]
    assert parse(event(s.commit(operation="delete"))) == [Deletion(post, ANN)]
    assert parse(event(s.commit("like", subject="anything"))) == []
    assert parse(event(s.commit(operation="update", text="edited"))) == []


def test_notices_of_withheld_posts_are_losses():
    [limit] = parse({"limit": {"track": 12, "timestamp_ms": str(NOON // 1000)}})
    assert limit.time == NOON
    assert "12 posts" in limit.cause
    for notice in (
        {"errors": [{"title": "operational-disconnect", "disconnect_type": "Operational"}]},
        {"$type": "message", "payload": {"name": "OutdatedCursor"}},
    ):
        assert [type(item) for item in parse(notice)] == [Loss]


def test_json_that_is_nearly_right_is_mended():
    assert parse(s.tweet(text="half \ud83d")) == [PLAIN._replace(text="half \ufffd")]
    assert parse(s.tweet(in_reply_to_user_id=float("nan"))) == [PLAIN]
    assert parse_record(b"\xef\xbb\xbf" + json.dumps(s.tweet()).encode() * 2) == [PLAIN, PLAIN]
    assert parse_record(b"\r\n") == []


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        (json.dumps(s.tweet()).encode()[:-9], "cut off"),
        (b"<html>", "not valid JSON"),
        (b"12", "not a JSON object"),
        (b'{"weather": "fine"}', "weather"),
        (json.dumps(s.tweet()).encode().replace(b"hi", b"\xe9"), "UTF-8"),
        (json.dumps(s.canonical(time="0001-01-01T00:00:00Z")).encode(), "1990 to 2100"),
        (json.dumps(s.jetstream_v1(s.commit()) | {"time_us": 5}).encode(), "1990 to 2100"),
        (json.dumps(s.canonical(kind="like")).encode(), "'like'"),
        (json.dumps({"data": {"id": "1", "text": "hi"}}).encode(), "tweet.fields"),
        (b'{"a":' * 50_000, "nested"),
        (b"[" * 50 + b"]" * 50, "arrays within arrays"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_record_says_why(raw, reason):
    with pytest.raises(Unusable, match=reason):
        parse_record(raw)


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=12),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["id", "uri", "text"]), inner),
    max_leaves=3,
)
SEEDS = [record for record, _ in CASES] + [s.jetstream_v1(s.commit("repost", subject={"uri": BENS}))]
SEEDS += [whole.TWEET, whole.X_PAGE, whole.STATUS, whole.WEB, whole.VIEW, s.jetstream_v1(s.commit(**whole.RECORD))]


def replace_a_part(value, data):
    if not (isinstance(value, dict | list) and value) or data.draw(st.integers(0, 9)) == 9:
        return data.draw(ANY_JSON)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    changed = value.copy()
    changed[key] = replace_a_part(value[key], data)
    return changed


@settings(derandomize=True, max_examples=600, deadline=None, database=None)
@given(st.sampled_from(SEEDS), st.data())
def test_any_change_to_a_record_gives_valid_posts_or_a_reason(record, data):
    try:
        items = parse(replace_a_part(record, data))
    except Unusable as problem:
        reason = str(problem)
    else:
        posts = [item for item in items if isinstance(item, Post)]
        post_table(posts).validate(full=True)
        assert all(post.id and post.author and 1990 <= s.moment(post.time).year <= 2100 for post in posts)
        return
    assert reason.encode()


ODD_TEXTS = st.sampled_from(
    [
        *(
            "7",
            "ann",
            "a-1",
            "@Ann",
            "1-2",
            "7.0",
            "1e+05",
            "1E5",
            "'7'",
            "1,000",
            " ann",
            "ann\n",
            "é",
            "",
            " ",
            "NA",
            "-",
        ),
        *("null", "en", "en,de", "#en", "c(x)", "[1]", "{}", "https://x.com/a/status/5", "at://ann.example/p/1"),
        *(BEN, BENS, "760000000000000000", "character(0)"),
    ]
)
ODD_FIELDS = {
    **dict.fromkeys(Post._fields[5:], ODD_TEXTS | st.none()),
    **dict.fromkeys(["links", "hashtags", "attached_from"], st.lists(ODD_TEXTS, max_size=2)),
    "kind": st.sampled_from(["post", "repost", "reply", "RT"]),
    "id": ODD_TEXTS,
    "author": ODD_TEXTS,
    "text": ODD_TEXTS,
    "time": st.sampled_from(["2024-03-01 12:00", "2024-03-01T12:00:00.1234567+01:00", "1709294400", "soon"]),
}


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.fixed_dictionaries({}, optional=ODD_FIELDS))
def test_the_quick_reader_of_earshots_own_record_agrees_with_the_careful_one(odd):
    for kind in ("post", "repost", "reply"):
        for fields in (odd, *({name: value} for name, value in odd.items())):
            plain = {"id": "7", "author": "ann", "text": "hi", "time": "2024-03-01T12:00:00Z", "kind": kind}
            raw = json.dumps(plain | fields).encode()
            assert (quick := read_plain(raw)) is None or [quick] == read_post(raw)
            assert quick or fields


def test_a_page_keeps_its_good_posts_and_every_record_is_accounted_for():
    page, builder = json.dumps([s.tweet(), {"neither": 1}]).encode(), BlockBuilder()
    builder.read([5, 6, 7, 8], [page, b" ", as_record(Deletion("1", None)), as_record(PLAIN)])
    block = builder.block("line {}".format)
    assert (len(block.posts), builder.origins, block.skipped) == (2, [5, 8], 1)
    assert ([record.place for record in block.rejected], block.deletions) == (["line 5"], [Deletion("1", None)])

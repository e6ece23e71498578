"""What each platform gives beyond the text: links, threads, attached text and profiles."""

import json
from importlib.metadata import EntryPoint

import pytest

from policy_state.errors import EarshotError
from tests.transforms.parse import samples as s
from tests.transforms.parse.samples import ANN, BEN, ISO, NOON
from transforms.parse import records
from transforms.parse.platforms.canonical import as_record
from transforms.parse.problems import Unusable
from transforms.parse.records import parse_record, profiles_in
from transforms.posts import Deletion, Post, Profile, post_table, topic_text

LINK = "https://news.example/a?b=1&c=2"
ANNS, BENS, ROOT = (f"at://{did}/app.bsky.feed.post/{key}" for did, key in [(ANN, "k"), (BEN, "b"), (BEN, "r")])
CONTENT = {"language": "en", "links": [LINK], "hashtags": ["Flood"], "quoted": "3", "attached_from": ["3", "@10"]}
WHOLE = Post("1", "10", "hi", NOON, "reply", "20", parent="2", attached="Title\nSummary\nAlt\nQuoted", **CONTENT)
ANNS_PROFILE = Profile("10", "Ann", "Ann Ash", "Rivers", 7, None, NOON)

USER = {"id_str": "10", "screen_name": "Ann", "name": "Ann Ash", "description": "Rivers", "followers_count": 7}
ENTITIES = {"hashtags": [{"text": "Flood"}], "urls": [{"expanded_url": LINK}]}
LEGACY = s.tweet(
    lang="en",
    in_reply_to_user_id_str="20",
    in_reply_to_status_id_str="2",
    entities=ENTITIES,
    extended_entities={"media": [{"ext_alt_text": "Alt"}]},
)
CARD = {"title": "Title", "description": "Summary"}
TWEET = LEGACY | {
    "user": USER,
    "entities": ENTITIES | {"urls": [{"expanded_url": "https://short.example", "unwound": {"url": LINK, **CARD}}]},
    "quoted_status": s.tweet(3, text="Quoted"),
}
X_PAGE = {
    "data": s.x_tweet(
        lang="en",
        conversation_id="9",
        in_reply_to_user_id="20",
        referenced_tweets=[{"type": "replied_to", "id": "2"}, {"type": "quoted", "id": "3"}],
        entities={"hashtags": [{"tag": "Flood"}], "urls": [{"expanded_url": LINK, **CARD}, {"media_key": "m"}]},
        attachments={"media_keys": ["m"]},
    ),
    "includes": {
        "tweets": [s.x_tweet(3, text="Quoted")],
        "media": [{"media_key": "m", "alt_text": "Alt"}],
        "users": [USER | {"id": "10", "username": "Ann", "public_metrics": {"followers_count": 7}}],
    },
}
STATUS = s.status(
    account={"id": "10", "acct": "Ann", "display_name": "Ann Ash", "note": "<p>Rivers</p>", "followers_count": 7},
    in_reply_to_id="2",
    in_reply_to_account_id="20",
    language="en",
    tags=[{"name": "Flood"}],
    card={"url": LINK, **CARD},
    media_attachments=[{"description": "Alt"}],
    quote={"state": "accepted", "quoted_status": s.status(3, content="<p>Quoted</p>")},
)


def web(id, text, **legacy):
    account = {"rest_id": "10", "core": {"screen_name": "Ann", "name": "Ann Ash"}, "legacy": {"followers_count": 7}}
    account["legacy"]["description"] = "Rivers"
    fields = s.tweet(id, **legacy) | {"full_text": text, "user": None, "text": None}
    return {"rest_id": str(id), "core": {"user_results": {"result": account}}, "legacy": fields}


WEB = web(1, "h…", **{key: value for key, value in LEGACY.items() if key != "text"}) | {
    "note_tweet": {"note_tweet_results": {"result": {"text": "hi"}}},
    "card": {"legacy": {"binding_values": [{"key": k, "value": {"string_value": v}} for k, v in CARD.items()]}},
    "quoted_status_result": {"result": {"__typename": "TweetWithVisibilityResults", "tweet": web(3, "Quoted")}},
}


def parse(record):
    return parse_record(json.dumps(record).encode())


@pytest.mark.parametrize(
    ("record", "post"),
    [
        (TWEET, WHOLE),
        (X_PAGE, WHOLE._replace(root="9")),
        (STATUS, WHOLE),
        (WEB, WHOLE),
        ({"item_id": "1", "source_platform": "twitter.com", "data": WEB}, WHOLE),
    ],
    ids=["twitter", "x", "mastodon", "4cat", "zeeschuimer"],
)
def test_every_platform_gives_the_whole_post_and_its_author(record, post):
    assert parse(record) == [post]
    assert profiles_in(json.dumps(record).encode()) == [ANNS_PROFILE]


@pytest.mark.parametrize(
    "record",
    [
        s.tweet(5, user={"id": 30}, retweeted_status=TWEET),
        s.status(5, account={"id": "30"}, reblog=STATUS),
        web(5, "RT @Ann: h…", user_id_str="30", retweeted_status_result={"result": WEB}),
        {
            "data": s.x_tweet(5, author_id="30", referenced_tweets=[{"type": "retweeted", "id": "1"}]),
            "includes": X_PAGE["includes"] | {"tweets": [X_PAGE["data"], *X_PAGE["includes"]["tweets"]]},
        },
    ],
    ids=["twitter", "mastodon", "web", "x"],
)
def test_a_repost_carries_its_originals_content(record):
    assert parse(record) == [WHOLE._replace(id="5", author="30", kind="repost", target="10", original="1", parent=None)]
    assert ANNS_PROFILE in profiles_in(json.dumps(record).encode())


def test_the_topic_sees_what_is_attached_and_the_links():
    texts = topic_text(post_table([WHOLE, Post("2", "10", "plain", NOON)])).to_pylist()
    assert texts == [f"hi\nTitle\nSummary\nAlt\nQuoted\n{LINK}", "plain"]


@pytest.mark.parametrize("item", [WHOLE._replace(root="9"), ANNS_PROFILE._replace(labels=["bot"]), Profile("10")])
def test_earshots_own_record_holds_all_of_it(item):
    assert parse_record(as_record(item)) == [item]


def test_a_mastodon_status_links_to_neither_its_mentions_nor_its_hashtags():
    anchors = [("https://m.example/@ben", "@<span>ben</span>"), ("https://m.example/tags/a", "#<span>a</span>")]
    content = "".join(
        f'<a href="{to}" rel="x">{shown}</a>' for to, shown in [*anchors, (LINK.replace("&", "&amp;"), "n")]
    )
    assert parse(s.status(content=content))[0].links == [LINK]


@pytest.mark.parametrize(
    "record",
    [
        s.x_tweet(entities={"mentions": {}, "urls": {}}, referenced_tweets={}, in_reply_to_user_id={}, geo={}),
        s.x_tweet(public_metrics={}, entities={"urls": "none"}, lang=5),
        s.tweet(entities=[], retweeted_status={}, in_reply_to_user_id_str={}),
        s.tweet(entities={"hashtags": ["flood"]}, lang=["en"]),
        s.status(reblog={}, tags={}, card=[], quote=True),
    ],
)
def test_an_empty_or_odd_extra_does_not_cost_the_post(record):
    assert parse(record) == [Post("1", "10", "hi", NOON)]


RECORD = {
    "text": "hi",
    "createdAt": ISO,
    "langs": ["en", "cy"],
    "tags": ["weir"],
    "facets": [{"features": [{"tag": "Flood"}, {"did": BEN}, {"uri": "https://b.example"}]}],
    "reply": {"parent": {"uri": BENS}, "root": {"uri": ROOT}},
    "embed": {"record": {"record": {"uri": ROOT}}, "media": {"external": {"uri": LINK, **CARD}}},
}
SKEET = Post(
    ANNS, ANN, "hi", NOON, "reply", BEN, None, "en", ["https://b.example", LINK], ["Flood", "weir"], BENS, ROOT
)
SKEET = SKEET._replace(quoted=ROOT, attached="Title\nSummary\n#weir")
ACTOR = {"did": ANN, "handle": "ann.example.org", "displayName": "Ann", "labels": [{"val": "!no-unauthenticated"}]}
VIEW = {"uri": ANNS, "author": ACTOR, "record": RECORD | {"createdAt": "2020-01-01T00:00:00Z"}, "indexedAt": ISO}
TAPPED = {"did": ANN, "collection": "app.bsky.feed.post", "rkey": "k", "action": "create", "record": RECORD}


@pytest.mark.parametrize(
    "record",
    [
        s.jetstream_v1(s.commit(**RECORD)),
        {"id": 1, "type": "record", "record": TAPPED},
        {"records": [{"uri": ANNS, "cid": "c", "value": RECORD}]},
        {"posts": [VIEW], "cursor": "c", "hitsTotal": 1},
        {"feed": [{"post": VIEW, "reply": {"parent": VIEW}, "reason": {"$type": "app.bsky.feed.defs#reasonPin"}}]},
        {"thread": {"post": VIEW, "parent": {"uri": BENS, "notFound": True}, "replies": []}},
        {"thread": [{"uri": ANNS, "depth": 0, "value": {"post": VIEW}}], "hasOtherReplies": False},
        {"uri": ANNS, "author": ACTOR, "record": RECORD, "indexed_at": ISO, "embed": None, "labels": None},
    ],
    ids=["jetstream", "tap", "listRecords", "search", "feed", "thread", "thread as a list", "the Python SDK"],
)
def test_every_form_of_a_bluesky_post_gives_the_same(record):
    assert parse(record) == [SKEET]


@pytest.mark.parametrize(
    ("embed", "attached"),
    [
        ({"images": [{"alt": "One"}, {"alt": ""}, {"alt": "Two"}]}, "One\nTwo"),
        ({"video": {}, "alt": "Film"}, "Film"),
        ({"record": {"uri": f"at://{BEN}/app.bsky.graph.list/l"}}, None),
    ],
)
def test_bluesky_embeds(embed, attached):
    assert parse(s.jetstream_v1(s.commit(text="hi", embed=embed))) == [Post(ANNS, ANN, "hi", NOON, attached=attached)]


def test_a_bluesky_view_gives_the_quoted_text_and_the_labels():
    view = VIEW | {"embed": {"record": {"record": {"uri": ROOT, "value": {"text": "Quoted"}}}}}
    assert parse(view)[0].attached.endswith("\nQuoted")
    [profile] = profiles_in(json.dumps(view).encode())
    assert profile == Profile(ANN, "ann.example.org", "Ann", None, None, ["!no-unauthenticated"], NOON)


def test_a_repost_in_a_feed_is_the_reposters():
    reason = {"by": {"did": BEN}, "indexedAt": "2024-03-01T12:00:01Z"}
    [repost], [unnamed] = (parse({"post": VIEW, "reason": each}) for each in (reason | {"uri": "at://r"}, reason))
    assert repost[:7] == ("at://r", BEN, "hi", NOON + 10**6, "repost", ANN, ANNS)
    assert unnamed.id != ANNS
    assert unnamed[1:] == repost[1:]


def test_a_thread_gives_its_parents_and_replies():
    def node(key, **more):
        return {"post": VIEW | {"uri": ANNS + key}, **more}

    thread = node("2", parent=node("1"), replies=[node("3", replies=[node("4")]), {"uri": BENS, "blocked": True}])
    assert sorted(post.id for post in parse({"thread": thread})) == [ANNS + key for key in "1234"]


LONG_ID = "1500000000000000001"


@pytest.mark.parametrize(
    ("record", "items"),
    [
        ({"id": 2, "type": "record", "record": TAPPED | {"action": "delete", "record": None}}, [Deletion(ANNS, ANN)]),
        ({"id": 3, "type": "identity", "identity": {"did": ANN, "status": "deleted"}}, [Deletion(None, ANN)]),
        ({"id": 4, "type": "identity", "identity": {"did": ANN, "status": "deactivated"}}, []),
        ({"id": LONG_ID, "action": "delete", "reason": "scrub_geo"}, []),
        ({"id": LONG_ID, "action": "rehydrate", "reason": "tweet_edited"}, []),
        ({"id": LONG_ID, "action": "delete", "reason": "suspended"}, [Deletion(LONG_ID, LONG_ID)]),
        ({"id": "501", "action": "delete", "reason": "deleted", "created_at": ISO}, [Deletion(None, "501")]),
    ],
)
def test_notices_of_tap_and_of_compliance_jobs(record, items):
    assert parse(record) == items


def chirp(record):
    if "chirp" not in record:
        return None
    return [Post(record["chirp"], record["by"], "hi", record.get("at", NOON))]


@pytest.fixture
def install(monkeypatch):
    def install(target):
        monkeypatch.setattr(records, "entry_points", lambda group: [EntryPoint("chirps", target, group)])
        records._installed_parsers.cache_clear()

    yield install
    records._installed_parsers.cache_clear()


def test_another_package_adds_a_parser(tmp_path, install):
    install(f"{__name__}:chirp")
    chirps = [
        {"chirp": "1", "by": "ann"},
        {"chirp": "2"},
        {"chirp": 3, "by": "ann"},
        {"chirp": "4", "by": "a", "at": 1},
    ]
    block = s.read(s.save(tmp_path, s.json_lines(chirps)))
    assert s.posts_of(block) == parse(chirps[0]) == [Post("1", "ann", "hi", NOON)]
    for record, reason in zip(block.rejected, ["'chirps' failed: KeyError", "'chirps' failed", "1990"], strict=True):
        assert reason in record.reason
    assert parse(s.tweet()) == [Post("1", "10", "hi", NOON)]


def test_a_parser_that_cannot_be_loaded_is_named(install):
    install("no_such_package:parse")
    with pytest.raises(EarshotError, match="'chirps'"):
        parse(s.tweet())


def test_a_connectors_word_that_it_could_not_read_a_record():
    with pytest.raises(Unusable, match=r"^no such schema$"):
        parse({"unusable": {"reason": "no such schema", "record": "x"}})

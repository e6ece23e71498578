"""Ordinary files that could be misread in silence, by the kind of mistake."""

import json
import re
from itertools import chain

import pandas as pd
import pyarrow.parquet as pq
import pytest

from pipeline.config.settings import ReadOptions, ReplayOptions, Settings
from pipeline.inputs import inspection
from pipeline.inputs.pilot import read_pilot
from policy_state.errors import EarshotError
from tests.pipeline.inputs.test_layouts import CUT, LONG, SECOND, converted
from tests.support import earshot
from tests.transforms.parse import samples as s
from tests.transforms.parse.samples import ISO, NOON, save


def saved(folder, content, name="data"):
    content = content if isinstance(content, str) else s.json_lines(content)
    return save(folder, content.replace("NOON", ISO).replace("UNIX", str(SECOND)), name)


def relations(path, **options):
    return [(post.author, post.kind, post.target) for post in converted(path, **options)]


def notes(path, **options):
    return [note for file in inspection.inspect([str(path)], ReadOptions(**options)).files for note in file.notes]


def peer(kind, number):
    return {"_": f"Peer{kind.title()}", f"{kind}_id": number}


def message(id, sender, **fields):
    usual = {"_": "Message", "id": id, "peer_id": peer("channel", 9), "date": ISO, "message": f"m{id}"}
    return usual | {"from_id": sender and peer("user", sender), "reply_to": None, "fwd_from": None} | fields


CHAT = [
    message(1, 10),
    message(2, 20, reply_to={"_": "MessageReplyHeader", "forum_topic": False, "reply_to_msg_id": 1}),
    message(3, None),
    message(4, 20, fwd_from={"_": "MessageFwdHeader", "date": ISO, "from_id": peer("channel", 8)}),
]
IN_THE_CHAT = [("10", "post", None), ("20", "reply", "10"), ("9", "post", None), ("20", "repost", "8")]


@pytest.mark.parametrize(
    "content",
    [
        CHAT,
        json.dumps(CHAT, indent=1),
        pd.DataFrame(CHAT).to_csv(),
        pd.json_normalize(CHAT).to_csv(),
        "id,peer_id,date,message,from_id,reply_to,fwd_from\n"
        "1,PeerChannel(channel_id=9),NOON,a,PeerUser(user_id=10),,\n"
        '2,PeerChannel(channel_id=9),NOON,b,PeerUser(user_id=20),"ReplyHeader(quote=False, reply_to_msg_id=1)",\n'
        "3,PeerChannel(channel_id=9),NOON,c,,,\n"
        "4,PeerChannel(channel_id=9),NOON,d,PeerUser(user_id=20),,FwdHeader(from_id=PeerChannel(channel_id=8))\n",
    ],
    ids=["lines", "array", "cells", "columns", "printed"],
)
def test_a_type_tag_is_never_an_id(tmp_path, content):
    path = saved(tmp_path, content)
    assert (relations(path), notes(path)) == (IN_THE_CHAT, [])


@pytest.mark.parametrize(
    ("column", "cell", "author"),
    [
        ("sender_id", {"@type": "messageSenderUser", "user_id": 10}, "10"),
        ("author", {"__typename": "User", "login": "Ann"}, "ann"),
        ("user_id", {"$numberLong": "10"}, "10"),
        ("author", "Redditor(name='Ann')", "ann"),
        ("user", "<User id=10 name=A username=Ann>", "ann"),
        ("user", "{'id': 10, 'verified': False}", "10"),
        ("user", '"Ann"', "ann"),
    ],
)
def test_an_object_in_place_of_an_account_gives_its_field(tmp_path, column, cell, author):
    path = saved(tmp_path, [{"id": 5, column: cell, "date": {"$date": ISO}, "text": "hi"}])
    assert [(post.author, post.time) for post in converted(path)] == [(author, NOON)]


@pytest.mark.parametrize("cell", ["[object Object]", "<tweepy.models.User object at 0x7f00>"])
def test_an_object_without_fields_is_nobody(tmp_path, cell):
    with pytest.raises(EarshotError, match=r"neither an id nor a handle|no column for author"):
        converted(saved(tmp_path, f"id,user,date,text\n5,{cell},NOON,hi"))


def test_a_column_that_kept_only_the_type_is_not_taken(tmp_path):
    with pytest.raises(EarshotError, match="no column for author"):
        converted(saved(tmp_path, "id,from_id,date,text\n5,PeerUser,NOON,hi"))
    path = saved(tmp_path, "id,user,date,text,reply_to\n5,NewsChannel,NOON,hi,MessageReplyHeader")
    assert relations(path) == [("newschannel", "post", None)]
    assert "'reply_to' is not used" in notes(path)[0]


def five_rows(header, row):
    names = ["ann", "ben", "ann", "cy", "ben"]
    return header + "".join(f"\n{row.format(n=n, name=name)},NOON,t{n}" for n, name in enumerate(names, 1))


@pytest.mark.parametrize(
    ("header", "row", "mend"),
    [
        ("username,posted_by", "rivers,{name}", "--columns author=posted_by"),
        ("id,username,reply_to_msg_id", "1{n},rivers,11", "--columns author=NAME"),
        ("user_id,who", "{n},{name}", "--columns author=NAME"),
        ("id,user,link", "1{n},{name},https://x.com/{name}/status/{n}00", "--columns id=link"),
    ],
)
def test_a_reading_that_is_absurd_as_a_whole_names_its_mend(tmp_path, header, row, mend):
    assert [mend in note for note in notes(saved(tmp_path, five_rows(f"{header},date,text", row)))] == [True]


@pytest.mark.parametrize("row", ["77,{name}", "{n},{name}"], ids=["the chat's", "row numbers"])
def test_ids_that_cannot_be_the_authors_give_way_to_handles(tmp_path, row):
    path = saved(tmp_path, five_rows("account_id,username,date,text", row))
    assert [post.author for post in converted(path)] == ["ann", "ben", "ann", "cy", "ben"]
    assert ["known by their handles" in note for note in notes(path)] == [True]


def test_one_accounts_timeline_is_no_misreading(tmp_path):
    assert notes(saved(tmp_path, five_rows("user_id,username,user_followers,date,text", "10,ann,{n}"))) == []


def test_a_reply_finds_its_parent_in_its_own_chat(tmp_path):
    header = "id,date,username,message,reply_to_msg_id\n"
    saved(tmp_path, f"{header}41,NOON,ann,a,\n42,NOON,ben,b,41\n43,NOON,cy,c,40", "weir.csv")
    saved(tmp_path, f"{header}42,NOON,ben,b,41\n44,NOON,cy,d,41", "weir-later.csv")
    saved(tmp_path, f"{header}40,NOON,dee,e,\n41,NOON,eve,f,\n42,NOON,dee,g,41", "road.csv")
    targets = {post.text: post.target for post in converted(tmp_path)}
    assert targets == {"a": None, "b": "ann", "c": None, "d": "ann", "e": None, "f": None, "g": "eve"}
    assert inspection.inspect([str(tmp_path)], ReadOptions()).duplicates == 1


def test_chats_in_one_table_are_kept_apart(tmp_path):
    rows = "id,chat_id,date,sender_id,message,reply_to_msg_id\n1,8,NOON,10,a,\n1,9,NOON,20,b,\n2,9,NOON,30,c,1"
    assert [(post.id, post.target) for post in converted(saved(tmp_path, rows))] == [
        ("8:1", None),
        ("9:1", None),
        ("9:2", "20"),
    ]


def test_ids_that_never_clash_stay_as_they_are(tmp_path):
    for day, row in enumerate(["41,NOON,ann,a,", "42,NOON,ben,b,41"]):
        saved(tmp_path, f"id,date,username,message,reply_to_msg_id\n{row}", f"{day}.csv")
    assert [(post.id, post.target) for post in converted(tmp_path)] == [("41", None), ("42", "ann")]


def replayed(folder, files, seeds):
    """One replay of several cases' files, since each replay takes a second. Gives the run and its warnings."""
    (posts := folder / "posts").mkdir()
    for number, content in enumerate(files):
        saved(posts, content, str(number))
    seeds, run = save(folder, "\n".join(seeds), "seeds"), folder / "run"
    earshot("replay", posts, "--keywords", "hi", "--seeds", seeds, "--window", "1m", "--out", run)
    return run, str(json.loads((run / "summary.json").read_text())["warnings"])


def on_mastodon(number, acct, server):
    return {"id": number, "acct": acct, "url": f"https://{server}/@{acct.partition('@')[0]}"}


def edges(header, id):
    named = [("cy", "Mentions"), ("ann", "Replies to"), ("al", "Mentions")]
    return header + "".join(f"\nben,{other},{edge},hi,NOON,{id}" for other, edge in named)


def cut_retweet(original):
    return f"id,user,date,text,retweeted_id\n21,ann,NOON,{LONG},\n22,ben,NOON,{CUT},{original}"


LONG_ID = "1205247203268341761"
AT_HOME, ABROAD = on_mastodon("1", "Ann", "a.example"), on_mastodon("2", "Ann@a.example", "a.example")
LOCAL = on_mastodon("1", "ben", "b.example")
# Each case's files, and the posts that they hold.
COPIES = {
    "one id with two authors is two posts, and names neither": (
        [[s.canonical(7), s.canonical(7, author="ben"), s.canonical(7), s.canonical(8, kind="reply", parent="7")]],
        [("7", "ann", "post", None), ("7", "ben", "post", None), ("8", "ann", "reply", None)],
    ),
    "a tweet is one post, whether a file names its author by id or by handle": (
        [f"id,user,date,text\n{LONG_ID},Dee,NOON,hi", [s.tweet(LONG_ID, user={"id": 10, "screen_name": "Dee"})]],
        [(LONG_ID, "10", "post", None)],
    ),
    "NodeXL's row for each edge of a post is one post": (
        [edges("Vertex 1,Vertex 2,Relationship,Tweet,Tweet Date (UTC),Imported ID", 5)],
        [("5", "ben", "reply", "ann")],
    ),
    "so is any other table's": ([edges("user,target,edge_type,text,date,id", 6)], [("6", "ben", "reply", "ann")]),
    "two Mastodon servers' numbers never meet": (
        [
            [s.status(1, account=AT_HOME), s.status(2, account=AT_HOME, in_reply_to_account_id="1")],
            [
                s.status(1, account=LOCAL),
                s.status(3, account=LOCAL, in_reply_to_id="9", in_reply_to_account_id="2", mentions=[ABROAD]),
                s.status(4, account=LOCAL, reblog=s.status(9, account=ABROAD)),
            ],
        ],
        [
            ("1", "ann@a.example", "post", None),
            ("1", "ben@b.example", "post", None),
            ("2", "ann@a.example", "reply", "ann@a.example"),
            ("3", "ben@b.example", "reply", "ann@a.example"),
            ("4", "ben@b.example", "repost", "ann@a.example"),
        ],
    ),
    "a cut retweet without its original": (
        [cut_retweet(29)],
        [("21", "ann", "post", None), ("22", "ben", "repost", "ann")],
    ),
}


@pytest.mark.parametrize("case", COPIES)
def test_which_records_are_one_post(tmp_path, case):
    files, posts = COPIES[case]
    for number, content in enumerate(files):
        saved(tmp_path, content, str(number))
    assert sorted((post.id, post.author, post.kind, post.target) for post in converted(tmp_path)) == posts


def test_a_replay_finds_the_same_posts_and_warns_of_the_cut_one(tmp_path):
    files, posts = (list(chain(*parts)) for parts in zip(*COPIES.values(), strict=True))
    seeds = ["https://a.example/@Ann", "@ben@b.example", "ben", "ann", "10"]
    run, warnings = replayed(tmp_path, files, seeds)
    played = pq.read_table(run / "posts", columns=["id", "author", "kind", "target"])
    assert sorted(tuple(row.values()) for row in played.to_pylist()) == sorted(posts)
    assert re.search(r"1 of \d+ texts were cut", warnings)


# A file, the seed as it is typed, and the account that it must find there.
SEEDS = [
    ("id,user_id,screen_name,date,text\n5,11,Al,NOON,hi", "@AL", "11"),
    ([s.tweet(user={"id": 12, "screen_name": "Bo"})], "https://x.com/bo", "12"),
    ([s.tweet(3, user={"id": 20}, retweeted_status=s.tweet(2, user={"id": 13, "screen_name": "Cy"}))], "cy", "13"),
    ([s.canonical(6, author="u/Dee")], "/u/dee", "u/Dee"),
    ([s.canonical(7, author="@Eve")], "eve", "@Eve"),
    ("id,user,date,text\n8,WeirNews,NOON,hi", "https://t.me/s/weirnews", "weirnews"),
]


def test_a_replay_finds_each_seed_however_the_posts_name_it_and_a_cut_texts_original(tmp_path):
    files, seeds, accounts = zip(*SEEDS, strict=True)
    run, warnings = replayed(tmp_path, [*files, cut_retweet(21)], seeds)
    found = [row["account"] for row in pq.read_table(run / "accounts").to_pylist() if row["how"] == "seed"]
    assert sorted(found) == sorted(accounts)
    assert "never appear" not in warnings
    assert "were cut" not in warnings


@pytest.mark.parametrize(("original", "warned"), [(21, False), (29, True)])
def test_only_texts_that_stay_cut_are_warned_of(tmp_path, original, warned):
    assert ("1 of 2 texts were cut" in str(notes(saved(tmp_path, cut_retweet(original))))) == warned


def test_a_pilots_posts_complete_each_other_as_a_replays_do(tmp_path):
    rows = f"1,ann,NOON,{LONG} flood,,\n2,ben,NOON,{CUT},1,\n3,cy,NOON,a flood?,,1"
    path = saved(tmp_path, f"id,user,date,text,retweeted_id,parent_id\n{rows}")
    pilot = read_pilot(Settings.of(keywords=["flood"], pilot=str(path)), ReplayOptions())
    found = [(post["kind"], post["target"], post["on_topic"]) for post in pilot.posts.sort_by("id").to_pylist()]
    assert (found, pilot.warnings) == ([("post", None, True), ("repost", "ann", True), ("reply", "ann", True)], [])


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("die Straße".encode().decode("cp1252"), "garbled"),
        ("вода и лето".encode().decode("cp1252"), "garbled"),
        ("crue à l'écluse".encode().decode("mac_roman"), "garbled"),
        ("???? ?? ????", "in place of letters"),
        ("Straße, São Tomé, «вода», 洪水??", None),
    ],
)
def test_text_that_lost_its_letters_is_named(tmp_path, text, word):
    found = notes(saved(tmp_path, f'user,date,text\nann,NOON,"{text}"'))
    assert [word in note for note in found] == ([True] if word else [])


def test_a_table_says_whose_words_it_quotes(tmp_path):
    rows = "id,user_id,date,text,quoted_id,quoted_text,quoted_user_id\n5,20,NOON,look,1,hi,10"
    assert converted(saved(tmp_path, rows))[0].attached_from == ["1", "@10"]


ANN_THEN_BEN = {
    "a flag beside a type": "id,type,user,isReply,isRetweet,inReplyToUsername,retweet/author/userName,date,text\n"
    "1,tweet,ann,false,false,,,NOON,a\n2,tweet,ben,true,false,ann,,NOON,b\n3,tweet,ben,false,true,,ann,NOON,c",
    "a type that says nothing": "id,type,user,date,text\n"
    "1,tweet,ann,NOON,a\n2,tweet,ben,NOON,@ann b\n3,tweet,ben,NOON,RT @ann: a",
    "a type that knows no replies": "id,type,user,parent_id,target,date,text\n"
    "1,post,ann,,,NOON,a\n2,post,ben,1,,NOON,b\n3,repost,ben,,ann,NOON,a",
    "a kind under another name": "id,type,Interaction Type,user,target,date,text\n"
    "1,tweet,Original,ann,,NOON,a\n2,tweet,Reply,ben,ann,NOON,b\n3,tweet,Retweet,ben,ann,NOON,a",
    "a kind in two words": "id,MessageType,user,target,date,text\n"
    "1,Twitter Update,ann,,NOON,a\n2,Twitter Reply,ben,ann,NOON,b\n3,Twitter Retweet,ben,ann,NOON,a",
    "references in columns": "id,author_id,referenced_tweets/0/type,referenced_tweets/0/id,date,text\n"
    "1,ann,,,NOON,a\n2,ben,replied_to,1,NOON,b\n3,ben,retweeted,1,NOON,a",
    "Brandwatch": "Date,Url,Author,Title,Full Text,Thread Entry Type,Twitter Reply to,Twitter Retweet of\n"
    "NOON,http://twitter.com/ann/statuses/1,Ann,T,a,post,,\n"
    "NOON,http://twitter.com/ben/statuses/2,Ben,T,b,reply,http://twitter.com/Ann/statuses/7,\n"
    "NOON,http://twitter.com/ben/statuses/3,Ben,T,a,share,,http://twitter.com/Ann/statuses/1",
    "Pyrogram": [
        {"_": "Message", "id": n, "date": ISO, "chat": {"_": "Chat", "id": -9, "title": "T"}, "text": "a"} | more
        for n, more in [
            (1, {"from_user": {"_": "User", "id": "ann"}}),
            (2, {"from_user": {"_": "User", "id": "ben"}, "reply_to_message_id": 1}),
            (3, {"from_user": {"_": "User", "id": "ben"}, "forward_date": ISO, "forward_from": {"id": "ann"}}),
        ]
    ],
    "Telegram Desktop": [
        {"id": n, "date": ISO, "from": "A B", "from_id": "ben", "text": "a"} | more
        for n, more in [
            (1, {"from_id": "ann"}),
            (2, {"reply_to_message_id": 1}),
            (3, {"forwarded_from": "Ann Ash", "forwarded_from_id": "ann"}),
        ]
    ],
}


@pytest.mark.parametrize("case", ANN_THEN_BEN)
def test_replies_and_reposts_are_not_read_as_posts(tmp_path, case):
    path = saved(tmp_path, ANN_THEN_BEN[case])
    assert relations(path) == [("ann", "post", None), ("ben", "reply", "ann"), ("ben", "repost", "ann")]
    assert notes(path) == []


@pytest.mark.parametrize(
    "content",
    [
        "id,author,body,created_utc,link_id,parent_id\n"
        f"kuv01aa,ann,a,UNIX,t3_x,\nkuv01bb,ben,b,UNIX,t3_x,{int('kuv01aa', 36)}.0",
        "url,author,timestamp,golds,comment,comment_id\n"
        "https://reddit.com/r/a/comments/x/t/,ann,UNIX,0,a,1\nhttps://reddit.com/r/a/comments/x/t/,ben,UNIX,0,b,1_1\n"
        "https://reddit.com/r/a/comments/y/t/,cy,UNIX,0,c,1",
    ],
    ids=["Pushshift", "RedditExtractoR"],
)
def test_every_comment_on_reddit_is_a_reply(tmp_path, content):
    first, second, *_ = converted(saved(tmp_path, content))
    assert (first.kind, first.parent, second.kind, second.target) == ("reply", "x", "reply", "ann")


@pytest.mark.parametrize(
    ("column", "cell", "role"),
    [
        ("answer_parent_key", "1", "parent"),
        ("Reposted From User", "ann", "reposted"),
        ("reply_account", "ann", "replied"),
        ("is_comment", "TRUE", "is_reply"),
        ("event_type", "comment_created", "kind"),
        ("Art", "Retweet", "kind"),
    ],
)
def test_an_unused_column_that_suggests_a_reply_is_named(tmp_path, column, cell, role):
    path = saved(tmp_path, f"id,user,date,text,{column}\n1,ann,NOON,a,\n2,ben,NOON,b,{cell}")
    assert [f"--columns {role}={column};" in note for note in notes(path)] == [True]
    assert notes(path, columns={role: ""}) == []


def test_the_mend_that_is_named_works(tmp_path):
    path = saved(tmp_path, [{"user": "ben", "date": ISO, "text": "b", "replying-to": ["@Ann", "@cy"]}])
    assert "--columns replied=replying-to;" in notes(path)[0]
    assert relations(path, columns={"replied": "replying-to"}) == [("ben", "reply", "ann")]


def test_a_later_post_of_a_thread_is_a_reply(tmp_path):
    path = saved(tmp_path, "id,user,date,text,conversation_id\n7,ann,NOON,a,7\n8,ben,NOON,b,7\n9,cy,NOON,c,")
    assert [post.kind for post in converted(path)] == ["post", "reply", "post"]


def test_counts_and_settings_suggest_no_reply(tmp_path):
    header = "id,user,date,text,reply_count,retweets,replies,reply_settings,retweeted,media_type,quoted_retweet_id"
    assert notes(saved(tmp_path, f"{header}\n1,ann,NOON,a,3,4,5,everyone,False,photo,7")) == []


def test_what_a_tool_keeps_beside_its_posts_is_passed_over_aloud(tmp_path):
    retweet = s.x_tweet(2, author_id="20", text=CUT, referenced_tweets=[{"type": "retweeted", "id": "1"}])
    saved(tmp_path, json.dumps([retweet]), "data_2.json")
    users = [{"id": "20", "username": "ben"}]
    saved(tmp_path, json.dumps({"users": users, "tweets": [s.x_tweet(1, text=LONG)]}), "users_2.json")
    query = saved(tmp_path, "flood lang:en\n2024-03-01T00:00:00Z\n", "query")
    assert [(post.id, post.target, post.text) for post in converted(tmp_path)] == [("2", "10", LONG)]
    assert [f"Passing over a file: {query}" in note for note in notes(tmp_path)] == [True]

    with pytest.raises(EarshotError, match="no column for"):
        converted(query)
    saved(tmp_path, "Who,date,text\nann,NOON,hi", "more.csv")
    with pytest.raises(EarshotError, match=r"more\.csv.*no column for author"):
        converted(tmp_path)


@pytest.mark.parametrize(
    "time",
    [
        '"2024-03-01T12:00:00.000Z"',
        "'1709294400'",
        '="2024-03-01 12:00"',
        "Timestamp('2024-03-01 13:00:00+0100', tz='Europe/Paris')",
        'ISODate("2024-03-01T12:00:00Z")',
        "/Date(1709294400000)/",
        "Mar 1, 2024 @ 12:00:00.000",
        "2024-03-01 13:00:00 +0100 CET",
        "2024年3月1日 12:00",
    ],
)
def test_a_time_in_any_wrapping(tmp_path, time):
    assert converted(save(tmp_path, s.delimited([{"user": "ann", "date": time, "text": "hi"}])))[0].time == NOON

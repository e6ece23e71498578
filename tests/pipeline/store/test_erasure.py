"""A removal finds every copy of the words, by the record of whose they are, and takes nothing else."""

import json
import shutil
from typing import Annotated

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.results.status import leave_sign
from pipeline.store import files
from pipeline.store.deletions import record_deletions
from pipeline.store.erasure import without
from pipeline.store.names import Names
from pipeline.store.orders import file_order
from pipeline.store.payloads import post_in
from pipeline.store.sweeping import has_rule
from pipeline.store.tables import TABLES, conform, holding, table_of
from tests.pipeline.runs import FIRST, Live, at, command, files_holding, gap, post, watch
from tests.pipeline.studies import rows_of
from tests.support import ROOT
from transforms.parse.records import parse_record
from transforms.posts import Column, Holds, fields_of
from transforms.searches import Search
from transforms.windows.orders import Order

SECRET = "my secret view of the climate"
VERA = "did:plc:vera"
HERS = f"at://{VERA}/app.bsky.feed.post/3k"
TWEET, TWEETER = "1900000000000000001", "7000001"


def remove(live, how, post_id, author):
    if how == "forget":
        command("forget", live.path, author)
    else:
        live.window(deletions=[{"id": post_id if how == "post" else None, "account": author}])


every_removal = pytest.mark.parametrize("how", ["forget", "post", "account"])


def test_a_column_of_text_cannot_be_declared_without_a_rule_of_erasure():
    class Row:
        count: Annotated[int, Column("A number needs none.")]
        places: Annotated[list[str] | None, Column("Where it was written.")]

    with pytest.raises(TypeError, match="places can hold text"):
        fields_of(Row)


@pytest.mark.parametrize("table", TABLES)
def test_a_forgotten_name_leaves_every_column_that_can_hold_it(table):
    own_words = {"kind", "why", "how", "setting"} | ({"reason"} if table == "exposure" else set())
    assert set(holding(table, Holds.NOTHING)) <= own_words
    for field in TABLES[table]:
        if not pa.types.is_primitive(field.type) and field.name not in own_words:
            value = f"@{VERA}" if field.name in holding(table, Holds.CREDITS) else VERA
            rows = conform(table, pa.table({field.name: [[value] if pa.types.is_list(field.type) else value]}))
            assert VERA not in str(without(table, rows, Names([VERA])).to_pylist()), field.name


def without_a_rule(paths):
    return [str(path) for path in paths if not has_rule(str(path))]


def test_no_file_can_be_added_to_a_run_without_a_rule_of_erasure(tmp_path, without_a_rule_of_erasure):
    live = Live(tmp_path, ["ann"]).window([post("1", "ann")], deletions=[{"id": "2"}])
    shutil.copytree(ROOT / "tests" / "stored" / "polled-1", live.path / "connector", dirs_exist_ok=True)
    command("report", live.path)
    files.write(live.run.file("state", "notes.txt"), SECRET.encode())
    stored = (path.relative_to(live.path) for path in live.path.rglob("*") if path.is_file())
    assert without_a_rule(stored) == without_a_rule_of_erasure == ["state/notes.txt"]
    without_a_rule_of_erasure.clear()


def test_a_forgotten_name_leaves_searches_failures_gaps_and_signs_of_life(tmp_path):
    live = Live(tmp_path, [VERA, "bob"])
    live.window(
        [post("1", VERA, SECRET, why="history")],
        [watch(VERA, failure="it is suspended"), watch("bob", failure=f"it has moved to {VERA}")],
        gaps=[gap(0) | {"account": VERA}, gap(0, cause=f"{VERA} was refused") | {"account": "bob"}],
    )
    search = Search.of(range(FIRST - 2, FIRST), [(FIRST - 1, VERA, "", 0), (FIRST - 1, "bob", VERA, 2)])
    file_order(live.run.path, Order(time=at(0), window=FIRST, action="search", search=search))
    leave_sign(live.run, "connector", ended=f"{VERA} could not be asked")
    assert {"posts", "exposure", "gaps", "steering", "state"} < {
        p.split("/")[0] for p in files_holding(live.path, VERA)
    }
    command("forget", live.path, VERA)
    assert files_holding(live.path, VERA) == files_holding(live.path, SECRET) == []
    assert [row["account"] for table in ("exposure", "gaps") for row in rows_of(live.path, table)] == ["bob", "bob"]


def x_reply(serial):
    """As X's stream sends it: with the post that it answers."""
    reply = {"id": f"190000000000000010{serial}", "author_id": "7000002", "text": "no", "created_at": "2026-01-01"}
    reply["referenced_tweets"] = [{"type": "replied_to", "id": TWEET}]
    raw = json.dumps({"data": reply, "includes": {"tweets": [{"id": TWEET, "author_id": TWEETER, "text": SECRET}]}})
    (found,) = parse_record(raw.encode())
    return post(**found._asdict() | {"attached": "a card"}, raw=raw)


@every_removal
def test_a_reply_loses_the_payload_that_holds_its_parent_and_keeps_its_own_words(tmp_path, how):
    live = Live(tmp_path, ["7000002"]).window([x_reply(1), post("other", "7000002", raw='{"text": "a"}')])
    remove(live, how, TWEET, TWEETER)
    live.window([x_reply(2)])
    assert files_holding(live.path, SECRET) == []
    kept = [(row["text"], row["attached"], row["raw"]) for row in rows_of(live.path, "posts")]
    assert kept == [("no", "a card", None), ("on the climate", None, '{"text": "a"}'), ("no", "a card", None)]


def test_a_payload_that_does_not_say_whose_a_post_is_goes_by_its_id(tmp_path):
    users = [{"id": id, "username": f"user{id}", "description": ""} for id in ("7000002", "7000003")]
    includes = {"tweets": [{"id": TWEET, "text": SECRET}], "users": users}
    raw = json.dumps({"data": {"id": "2", "author_id": "7000002", "text": "no"}, "includes": includes})
    remove(live := Live(tmp_path).window([post("2", "7000002", raw=raw)]), "post", TWEET, TWEETER)
    assert files_holding(live.path, SECRET) == []


@every_removal
@pytest.mark.parametrize(("hers", "vera"), [(HERS, VERA), (TWEET, TWEETER)], ids=["bluesky", "x"])
def test_words_leave_whatever_credits_them_however_far_they_were_passed_on(tmp_path, how, hers, vera):
    def carriers(serial):
        credits = [hers] if hers == HERS else [hers, f"@{vera}"]
        return [
            post(f"repost{serial}", "bob", "look", kind="repost", original="a", attached=SECRET, attached_from=credits),
            post(f"quote{serial}", "cat", "so", quoted="a", attached=f"look\n{SECRET}", attached_from=["a", *credits]),
            post(f"apart{serial}", "cat", "so", quoted="z", attached="hello", attached_from=["z", "@zed"]),
        ]

    live = Live(tmp_path, ["bob"]).window(carriers(1))
    remove(live, how, hers, vera)
    live.window(carriers(2))
    assert files_holding(live.path, SECRET) == []
    kept = [(row["text"], row["attached"]) for row in rows_of(live.path, "posts")]
    assert kept == [("look", None), ("so", None), ("so", "hello")] * 2


@every_removal
@pytest.mark.parametrize(
    ("hers", "vera", "record"),
    [
        (HERS, VERA, f'{{"did":"{VERA}","commit":{{"collection":"app.bsky.feed.post","rkey":"3k","text":"{SECRET}'),
        (TWEET, TWEETER, f'{{"data":{{"id":"{TWEET}","author_id":"{TWEETER}","text":"{SECRET}"}}}}'),
        ("17", "12", f'{{"id": 17, "author": 12, "text": "{SECRET}", "time": "never"}}'),
        ("17", "12", f'17,12,"{SECRET}",never'),
    ],
    ids=["bluesky", "x", "json", "csv"],
)
def test_a_rejected_record_goes_with_its_post(tmp_path, how, hers, vera, record):
    other = '{"id": "170", "author": "bob", "likes": 3, "text": "kept'
    rejected = [{"place": "here", "reason": "cut off", "record": each} for each in (record, other)]
    assert post_in(record) == (hers if record.startswith("{") else None)  # by which `recheck` asks about it
    live = Live(tmp_path, [vera]).window(rejected=rejected)
    remove(live, how, hers, vera)
    live.window(rejected=rejected)
    live.stray(record)
    assert [row["record"] for row in rows_of(live.path, "rejected")] == [other, other]


def test_a_later_copy_that_gives_only_the_id_of_a_forgotten_post_is_known(tmp_path):
    live = Live(tmp_path, [TWEETER]).window([post(TWEET, TWEETER, SECRET)])
    command("forget", live.path, TWEETER)
    live.window(
        [post("r", "bob", SECRET, kind="repost", original=TWEET), post("q", "bob", quoted=TWEET, attached=SECRET)]
    )
    assert (
        files_holding(live.path, SECRET) == files_holding(live.path, TWEETER) == rows_of(live.path, "deletions") == []
    )
    assert [row["id"] for row in rows_of(live.path, "posts")] == ["q"]


def test_posts_that_share_a_short_id_are_stored_and_deleted_apart(tmp_path):
    live = Live(tmp_path, ["ann", "bob"]).window([post("1", "ann")]).window([post("1", "bob"), post("2", "ann")])
    live.window(deletions=[{"id": "1", "account": "ann"}, {"id": "2", "account": "cat"}])
    live.window([post("1", "cat"), post("2", "cat"), post("r", "bob", kind="repost", original="1", target="ann")])
    stored = [(row["id"], row["author"]) for row in rows_of(live.path, "posts")]
    assert stored == [("1", "bob"), ("2", "ann"), ("1", "cat")]


@pytest.mark.parametrize("is_before", [True, False], ids=["stored", "arriving later"])
@pytest.mark.parametrize(("ann", "bob"), [("ann@a.example", "bob@b.example"), ("7001", "7002")])
def test_a_deletion_spares_another_authors_post_however_long_the_id_that_they_share(tmp_path, is_before, ann, bob):
    posts = [
        each
        for author in (ann, bob)
        for each in (
            post(TWEET, author),
            post(f"r{author}", "cat", kind="repost", original=TWEET, target=author),
            post(f"q{author}", "cat", quoted=TWEET, attached="words", attached_from=[TWEET, f"@{author}"]),
        )
    ]
    live = Live(tmp_path, ["cat"]).window(posts if is_before else [])
    live.window(deletions=[{"id": TWEET, "account": ann}]).window([] if is_before else posts)
    stored = {(row["id"], row["author"], row["attached"]) for row in rows_of(live.path, "posts")}
    assert stored == {
        (f"q{ann}", "cat", None),
        (TWEET, bob, None),
        (f"r{bob}", "cat", None),
        (f"q{bob}", "cat", "words"),
    }


@pytest.mark.parametrize("how", ["stored", "arriving later", "forget"])
def test_payloads_rejected_records_and_replies_that_share_only_a_number_with_it_are_spared(tmp_path, how):
    def status(number, name, **more):
        account = {"id": "5", "acct": name, "url": f"https://{name}.example/@{name}"}
        return {"id": number, "account": account, "content": f"the words of {name}"} | more

    def of(name):
        author, raw = f"{name}@{name}.example", json.dumps(status("18", "cat", reblog=status("17", name)))
        reply = post(f"to {name}", "cat@cat.example", kind="reply", parent="17", target=author, raw=raw)
        return [post("17", author), reply], {"reason": "no time", "record": json.dumps(status("17", name))}

    (hers, her_record), (his, his_record) = of("ann"), of("bob")
    live, rows = Live(tmp_path, ["cat"]), {"posts": hers + his, "rejected": [her_record, his_record]}
    live.window(**{} if how == "arriving later" else rows)
    remove(live, "forget" if how == "forget" else "post", "17", "ann@ann.example")
    live.window(**rows if how == "arriving later" else {})
    assert files_holding(live.path, "the words of ann") == []
    assert [row["record"] for row in rows_of(live.path, "rejected")] == [his_record["record"]]
    assert [(row["parent"], row["raw"]) for row in rows_of(live.path, "posts")] == [
        (None if how == "forget" else "17", None),
        (None, None),
        ("17", his[1]["raw"]),
    ]


@pytest.mark.parametrize("is_before", [True, False], ids=["stored", "arriving later"])
@pytest.mark.parametrize(("stored", "deleted"), [("vera", TWEETER), (TWEETER, "vera"), ("Vera", "VERA")])
def test_a_deletion_finds_its_post_though_the_two_name_its_author_differently(tmp_path, is_before, stored, deleted):
    posts = [
        post(TWEET, stored, SECRET),
        post("r", "cat", SECRET, kind="repost", original=TWEET, target=stored),
        post("q", "cat", quoted=TWEET, attached=SECRET, attached_from=[TWEET, f"@{stored}"]),
    ]
    live = Live(tmp_path, ["cat"]).window(posts[:1] if is_before else []).window(posts[1:] if is_before else [])
    live.window(deletions=[{"id": TWEET, "account": deleted}]).window([] if is_before else posts)
    assert (files_holding(live.path, SECRET), [row["id"] for row in rows_of(live.path, "posts")]) == ([], ["q"])


def test_an_edit_takes_only_the_earlier_version(tmp_path):
    others = [
        post("r", "bob", kind="repost", original=TWEET, target="ann"),
        post("q", "bob", quoted=TWEET, attached="a"),
    ]
    live = Live(tmp_path, ["ann"]).window(deletions=[{"id": TWEET, "account": "ann", "edited": True}])
    live.window([post(TWEET, "ann"), *others])
    assert [(row["id"], row["attached"]) for row in rows_of(live.path, "posts")] == [("r", None), ("q", "a")]
    assert record_deletions(live.run, table_of("deletions", [(TWEET, "ann")])) == 1


def as_format_2(live):
    """Take from a run what that format did not record."""
    manifest = json.loads((live.path / "files.json").read_text())
    for part in manifest["tables"]["posts"]:
        path = live.path / part["path"]
        pq.write_table(pq.read_table(path).drop_columns("attached_from"), path)
        part |= {"size": path.stat().st_size, "index": None}
    manifest["format_version"] = manifest["summary"]["format_version"] = 2
    (live.path / "files.json").write_text(json.dumps(manifest))
    (live.path / "summary.json").write_text(json.dumps(manifest["summary"]))


@pytest.mark.parametrize("evidence", ["the quote is stored", "her post is stored", "the payload"])
def test_an_older_run_is_erased_as_far_as_it_tells_whose_words_it_holds(tmp_path, evidence):
    repost = post("repost", "bob", "look", kind="repost", target="ann", original="a", attached=f"a card\n{SECRET}")
    page = {
        "data": {"id": "q", "text": "look"},
        "includes": {"tweets": [{"id": HERS, "author_id": VERA, "text": SECRET}]},
    }
    posts = {
        "the quote is stored": [repost, post("a", "ann", "look", quoted=HERS, attached=SECRET)],
        "her post is stored": [repost, post(HERS, VERA, SECRET)],
        "the payload": [post("q", "ann", "look", quoted=HERS, attached=SECRET, raw=json.dumps(page))],
    }[evidence]
    live = Live(tmp_path, ["bob"]).window([*posts, post("own", "bob", "hi", kind="repost", attached="my own card")])
    as_format_2(live)
    assert {HERS, f"@{VERA}"} & set(live.run.read("posts")["attached_from"][0].as_py())
    command("forget", live.path, VERA)
    assert files_holding(live.path, SECRET) == []
    assert rows_of(live.path, "posts")[-1]["attached"] == "my own card"
    command("verify", live.path)


def test_what_an_older_release_left_of_a_deleted_post_is_not_shown_and_goes_with_the_next_change(tmp_path):
    live = Live(tmp_path, ["bob"]).window(deletions=[{"id": HERS}]).window([post("a", "ann", "look", quoted=HERS)])
    live.window([post("repost", "bob", "look", kind="repost", target="ann", original="a", attached=SECRET)])
    as_format_2(live)
    assert SECRET not in str(live.run.read("posts").to_pylist())
    command("verify", live.path, "--repair")
    assert files_holding(live.path, SECRET) == []

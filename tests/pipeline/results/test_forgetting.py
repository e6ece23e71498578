"""After `forget`, an account is in no file of the run, and its neighbours are unharmed."""

import itertools
import json
import shutil
import signal
from collections import Counter

import pyarrow.parquet as pq
import pytest

from pipeline.connectors.registry import load_study
from pipeline.experiments.network import generate
from pipeline.live.archiver import Archiver
from pipeline.live.preparation import starting_state
from pipeline.store.checkpoints import load_checkpoint, save_checkpoint
from pipeline.store.forgetting import forget
from pipeline.store.names import ERASED, Names, recognise
from pipeline.store.orders import give_order
from pipeline.store.run import RunDirectory
from pipeline.store.tables import TABLES
from policy_state.accounts import hash_texts
from policy_state.errors import EarshotError
from tests.pipeline.runs import Live, at, command, files_holding, gap, post, profile, watch
from tests.pipeline.store.killing import Killed, killed_at
from tests.pipeline.studies import (
    follow_sets,
    read_topic,
    rows_of,
    running,
    summary_of,
    topics_of,
    wait_for,
    windows_archived,
    write_study,
)
from tests.support import earshot, real_data
from transforms.parse.records import parse_record
from transforms.posts import Post

ALICE, BOB = "did:plc:alice", "did:plc:alice2"
SECRET = "my secret view of the climate"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "al",
            "@al, @AL: al and @alice met @al_b at x.com/al/status/1",
            "@#, @#: al and @alice met @al_b at x.com/#/status/1",
        ),
        ("12", "12 votes for @12, 24/12 for @123", "12 votes for @#, 24/12 for @123"),
        ("senator", "#Senator, @senator-led, senators, @senator-x", "##, @#-led, senators, @senator-x"),
        ("senator", "@senator.bsky.social @senator@host.org", "@senator.bsky.social @senator@host.org"),
        ("senator", "见@senator说 @senatoré", "见@#说 @senatoré"),
        ("senator", "So true QT @senator what it said\nat length", "So true QT @#"),
        (
            "a.example.org",
            "@a.example.org. @b.a.example.org @a.example.org.uk",
            "@#. @b.a.example.org @a.example.org.uk",
        ),
        (ALICE, f"at://{ALICE}/p/1 at://{BOB}/p/1", f"at://#/p/1 at://{BOB}/p/1"),
    ],
)
def test_a_name_is_erased_only_where_it_is_the_account(name, text, expected):
    assert Names([name], others={"senator-x"}).erased(text).replace(ERASED, "#") == expected
    assert recognise(hash_texts([name]).tolist(), [text]) == {name}


def busy_window(live, serial):
    own, facet = f"at://{ALICE}/p/{serial}", {"index": {"byteStart": 3, "byteEnd": 22}, "features": [{"did": ALICE}]}
    mention = {"text": "hi @Wonder.example.org", "facets": [facet]}
    live.window(
        [
            post(own, ALICE, SECRET),
            post(f"repost{serial}", BOB, SECRET, kind="repost", target=ALICE, original=own),
            post(f"untargeted{serial}", BOB, SECRET, kind="repost", original=own),
            post(f"reply{serial}", BOB, "I disagree", kind="reply", target=ALICE, raw=f'{{"parent": "{own}"}}'),
            post(f"mention{serial}", BOB, mention["text"], raw=json.dumps(mention)),
            post(f"quote{serial}", BOB, "look", raw=json.dumps({"includes": {"author_id": ALICE, "text": SECRET}})),
            post(f"apart{serial}", BOB, "unrelated", raw=f'{{"did": "{BOB}"}}'),
        ],
        [watch(ALICE, 0.5, on_topic=1), watch(BOB, 0.1, on_topic=1)],
        rejected=[{"place": "a", "reason": "cut off", "record": f'{{"did":"{did}","text'} for did in (ALICE, BOB)],
        deletions=[{"id": f"at://{ALICE}/p/old", "account": None}, {"id": f"other{serial}", "account": BOB}],
        gaps=[{"start": at(0), "end": at(0, 5), "cause": f"the rule for {ALICE} was refused", "lost": True}],
    )


def assert_gone(live):
    for trace in (ALICE + '"', ALICE + "/", ALICE + "<", ALICE + " ", ALICE + ",", "wonder.example", SECRET):
        assert files_holding(live.path, trace) == [], trace


def test_nothing_is_left_and_nothing_comes_back(tmp_path):
    live = Live(tmp_path, [ALICE, BOB], policy="static", **{"set.accounts": f"{ALICE},{BOB}"})
    busy_window(live, 1)
    command("steer", live.study, "--pin", f"{ALICE},{BOB}")
    command("report", live.path)
    (live.path / "posts" / ".crashed.parquet.tmp").write_text(SECRET)
    holders = {name.partition("/")[0] for name in files_holding(live.path, ALICE + '"')}
    assert holders >= {"posts", "exposure", "accounts", "state", "steering", "report.html"}

    said = command("forget", live.path, ALICE)
    assert "3 of posts" in said
    assert "Edited 3 posts by others" in said
    assert_gone(live)

    # The pipeline has yet to hear of it, and goes on sending rows and saving state.
    busy_window(live, 2)
    live.stray(json.dumps({"text": f"{SECRET}\n{ALICE}"}))
    save_checkpoint(live.run.path, live.loop)
    give_order(live.run.path, "seed", [ALICE, "carol"], 0)
    live.archiver.sweep(now=True)
    assert_gone(live)

    kept = {row["id"]: (row["text"], row["target"], row["raw"]) for row in rows_of(live.path, "posts")}
    assert kept == {
        f"{name}{serial}": values
        for serial in (1, 2)
        for name, values in {
            "reply": ("I disagree", None, None),
            "mention": (f"hi @{ERASED}", None, None),
            "quote": ("look", None, None),
            "apart": ("unrelated", None, f'{{"did": "{BOB}"}}'),
        }.items()
    }
    assert [row["account"] for row in rows_of(live.path, "exposure")] == [BOB, BOB]
    assert len(rows_of(live.path, "rejected")) == len(rows_of(live.path, "deletions")) == 2
    resumed = starting_state(load_study(str(live.study)))
    assert resumed.choice.accounts == resumed.listener.accounts.ids == [BOB]
    assert resumed.listener.add([ALICE]) == []
    assert "forgotten" in command("why", live.path, ALICE)
    with pytest.raises(EarshotError, match="for good"):
        command("steer", live.path, "--pin", ALICE)


def test_a_handle_finds_its_id_and_a_short_id_spares_other_numbers(tmp_path):
    user = {"id": "12", "username": "Jack"}
    posts = [
        post("1", "12", SECRET, raw=json.dumps({"includes": {"users": [user]}})),
        post("12", "123", "12 reasons, says @jack to jack", raw="{}"),
        post("3", "123", "a dozen", raw='{"likes": 12, "author_id": "123"}'),
        post("4", "123", SECRET, kind="repost"),
    ]
    live = Live(tmp_path, ["12", "123"]).window(posts, [watch("12"), watch("123")])
    assert "Forgot 12, jack." in command("forget", live.study, "https://x.com/Jack")
    assert [(row["id"], row["text"], row["raw"]) for row in rows_of(live.path, "posts")] == [
        ("12", f"12 reasons, says @{ERASED} to jack", None),
        ("3", "a dozen", posts[2]["raw"]),
    ]
    assert load_checkpoint(live.run.path).listener.accounts.ids == ["123"]
    (tmp_path / "posts.jsonl").unlink()  # so the source can resolve nothing
    assert "No table held anything" in command("forget", live.path, "nobody")


@pytest.mark.parametrize("account", ["https://blog.example/Feed.xml?id=1", "https://social.example/users/ann"])
def test_an_account_that_is_an_address_is_forgotten_and_its_neighbour_is_not(tmp_path, account):
    def window(serial):
        posts = [post(f"{account}/{serial}", account, SECRET), post(f"{account}2/{serial}", f"{account}2")]
        gaps = [gap(serial) | {"account": each} for each in (account, None)]
        return live.window(posts, [watch(account), watch(f"{account}2")], gaps=gaps)

    live = Live(tmp_path, [account, f"{account}2"])
    window(0)
    assert f"{account}.\nRows removed" in command("forget", live.path, account)
    window(1)
    assert [row["id"] for row in rows_of(live.path, "posts")] == [f"{account}2/0", f"{account}2/1"]
    assert [row["account"] for row in rows_of(live.path, "gaps")] == [None, None]
    assert files_holding(live.path, SECRET) == files_holding(live.path, f'{account.lower()}"') == []


def test_a_stranger_cannot_tie_a_handle_to_others_ids(tmp_path):
    victims, handle = ["did:plc:victim1", "did:plc:victim2"], "alice.example.org"
    facets = [{"index": {"byteStart": 0, "byteEnd": 18}, "features": [{"did": did}]} for did in victims]
    record = {"text": f"@{handle}", "facets": facets, "extra": {"did": victims[0], "handle": handle}}
    forged = post("forged", "did:plc:stranger", f"@{handle}", raw=json.dumps({"commit": {"record": record}}))
    live = Live(tmp_path, [ALICE]).window(
        [forged, *(post(did, did) for did in [ALICE, *victims])],
        profiles=[profile(ALICE, handle), *(profile(did, "handle.invalid") for did in victims)],
    )
    assert f"Forgot {handle}, {ALICE}." in command("forget", live.path, handle)
    assert [row["id"] for row in rows_of(live.path, "posts")] == ["forged", *victims]
    assert f"Forgot {victims[0]}." in command("forget", live.path, victims[0])
    assert [row["account"] for row in rows_of(live.path, "profiles")] == victims[1:]


@pytest.mark.parametrize("typed", [["7000001"], ["7000001", "@heron"]])
def test_a_handle_that_has_had_two_ids_is_refused_until_one_is_named(tmp_path, typed):
    ids = ["7000001", "7000002"]
    profiles = [profile(account, "Heron", fetched=at(number)) for number, account in enumerate(ids)]
    live = Live(tmp_path, ids).window([post(f"p{account}", account) for account in ids], profiles=profiles)
    with pytest.raises(EarshotError, match=r"heron has been the handle of 2 accounts: 7000001, 7000002\. Nothing"):
        command("forget", live.path, "@heron")
    assert (len(rows_of(live.path, "posts")), list(live.path.glob("steering/*"))) == (2, [])
    command("forget", live.path, *typed)
    assert [row["author"] for row in rows_of(live.path, "posts")] == ids[1:]


@pytest.mark.parametrize("moved", [False, True], ids=["in place", "after the study has moved"])
def test_a_run_restored_from_before_forget_forgets_again(tmp_path, moved):
    (folder := tmp_path / "study").mkdir()
    busy_window(live := Live(folder, [ALICE, BOB]), 1)
    backup = shutil.copytree(live.path, tmp_path / "backup")
    command("forget", live.path, ALICE, "wonder.example.org")
    shutil.rmtree(live.path)
    if moved:
        live.path = folder.rename(tmp_path / "elsewhere") / "run"
        live.run = RunDirectory(str(live.path))
    shutil.copytree(backup, live.path)

    live.archiver = Archiver(live.run)
    busy_window(live, 2)
    assert not any(row["id"].startswith(f"at://{ALICE}/p/2") for row in rows_of(live.path, "posts"))
    live.archiver.sweep()
    assert_gone(live)


def test_forgetting_in_a_copy_of_a_run_leaves_the_study_alone(tmp_path):
    busy_window(live := Live(tmp_path, [ALICE, BOB]), 1)
    command("forget", shutil.copytree(live.path, tmp_path / "copy"), ALICE)
    command("report", live.path)
    assert files_holding(live.path / "posts", SECRET)


@pytest.mark.parametrize("name", ["x_v2/flat.jsonl", "bluesky/jetstream_v1.jsonl"])
def test_real_payloads_lose_the_account_and_its_handles(name, tmp_path):
    lines = real_data(f"formats/{name}").read_bytes().splitlines()
    found = [(item, line) for line in lines for item in parse_record(line) if isinstance(item, Post)]
    posts = [post(**item._asdict(), raw=line.decode()) for item, line in found]
    account = Counter(item.target for item, _ in found if item.target).most_common(1)[0][0]
    live = Live(tmp_path, [account]).window(posts)
    names = command("forget", live.path, account).splitlines()[0].removeprefix("Forgot ").rstrip(".").split(", ")
    assert len(names) == (2 if name.startswith("x") else 1)

    live.window(posts)
    assert [files_holding(live.path, each) for each in names] == [[]] * len(names)
    apart = {row["id"] for row in posts if not any(each in row["raw"].lower() for each in names)}
    assert apart
    assert {row["id"] for row in rows_of(live.path, "posts") if row["raw"]} == apart


def test_a_deleted_post_stays_deleted_after_a_restart(tmp_path):
    live = Live(tmp_path, ["a"]).window([post("1", "a", SECRET), post("2", "a")], [watch("a", 0.1, on_topic=2)])
    live.window(deletions=[{"id": "1", "account": "a"}])
    command("report", live.path)
    assert files_holding(live.path, SECRET) == []
    live.archiver = Archiver(live.run)
    live.window([post("1", "a", SECRET)])
    assert files_holding(live.path, SECRET) == []


def test_the_newer_columns_and_tables_lose_the_account_too(tmp_path):
    def window(serial):
        posts = [
            post(f"1{serial}", "12", SECRET),
            post(f"quote{serial}", "99", "look", quoted=f"1{serial}", attached=SECRET, raw='{"author_id": "12"}'),
            post(f"link{serial}", "99", "see", links=["https://x.com/wonderland/status/5", "https://example.org/12"]),
            post(f"tag{serial}", "99", "hi", hashtags=["Wonderland", "rain"], attached="a card of @wonderland"),
        ]
        profiles = [profile("12", "Wonderland"), profile("99", "bob", description="friend of @wonderland")]
        return live.window(posts, profiles=profiles)

    live = Live(tmp_path, ["12", "99"])
    window(1).window([post("reply", "99", "no", kind="reply", target="12", parent="11", root="11")])
    live.loop.unlisted = [("12", "pilot"), ("99", "pilot")]
    live.loop.orders.add([give_order(live.run.path, "pin", ["12", "99"], 10**7)])
    save_checkpoint(live.run.path, live.loop)
    assert "Forgot 12, wonderland." in command("forget", live.path, "12")
    window(2)

    assert files_holding(live.path, "wonderland") == files_holding(live.path, SECRET) == []
    kept = {row["id"]: row for row in rows_of(live.path, "posts")}
    for serial in (1, 2):
        assert kept[f"link{serial}"]["links"] == ["https://example.org/12"]
        assert kept[f"tag{serial}"]["hashtags"] == [ERASED, "rain"]
        assert kept[f"tag{serial}"]["attached"] == f"a card of @{ERASED}"
    assert kept["reply"]["parent"] is kept["reply"]["root"] is kept["quote1"]["quoted"] is None
    assert {row["description"] for row in rows_of(live.path, "profiles")} == {f"friend of @{ERASED}"}
    state = load_checkpoint(live.run.path)
    assert (state.unlisted, state.orders.waiting[0].accounts) == ([("99", "pilot")], ["99"])


def test_from_its_order_on_an_interrupted_forget_shows_nothing_and_the_next_command_finishes_it(tmp_path):
    for step in itertools.count(2, 4):  # the second write is the order
        (folder := tmp_path / str(step)).mkdir()
        busy_window(live := Live(folder, [ALICE, BOB]), 1)
        try:
            with killed_at(step):
                forget(live.run, [ALICE])
            break
        except Killed:
            pass
        shown = {table: live.run.read(table).to_pylist() for table in TABLES}
        assert not any(trace in str(shown).lower() for trace in (SECRET, ALICE + "'", "wonder.example"))
        assert "forgotten" in command("why", live.path, ALICE)
        assert_gone(live)
        assert {table: rows_of(live.path, table) for table in TABLES} == shown
    assert step > 15


@pytest.mark.timeout(120)  # any of these would take hours if the cost were quadratic
@pytest.mark.parametrize("unit", ["a", "a-", "a.", "a@", "did:a", "senator-", "@senator.", "RT @senator ", "\\u00"])
def test_a_long_text_of_any_shape_is_cleaned(unit):
    text = unit * (200_000 // len(unit)) + " @senator"
    assert recognise(hash_texts(["senator"]).tolist(), [text]) == {"senator"}
    names = Names(["senator"])
    assert names.erased(text).endswith(ERASED)
    assert names.in_payload(text)


@pytest.mark.kafka
def test_steering_and_forgetting_a_running_study(broker, tmp_path):
    posts = generate(accounts=40, days=4, posts_per_day=2000).drop_columns("subject")
    pq.write_table(posts, tmp_path / "posts.parquet")
    busiest = [account for account, _ in Counter(posts["author"].to_pylist()).most_common()]
    early, late, excluded, stays, pinned = busiest[:5]
    source = {"type": "recording", "files": ["posts.parquet"]}
    study = write_study(tmp_path, broker, source, keywords=["climate"], k=5, discover="active", policy="static")
    study.write_text(f'set.accounts = "{early},{late},{excluded},{stays}"\n' + study.read_text())
    run = tmp_path / "run"

    with running("up", study) as process:
        wait_for(lambda: windows_archived(run) >= 10, "the first windows")
        assert files_holding(run / "exposure", early)
        command("steer", study, "--pin", pinned, "--exclude", excluded)
        command("forget", study, early)
        wait_for(lambda: any(row["reason"] == "pinned" for row in rows_of(run, "exposure")), "the pin")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
    assert files_holding(run, early) == []
    stopped_at = summary_of(run)["last_window"]
    assert late in json.loads(read_topic(broker, topics_of(study).control)[-1].value)["accounts"]

    command("forget", run, late)
    earshot("up", study)
    assert summary_of(run)["last_window"] > stopped_at + 10
    assert files_holding(run, early) == files_holding(run, late) == []
    assert follow_sets(run)[summary_of(run)["last_window"]] == {stays, pinned}
    seals = [
        json.loads(record.value) for record in read_topic(broker, topics_of(study).posts) if b'"seal"' in record.key
    ]
    watched = {
        name for seal in seals if seal["window"] > stopped_at for group in seal["watched"] for name in group["accounts"]
    }
    assert stays in watched
    assert not watched & {early, late}

"""`earshot recheck` against both platforms' stand-ins."""

import json
from contextlib import closing
from datetime import UTC, datetime

import pytest

from policy_state.errors import EarshotError
from tests.pipeline.connectors.appview import HIDDEN, Api
from tests.pipeline.connectors.jetstream import POST, REPOST, did
from tests.pipeline.connectors.xapi import JOBS, TOKEN, XApi, user
from tests.pipeline.runs import Live, command, files_holding, post, watch
from tests.pipeline.studies import replay, rows_of

HERON, OTTER, GONE, RESTING, BANNED = (did(name) for name in ("heron", "otter", "gone", "resting", "banned"))
LONG_AGO = datetime(2026, 1, 1, tzinfo=UTC)


def uri(author, key, collection=POST):
    return f"at://{author}/{collection}/{key}"


def run_of(folder, source, posts, followed=()):
    """A run whose study names a source on loopback."""
    live = Live(folder, followed)
    live.window([{"time": LONG_AGO} | row for row in posts], [watch(account) for account in followed])
    lines = (f"{key} = {value!r}" for key, value in (source | {"patience": 0.1}).items())
    head = live.study.read_text().partition("[source]")[0]
    live.study.write_text(f"{head}[source]\n" + "\n".join(lines))
    return live


def stored(live):
    return {row["id"] for row in rows_of(live.path, "posts")}


@pytest.fixture
def api():
    with closing(Api()) as api:
        yield api


@pytest.fixture
def bluesky(api, tmp_path):
    def repost(key, original):
        target = original.split("/")[2]
        return post(uri(HERON, key, REPOST), HERON, kind="repost", original=original, target=target)

    kept = [post(uri(HERON, number), HERON) for number in range(30)]
    kept += [post(uri(OTTER, "reply"), OTTER), repost("kept", uri(OTTER, "unstored"))]
    kept += [post(uri(HERON, "quote"), HERON, quoted=uri(OTTER, "withdrawn"), attached="a secret")]
    resting = [post(uri(RESTING, 1), RESTING), post(uri(BANNED, 1), BANNED), repost("resting", uri(RESTING, 1))]
    orphaned = [repost("orphan", uri(OTTER, "withdrawn")), post(uri(GONE, 1), GONE, "a secret")]
    for address in [uri(OTTER, "unstored"), *(row["id"] for row in kept + resting + orphaned)]:
        api.add_record(address, {"text": "flood"})
    api.statuses = {GONE: "deleted", RESTING: "deactivated", BANNED: "takendown"}
    deleted = [*orphaned, post(uri(HERON, "deleted"), HERON, "a secret"), repost("undone", uri(OTTER, "unstored"))]
    recent = [post(uri(HERON, "unindexed"), HERON, time=datetime.now(UTC))]
    source = {"type": "bluesky", "hosts": "ws://127.0.0.1:1", "api": api.url}
    live = run_of(tmp_path, source, kept + resting + deleted + recent, [HERON])
    live.kept, live.resting = ({row["id"] for row in rows} for rows in (kept + recent, resting))
    return live


def test_only_what_bluesky_confirms_gone_is_removed(bluesky, api):
    before = stored(bluesky)
    assert "Checked 40 posts: 4 would be removed." in command("recheck", bluesky.study, "--dry-run")
    assert stored(bluesky) == before

    said = command("recheck", bluesky.study)
    assert stored(bluesky) == bluesky.kept | bluesky.resting
    for part in ("Checked 40 posts: 4 removed.", "Kept 3 posts of accounts", "Left 1 post newer than 1h"):
        assert part in said
    assert files_holding(bluesky.path, "a secret") == []
    assert not any(REPOST in address for batch in api.asked("getPosts") for address in batch)

    assert "3 removed" in command("recheck", bluesky.study, "--unavailable")
    assert stored(bluesky) == bluesky.kept


def test_it_names_the_authors_and_flags_whoever_asks_to_be_hidden(bluesky, api):
    command("recheck", bluesky.study)
    handles = {row["account"]: row["handle"] for row in rows_of(bluesky.path, "profiles")}
    assert handles == {HERON: "heron.example.org", OTTER: "otter.example.org"}
    api.labels[OTTER] = [HIDDEN]
    command("recheck", bluesky.study)
    assert {row["account"] for row in rows_of(bluesky.path, "profiles") if row["labels"] == [HIDDEN]} == {OTTER}


def test_the_wish_of_a_recent_posts_author_is_learned_too(api, tmp_path):
    posts = [post(uri(HERON, 1), HERON, kind="reply", target=OTTER, time=datetime.now(UTC))]
    live = run_of(tmp_path, {"type": "bluesky", "hosts": "ws://127.0.0.1:1", "api": api.url}, posts)
    api.labels = {api.add_account(HERON): [HIDDEN], api.add_account(OTTER): []}
    command("recheck", live.study)
    assert {row["account"]: row["labels"] for row in rows_of(live.path, "profiles")} == api.labels


@pytest.mark.parametrize(
    ("method", "status"),
    [("getProfiles", 503), ("getPosts", 429), ("getPosts", 200), ("getRecord", 400), ("getProfile", 500)],
)
def test_a_failed_call_deletes_nothing(method, status, bluesky, api):
    before, api.refusals[method] = stored(bluesky), status
    with pytest.raises(EarshotError, match=r"The check stopped.*Nothing was removed"):
        command("recheck", bluesky.study)
    assert stored(bluesky) == before
    assert not rows_of(bluesky.path, "deletions")


def test_a_server_that_knows_nobody_does_not_empty_the_run(api, tmp_path):
    source = {"type": "bluesky", "hosts": "ws://127.0.0.1:1", "api": api.url}
    live = run_of(tmp_path, source, [post(uri(HERON, number), HERON) for number in range(100)])
    with pytest.raises(EarshotError, match=r"all of 100 posts seem gone.*--force"):
        command("recheck", live.study)
    assert len(stored(live)) == 100
    assert "100 removed" in command("recheck", live.study, "--force")


def test_a_replay_is_rechecked_once_its_platform_is_named(api, tmp_path):
    posts = [post(uri(HERON, day), HERON, time=f"2026-01-0{day}T00:00:00Z") for day in (1, 2, 3)]
    (tmp_path / "posts.jsonl").write_text("\n".join(map(json.dumps, posts)))
    run = replay(tmp_path / "posts.jsonl", tmp_path / "run", window="1d", keywords=["climate"])
    api.add_record(uri(HERON, 3), {"text": "on the climate"})
    with pytest.raises(EarshotError, match="--source"):
        command("recheck", run)
    with pytest.raises(EarshotError, match="None of the run's posts"):
        command("recheck", run, "--source", "x", "--api", api.url)
    assert "1 removed" in command("recheck", run, "--source", "bluesky", "--api", api.url)
    assert [row["id"] for row in rows_of(run, "posts")] == [uri(HERON, 3)]
    assert [row["handle"] for row in rows_of(run, "profiles")] == ["heron.example.org"]


@pytest.fixture
def x(monkeypatch, tmp_path):
    monkeypatch.setenv("X_BEARER_TOKEN", TOKEN)
    with closing(XApi([])) as api:
        reasons = {"1": "deleted", "2": "protected", "3": "suspended", "4": "scrub_geo", "90": "bounced"}
        api.compliance = {name: {"action": "delete", "reason": reason} for name, reason in reasons.items()}
        api.compliance |= {"5": {"action": "scrub_geo", "reason": "scrub_geo"}, "6": {"action": "rehydrate"}}
        api.compliance["7"] = {"error": "invalid_id"}
        posts = [post(str(number), user(1)) for number in range(1, 9)]
        api.live = run_of(tmp_path, api.settings(), [*posts, post("9", user(1), kind="repost", original="90")])
        yield api


@pytest.mark.parametrize("same_host", [False, True])
def test_x_is_asked_through_a_compliance_job_and_its_token_goes_nowhere_else(same_host, x):
    if same_host:
        x.transfers_at = x.url
    assert "Checked 9 posts: 4 removed." in command("recheck", x.live.study)
    assert stored(x.live) == {"4", "5", "6", "7", "8"}
    assert [(job["type"], len(job["ids"])) for job in x.jobs.values()] == [("tweets", 10)]


@pytest.mark.parametrize(
    ("failure", "message"), [("failed", "ended as 'failed'"), ("credit", "credit is spent"), ("upload", "HTTP 503")]
)
def test_a_failed_job_deletes_nothing_and_leaves_room_for_the_next(failure, message, x, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(x, "job_outcome", "failed")
        broken.setattr(x, "refusals", {JOBS: 402} if failure == "credit" else {})
        broken.setattr("pipeline.connectors.x.RETRIES", 1)
        if failure == "upload":
            broken.setattr(x, "transfer", lambda request: request.reply(503, b""))
        with pytest.raises(EarshotError, match=f"{message}.*Nothing was removed") as raised:
            command("recheck", x.live.study)
    assert "signed" not in str(raised.value)
    assert len(stored(x.live)) == 9
    assert "4 removed" in command("recheck", x.live.study)

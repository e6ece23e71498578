import json
import math
import re
import shlex
import tomllib

import pytest

from pipeline.config.settings import ReplayOptions, Settings
from pipeline.experiments.compare.comparison import BEST_FIXED, CEILING, Entry, Trial, verdicts
from pipeline.experiments.compare.contest import compare, contenders
from policy_state.errors import EarshotError
from tests.support import earshot

ONE, THREE = math.tanh(0.1), math.tanh(0.3)


def recording(folder, posts):
    """Each post is an hour, an author, a text, and perhaps the account that it answers."""
    path = folder / "posts.csv"
    lines = [
        f"p{number},{author},{text},2024-05-{1 + hour // 24:02}T{hour % 24:02}:30:00Z,"
        + (f"reply,{target[0]}" if target else "post,")
        for number, (hour, author, text, *target) in enumerate(posts)
    ]
    path.write_text("\n".join(["id,author,text,time,kind,target", *lines]))
    return str(path)


@pytest.fixture
def tiny(tmp_path):
    posts = [(0, "ann", "rain"), (0, "bob", "sun"), (1, "ann", "rain"), *[(1, "cy", "rain")] * 9]
    posts += [(2, "ann", "rain"), *[(2, "bob", "rain")] * 3, (4, "bob", "rain", "ann"), (4, "bob", "rain", "dee")]
    return recording(tmp_path, [*posts, (5, "ann", "rain")])


def entries_of(path, *, policies=(), repeats=1, other_k=(), reading=ReplayOptions(), **settings):  # noqa: B008
    settings = Settings.of(**{"keywords": ["rain"], "window": "1h", "k": 1} | settings)
    found = compare([path], settings, reading, policies=policies, repeats=repeats, other_k=other_k, other_window=())
    return {entry.label: entry for entry in found.entries}


@pytest.mark.parametrize("batch_size", [100_000, 2])
def test_hindsight_counts_an_account_only_after_its_discovery(tiny, batch_size):
    entries = entries_of(tiny, other_k=[2], reading=ReplayOptions(batch_size=batch_size))
    fixed, ceiling = entries[BEST_FIXED], entries[CEILING]
    assert fixed.runs[0].cumulative_reward == pytest.approx([n * ONE for n in (0, 0, 1, 2, 2, 3, 4)], abs=1e-4)
    assert (fixed.runs[0].on_topic, fixed.runs[0].turnover, fixed.share_of_best_fixed) == (4, 0, 1)
    assert ceiling.rewards == pytest.approx([3 * ONE + THREE])
    assert [entry.other_k[0].reward for entry in (fixed, ceiling)] == pytest.approx([4 * ONE + THREE] * 2)


def test_with_discovery_by_interactions_hindsight_knows_everyone(tiny, tmp_path):
    (tmp_path / "seeds.txt").write_text("bob\n")
    entries = entries_of(tiny, discover="interactions", seeds=str(tmp_path / "seeds.txt"))
    assert entries[BEST_FIXED].rewards == pytest.approx([math.tanh(0.9)])
    assert entries[CEILING].rewards == pytest.approx([3 * ONE + THREE + math.tanh(0.9)])


@pytest.mark.parametrize("reward", ["topic", "activity", "novelty"])
def test_nothing_beats_the_ceiling_and_a_policy_that_cannot_run_says_why(tiny, reward):
    entries = entries_of(tiny, policies=["all"], reward=reward, k=2)
    assert all(max(entry.rewards) <= entries[CEILING].rewards[0] + 1e-9 for entry in entries.values() if entry.runs)
    assert all(bool(entry.runs) != bool(entry.failure) for entry in entries.values())
    assert "--model" in entries["linucb"].failure


def test_a_policy_that_meets_too_many_accounts_is_reported(tiny, monkeypatch):
    monkeypatch.setattr("policy_state.policies.indices.Cucb.account_limit", 2)
    entries = entries_of(tiny, policies=["cucb", "hybrid"])
    assert "cannot handle more than 2 accounts" in entries["cucb"].failure
    assert list(entries)[-1] == "cucb"
    assert entries["hybrid"].runs


def test_a_topic_that_matches_nothing_is_refused(tiny):
    with pytest.raises(EarshotError, match="0 of 19 posts are on topic"):
        entries_of(tiny, keywords=["snow"])


def test_parameters_reach_the_policies_that_have_them_and_never_a_baseline():
    field = contenders(["hybrid", "epsilon-greedy", "cucbv:a=2:c=3", "random"], Settings.of(set={"c": "0.5"}))
    assert {label: own.rules.params for label, own in field.items()} == {
        "hybrid": {},
        "epsilon-greedy": {"c": "0.5"},
        "cucbv:a=2:c=3": {"a": "2", "c": "3"},
        "greedy": {"c": 0},
        "random": {},
    }
    assert list(contenders([], Settings())) == ["hybrid", "greedy", "random"]
    assert list(contenders(["moss"], Settings.of(policy="cucb"))) == ["cucb", "moss", "greedy", "random"]


@pytest.mark.parametrize(
    ("listed", "shared", "message"),
    [
        (["hybird"], {}, "no policy named 'hybird'"),
        (["cucbv:c"], {}, "NAME:PARAMETER=VALUE"),
        (["cucbv:a=1", "c=2"], {}, "NAME:PARAMETER=VALUE"),
        (["cucbv:z=1"], {}, "Bad parameter for the policy cucbv"),
        (["hybrid"], {"c": "1"}, "--set c: no listed policy"),
    ],
)
def test_a_mistake_in_the_list_is_named(listed, shared, message):
    with pytest.raises(EarshotError, match=message):
        contenders(listed, Settings.of(set=shared))


def test_verdicts_say_who_loses_and_what_is_too_close_to_call():
    def entry(label, *rewards):
        runs = [Trial(k=1, reward=reward, cumulative_reward=[]) for reward in rewards]
        role = "baseline" if label in ("greedy", "random") else "policy"
        return Entry(label=label, role=role, runs=runs, share_of_best_fixed=0.5)

    greedy, random = entry("greedy", 20, 22), entry("random", 9, 11)
    assert verdicts([entry("a", 30, 31), greedy, entry("b", 10, 12), random, entry("c", 1, 2)], "reward") == [
        "a earns the most.",
        "b loses to greedy, and is not clearly better than random.",
        "c loses to greedy and random.",
    ]
    assert verdicts([entry("a", 19, 25), greedy, random], "reward") == [
        "a and greedy earn the most, and are too close to tell apart.",
        "a is not clearly better than greedy.",
    ]


def test_a_few_posts_more_on_a_rare_topic_are_no_clear_lead_even_if_every_seed_agrees():
    def entry(label, role, stretches):
        curve = [sum(at < end for at in stretches) for end in range(101)]
        run = Trial(k=1, reward=0, cumulative_reward=[], on_topic=len(stretches), cumulative_on_topic=curve)
        return Entry(label=label, role=role, runs=[run] * 3)

    policy = entry("a", "policy", range(8))
    assert verdicts([entry("b", "rival", range(2, 13)), policy], "on_topic")[1] == "a is not clearly better than b."
    assert verdicts([entry("b", "rival", range(2, 30)), policy], "on_topic")[1] == "a loses to b."


def test_a_frozen_list_that_does_as_well_is_recommended_over_the_bandit(tmp_path, monkeypatch):
    (tmp_path / "past").mkdir()
    pilot = recording(tmp_path / "past", [(0, "ann", "rain"), (1, "ann", "rain"), (1, "bob", "rain")])
    posts = [(hour, author, text) for hour in range(2, 50) for author, text in [("ann", "rain"), ("bob", "sun")]]
    settings = Settings.of(keywords=["rain"], window="1h", k=1, reward="count", pilot=pilot, discover="interactions")
    found = compare([recording(tmp_path, posts)], settings, ReplayOptions(), other_k=(), other_window=())
    (frozen,) = (entry for entry in found.entries if entry.role == "rival")
    assert (frozen.label, frozen.recall, frozen.values("messages")) == ("latest-search", 1, [48] * 3)
    assert found.recommendation[0].startswith("A bandit does not pay here, so use latest-search.")
    assert 'policy = "latest-search"' in found.study_keys
    assert Settings.of(**tomllib.loads("\n".join(found.study_keys))) == settings.but(policy="latest-search")
    monkeypatch.chdir(tmp_path)
    earshot(*shlex.split(found.command)[1:])
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["total_reward"] == frozen.rewards[0] == 48


def test_each_rival_follows_its_own_rule(tmp_path):
    # Ann is on topic for three days, and Bob from then on. Only Bob's reply in hour 75 ties them together.
    posts = [(hour, "ann" if hour < 72 else "bob", "rain") for hour in range(240)] + [(75, "bob", "rain", "ann")]
    path, seeds = recording(tmp_path, posts), tmp_path / "seeds.txt"
    seeds.write_text("ann\n")
    own = {"discover": "interactions", "reward": "count", "hears": "own", "policies": ["random"]}
    scan = entries_of(path, **own | {"discover": "topic"})
    searching = entries_of(path, seeds=str(seeds), search_every="2d", **own)
    assert searching["latest-search"].values("on_topic") == [72 + 144]  # the search of hour 96 has one more of Bob's
    assert searching["random"].mean("on_topic") > 72  # it too hears of Bob, though only through the searches
    assert 71 + 140 < scan["recent-leaders"].mean("on_topic") < 240
    snowball = entries_of(path, discover="interactions", seeds=str(seeds), k=2, policies=["random"])["snowball"]
    assert snowball.values("on_topic") == [72 + 1 + 164]


def test_a_weekly_search_is_advised_where_it_would_find_more(tmp_path):
    path = recording(tmp_path, [(hour, "ann" if hour < 24 else "bob", "rain") for hour in range(0, 400, 4)])
    (tmp_path / "seeds.txt").write_text("ann\n")
    seeds = str(tmp_path / "seeds.txt")
    settings = Settings.of(keywords=["rain"], window="4h", k=2, seeds=seeds, discover="interactions")
    found = compare([path], settings, ReplayOptions(), repeats=1, other_k=(), other_window=())
    assert "If you can search every week, add --search-every 7d: hybrid then brought 64." in found.recommendation


def test_the_command_agrees_with_replay_and_writes_an_inert_page(tmp_path):
    posts = [(hour, f"u{n}", "rain" if hour % (n + 2) else "sun") for hour in range(40) for n in range(hour % 5, 30, 3)]
    hostile = "<script>$x^{"
    study = [recording(tmp_path, posts), "--keywords", f"rain,{hostile}", "--window", "1h", "--k", 4]
    study += ["--sample-rate", 0.2]
    out = tmp_path / "out"
    policies = f"hybrid,linucb,static:accounts={hostile}"
    done = earshot("compare", *study, "--policies", policies, "--repeats", 2, "--workers", 2, "--out", out)
    assert "linucb could not run" in done.stdout
    assert f"static:accounts={hostile} loses to" in done.stdout

    earshot("replay", *study, "--seed", 1, "--out", tmp_path / "run")
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    entries = {entry["label"]: entry for entry in json.loads((out / "compare.json").read_text())["entries"]}
    assert [run["seed"] for run in entries["hybrid"]["runs"]] == [0, 1]
    assert entries["hybrid"]["runs"][1]["reward"] == pytest.approx(summary["total_reward"])
    assert [run["k"] for run in entries["hybrid"]["other_k"]] == [1, 16]
    assert [run["window"] for run in entries["hybrid"]["other_windows"]] == ["15m", "4h"]
    earshot("replay", *study, "--window", "4h", "--out", tmp_path / "slow")
    slow = json.loads((tmp_path / "slow" / "summary.json").read_text())
    assert entries["hybrid"]["other_windows"][1]["reward"] == pytest.approx(slow["total_reward"])

    page = (out / "compare.html").read_text()
    assert page.count("<svg") == 5
    assert "Posts matching “rain” or “&lt;script&gt;$x^{”" in page
    assert "<script" not in page + (out / "compare.svg").read_text()
    assert set(re.findall(r'(?:href|src)="([^#][^"]*)"', page)) == {"data:,"}

    assert "--overwrite" in earshot("compare", *study, "--out", out, expect=2).stderr
    assert "is a file" in earshot("compare", *study, "--out", out / "compare.json", expect=2).stderr

"""Flags, study files and Python keywords are three spellings of the same keys."""

import msgspec
import pytest

import earshot
from pipeline.config.keys import as_keys, from_keys, keys_of
from pipeline.config.settings import Settings
from pipeline.connectors.registry import load_study
from policy_state import EarshotError, Listener, Rules, snapshot
from policy_state.rules import Changes, changeable
from tests import support

GIVEN = {"keywords": ["flood"], "k": 7, "window": "90m", "stay": "6h", "weights": {"own_post": 2.0}, "set": {"c": 1}}


def study_with(tmp_path, lines="", source='type = "bluesky"'):
    (tmp_path / "study.toml").write_text(f'keywords = "flood"\n{lines}\n[source]\n{source}\n')
    return load_study(str(tmp_path / "study.toml"))


def test_keys_reach_their_rules_and_are_written_back_as_they_were_given():
    settings = Settings.of(**GIVEN)
    rules = settings.rules
    assert (rules.k, rules.window_seconds, rules.stay_seconds, rules.params) == (7, 5400, 21600, {"c": 1})
    assert (rules.weights, settings.topic.keywords) == ((2, 0, 0, 0.1, 0.1), ["flood"])
    assert GIVEN.items() <= as_keys(settings).items()
    assert from_keys(Settings, as_keys(settings)) == settings
    assert settings.but(k=9, stay=None).rules == msgspec.structs.replace(rules, k=9, stay_seconds=0)


def test_every_rule_but_the_models_own_is_a_key_with_help():
    keys = keys_of(Settings).values()
    assert set(Rules.__struct_fields__) - {key.field for key in keys} == {"dimensions"}
    assert all(key.description for key in keys)


def test_a_warm_start_may_change_all_of_the_sample_and_all_that_an_amendment_may():
    assert {"sample_rate", "sample_unit", *changeable(Changes.BY_AMENDMENT)} < set(changeable(Changes.AT_WARM_START))
    assert not {"policy", "params", "window_seconds", "reward"} & set(changeable(Changes.AT_WARM_START))


def test_the_letter_case_of_a_choice_does_not_matter(tmp_path):
    lines = 'reward = "Count"\nmatch = "LOOSE"\npolicy = "KL-UCB"\n[kafka]\ncompression = "LZ4"'
    study = study_with(tmp_path, lines, 'type = "Bluesky"\nmode = "Unfiltered"')
    assert (study.rules.reward, study.topic.match, study.rules.policy) == ("count", "loose", "kl-ucb")
    assert (study.source, study.kafka.compression) == ({"type": "bluesky", "mode": "unfiltered"}, "lz4")


def test_an_unknown_choice_lists_the_allowed_ones_however_it_is_given(tmp_path):
    allowed = "'posts'; it must be activity, count, novelty or topic"
    said = support.earshot("replay", "a.csv", "--out", tmp_path, "--reward", "posts", expect=2).stderr
    assert f"--reward is {allowed}" in said
    with pytest.raises(EarshotError, match=allowed):
        earshot.replay("a.csv", out=tmp_path, reward="posts")
    with pytest.raises(EarshotError, match=allowed):
        study_with(tmp_path, 'reward = "posts"')
    with pytest.raises(EarshotError, match=r"\[source\]: `mode` is 'all'; it must be filtered or unfiltered"):
        study_with(tmp_path, source='type = "bluesky"\nmode = "all"')


@pytest.mark.parametrize("comma", [",", "\N{ARABIC COMMA}", "\N{FULLWIDTH COMMA}", "\N{IDEOGRAPHIC COMMA}"])
def test_a_list_is_split_at_the_comma_of_any_script(comma):
    assert Settings.of(keywords=f"flood{comma} storm").topic.keywords == ["flood", "storm"]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("window = 900", 'window needs a unit, as in "900s"'),
        ("stay = 2", "stay needs a unit"),
        ("k = 0", "`k` cannot be used: Expected `int` >= 1"),
        ("weights = { post = 1 }", "there is no kind 'post'"),
        ("stay_seconds = 60", "no setting `stay_seconds`"),
        ("[kafka]\nserver = 'a:1'", "Did you mean `servers`"),
        ("[kafka]\nk = 3", "move `k` up"),
    ],
)
def test_a_mistake_in_a_study_file_is_named(lines, cause, tmp_path):
    with pytest.raises(EarshotError, match=cause):
        study_with(tmp_path, lines)


def test_too_few_known_accounts_for_k_are_refused_and_a_stored_listener_is_given_room():
    with pytest.raises(EarshotError, match="at least twice k"):
        Rules(k=20, known_limit=10)
    header, arrays = snapshot.unpack(Listener(Rules(k=20, policy="random")).to_bytes())
    header["rules"]["known_limit"] = 10
    listener = Listener.from_bytes(snapshot.pack(header, arrays))
    listener.add([f"a{number}" for number in range(100)])
    assert [len(set(listener.choose(window).accounts)) for window in range(3)] == [20, 20, 20]

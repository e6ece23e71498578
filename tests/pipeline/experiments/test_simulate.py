"""The two commands, and small seeded versions of the orderings that the full experiments show."""

import csv
import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from matplotlib.image import imread
from scipy.stats import sem

from pipeline.experiments.published import EXPERIMENTS
from pipeline.experiments.simulation import World, outcomes, run_setting
from policy_state import policy_names
from tests.support import earshot

# Experiment, setting, windows, seeds, and chains of players from best to worst.
ORDERINGS = [
    (
        "noisy-profiles",
        "sigma=1",
        200,
        2,
        ["samp-linucb p=1 > samp-linucb p=0.05 > moss > cucb > cucbv", "samp-linucb p=0 > moss"],
    ),
    (
        "hidden-contexts",
        "k=5",
        600,
        1,
        [
            "hidden-linucb p=1 > hidden-linucb p=0.5 > hidden-linucb p=0 > hidden-linucb p=0.1 > cucb > cucbv > random",
            "hidden-linucb p=0 > moss",  # at p=0.1 it needs the full 5,000 windows to pass moss
        ],
    ),
    (
        "relational",
        "radius, k=15",
        300,
        1,
        ["oracle > full information > relational-ts > state-ts d=8 > state-ts d=2 > cucb > sliding-window-ucb"],
    ),
    ("relational-large", "radius, k=100", 75, 1, ["oracle > state-ts d=10 > state-ts d=5 > cucb"]),
    ("periodic", "k=50", 1500, 1, ["state-ts d=4 > state-ts d=2 > discounted-ucb"]),
    ("periodic", "k=50, variants", 350, 1, ["state-ts d=4 > state-ts d=4 no account memory > state-ts d=4 no memory"]),
    ("periodic-mixed", "k=50", 2000, 1, ["state-ts d=4 tuned > cucbv"]),
    ("periodic-small", "k=15", 600, 1, ["state-ts d=4 tuned > discounted-ucb > relational-ts"]),
    ("poisson", "k=1", 1200, 1, ["kl-ucb poisson > empirical-kl-ucb > kl-ucb bernoulli > cucbv > cucb"]),
    ("discovery", "N=500", 1000, 1, ["oracle > good-ucb > round robin"]),
]


@pytest.mark.parametrize(("name", "label", "windows", "seeds", "chains"), ORDERINGS, ids=[row[0] for row in ORDERINGS])
def test_ordering(name, label, windows, seeds, chains):
    experiment, chains = EXPERIMENTS[name], [chain.split(" > ") for chain in chains]
    (setting,) = (setting for setting in experiment.settings if setting.label == label)
    players = {player: setting.players[player] for chain in chains for player in chain}
    result = run_setting(replace(setting, windows=windows, players=players), experiment.measure, seeds)
    totals = {player: curves[:, -1].mean() for player, curves in result.curves.items()}
    sign = 1 if experiment.measure == "reward" else -1
    for chain in chains:
        for better, worse in pairwise(chain):
            assert sign * totals[better] > sign * totals[worse], totals


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_player_of_every_setting_plays(name):
    experiment = EXPERIMENTS[name]
    for setting in experiment.settings:
        result = run_setting(replace(setting, windows=3), experiment.measure, seeds=1)
        assert result.marks == [1, 2, 3]
        assert np.isfinite([result.curves[player] for player in setting.players]).all()


def test_outcomes_worked_by_hand():
    world = World(rewards=np.array([[1.0, 2, 3]] * 3), expected=np.array([[0.5, 0.1, 0.2]] * 3))
    history = [np.array([0, 2]), np.array([0, 1]), np.array([], int)]
    assert outcomes(world, 2, history, "reward").tolist() == [4, 3, 0]
    assert outcomes(world, 2, history, "regret") == pytest.approx([0, 0.1, 0.7])
    repeating = replace(world, items=np.array([[7, 8, 9]] * 3, np.uint64))
    assert outcomes(repeating, 2, history, "reward").tolist() == [4, 2, 0]


def test_simulate_writes_a_table_and_a_plot_and_keeps_them(tmp_path):
    command = "simulate", "poisson", "--seeds", 3, "--windows", 60, "--out", tmp_path / "new" / "folder"
    printed, out = earshot(*command).stdout, command[-1]
    lines = list(csv.DictReader((out / "results.csv").read_text().splitlines()))
    (setting,) = json.loads((out / "results.json").read_text())["settings"]
    totals = [np.array(setting["totals_by_seed"][line["policy"]]) for line in lines]

    assert (len(lines), setting["windows"], len(totals[0])) == (7, 60, 3)
    assert [float(line["mean"]) for line in lines] == pytest.approx(sorted(map(np.mean, totals)))
    assert float(lines[0]["standard_error"]) == pytest.approx(sem(totals[0]))
    assert float(lines[0]["gap_standard_error"]) == pytest.approx(sem(totals[1] - totals[0]))
    assert f"{totals[0].mean():.1f} ± {sem(totals[0]):.1f}" in printed
    assert imread(out / "curves.png").std() > 0
    assert "--overwrite" in earshot(*command, expect=2).stderr


def test_help_and_errors_name_every_experiment(tmp_path):
    refusal = earshot("simulate", "nonesuch", "--out", tmp_path / "out", expect=2).stderr
    usage = "".join(earshot("simulate", "--help").stdout.split())
    assert all(name in refusal and name in usage for name in EXPERIMENTS)
    assert not (tmp_path / "out").exists()


def test_policies_lists_every_parameter_with_its_default():
    listed = {policy["name"]: policy for policy in json.loads(earshot("policies", "--json").stdout)}
    assert list(listed) == policy_names()
    assert listed["cucbv"]["parameters"]["c"].items() >= {"type": "number", "minimum": 0, "default": 1}.items()
    assert (listed["linucb"]["needs_contexts"], listed["relational-ts"]["account_limit"]) == (True, 500)
    text = earshot("policies").stdout
    for name, policy in listed.items():
        assert name in text
        assert policy["summary"]
        assert all(f"{field}=" in text and schema["description"] for field, schema in policy["parameters"].items())

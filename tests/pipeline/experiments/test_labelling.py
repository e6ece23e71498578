"""`earshot label`, in a terminal, by spreadsheet and on a study's own stream; and `Topic.to_label`."""

import io
import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import closing
from itertools import product

import pandas as pd
import pytest

import earshot as api
from pipeline.experiments.preview import write_answers
from tests.pipeline.connectors.bluesky.support import TALKERS, table
from tests.pipeline.connectors.jetstream import Network
from tests.pipeline.experiments.test_preview import label, posts_file
from tests.pipeline.runs import Live, files_holding, post
from tests.pipeline.studies import edit, wait_for, write_study
from tests.support import EARSHOT, earshot
from transforms.classify.answers import Answer, load_answers, wording

pytest.importorskip("onnxruntime", reason="needs the embeddings extra")

# The description takes the showers too, and only answers can say that they are not meant.
FLOODS = ["The river has flooded {}", "Sandbags are going up in {}", "Homes evacuated as water rises in {}"]
OTHERS = ["Light rain showers later in {}", "A new bakery opens in {}", "Cup final tonight in {}", "=Rents rise in {}"]
TOWNS = ["York", "Leeds", "Hull", "Bath", "Derby", "Exeter", "Perth", "Cork", "Ely", "Luton", "Dover", "Wigan"]
TEXTS = [frame.format(f"{side} {town}") for frame, town, side in product(FLOODS + OTHERS, TOWNS, ["north", "south"])]
DESCRIBED = ("--describe", "Floods and rain")


def is_flood(text):
    return any(frame.partition("{")[0] in text for frame in FLOODS)


class Person(io.StringIO):
    """Standard input that answers the question last printed, and then stops."""

    def __init__(self, count):
        super().__init__()
        self.left = count

    def readline(self):
        self.left -= 1
        question = re.findall(r"(?m)^\d+\. (.*)", sys.stdout.getvalue())[-1]
        return "q\n" if self.left < 0 else "y\n" if is_flood(question) else "n\n"


@pytest.fixture
def posts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return posts_file(tmp_path, TEXTS)


def test_answers_teach_the_topic_and_tests_measure_it(posts, monkeypatch):
    monkeypatch.setattr(sys, "stdin", Person(48))
    shown = earshot("label", posts, *DESCRIBED, "--examples", "answers.csv").stdout
    answers = load_answers("answers.csv")
    assert len({row.text for row in answers}) == 48
    assert all(row.label == is_flood(row.text) and TEXTS[int(row.id)] == row.text for row in answers)
    assert sum(row.is_test for row in answers) == 12
    assert re.findall(r"has (\d+) answers.*\n  Precision: .*\n  Recall: ", shown) == ["24", "48", "48"]

    truth = list(map(is_flood, TEXTS))
    taught = api.topic(describe=DESCRIBED[1], examples="answers.csv")
    assert (api.topic(describe=DESCRIBED[1])(TEXTS) == truth).mean() < 0.9
    assert (taught(TEXTS) == truth).mean() > 0.98
    write_answers("flipped.csv", [row._replace(label=not row.label) if row.is_test else row for row in answers])
    assert (api.topic(describe=DESCRIBED[1], examples="flipped.csv").scores(TEXTS) == taught.scores(TEXTS)).all()

    monkeypatch.setattr(sys, "stdin", Person(24))
    earshot("label", posts, *DESCRIBED, "--examples", "answers.csv")
    assert len({row.text for row in load_answers("answers.csv")}) == 72


def test_skip_and_undo(posts, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("u\ny\n?\nu\nNo\ns\ny\ny\nu\n"))
    asked = re.findall(r"(?m)^(\d)\. (.*)", earshot("label", posts, *DESCRIBED, "--examples", "a.csv").stdout)
    assert "".join(number for number, _ in asked) == "112123454"
    assert [(row.text, row.label) for row in load_answers("a.csv")] == [
        (dict(asked)["1"], False),
        (dict(asked)["3"], True),
    ]


def test_at_a_terminal_one_key_answers_and_a_kill_loses_nothing(posts):
    keyboard, terminal = pty.openpty()
    command = [*EARSHOT, "label", posts, *DESCRIBED, "--examples", "a.csv"]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, text=True) as process:
        for number in ("1. ", "2. "):
            next(line for line in process.stdout if line.startswith(number))
            if number == "1. ":
                wait_for(lambda: not termios.tcgetattr(terminal)[3] & termios.ICANON, "the question")
                os.write(keyboard, b"y")
        process.kill()
    assert [row.label for row in load_answers("a.csv")] == [True]


def test_two_peoples_sheets_give_their_agreement_and_the_answers_that_they_share(posts):
    for sheet in ("ann.csv", "bob.csv"):
        earshot("label", posts, *DESCRIBED, "--examples", "a.csv", "--out", sheet, "--size", 40)
    rows = label("ann.csv", is_flood)
    assert all(row["id"].startswith("'") and not row["text"].startswith("=") for row in rows)
    label("bob.csv", lambda text: is_flood(text) or "showers" in text)
    from sklearn.metrics import cohen_kappa_score

    ann, bob = ([row.label for row in load_answers(sheet)] for sheet in ("ann.csv", "bob.csv"))
    agreed = sum("showers" not in row["text"] for row in rows)
    shown = earshot("label", *DESCRIBED, "--examples", "a.csv", "--answers", "ann.csv", "--answers", "bob.csv").stdout
    assert f"They agree on {agreed} of 40 posts; Cohen's kappa is {cohen_kappa_score(ann, bob):.2f}." in shown
    assert len(load_answers("a.csv")) == agreed < 40
    earshot("label", *DESCRIBED, "--examples", "a.csv", "--answers", "ann.csv")
    assert len(load_answers("a.csv")) == 40


def test_a_table_of_ones_own_is_never_rewritten(posts, tmp_path):
    (mine := tmp_path / "mine.csv").write_text(content := "text,label,notes\nThe river flooded,yes,sure\n")
    assert "would lose" in earshot("label", posts, "--examples", mine, expect=2).stderr
    earshot("label", "--examples", "a.csv", "--answers", mine)
    assert (mine.read_text(), len(load_answers("a.csv"))) == (content, 1)
    assert "--describe" in earshot("label", posts, "--examples", "b.csv", expect=2).stderr


def test_a_bluesky_topic_is_taught_before_any_capture(tmp_path, monkeypatch):
    with closing(Network(TALKERS)) as network:
        network.saying = TEXTS[0]
        study = write_study(tmp_path, None, table(network, mode="unfiltered"), describe="Floods", examples="a.csv")
        monkeypatch.setattr(sys, "stdin", Person(9))
        monkeypatch.setattr("pipeline.cli.label._POOL", 20)
        assert "`earshot amend` applies" in earshot("label", study).stdout
        edit(study, "unfiltered", "filtered")
        assert "hears only followed accounts" in earshot("label", study, expect=2).stderr
    [answer] = load_answers(str(tmp_path / "a.csv"))
    assert (answer.label, answer.text, answer.author in TALKERS) == (True, TEXTS[0], True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "study.toml"]


def test_a_runs_posts_can_be_labelled_and_forget_reaches_the_answers(tmp_path, monkeypatch):
    write_answers(str(tmp_path / "a.csv"), [Answer(True, "The river is over its banks")])
    live = Live(tmp_path, keywords=[], examples="a.csv").window(
        [post("1", "ann", TEXTS[0]), post("2", "bob", TEXTS[-1])]
    )
    monkeypatch.setattr(sys, "stdin", Person(9))
    earshot("label", live.path, "--examples", tmp_path / "a.csv")
    assert "a.csv" in files_holding(tmp_path, TEXTS[0].lower())
    assert "Removed 1 answer" in earshot("forget", live.study, "ann").stderr
    assert not files_holding(tmp_path, TEXTS[0].lower())
    assert len(load_answers(str(tmp_path / "a.csv"))) == 2


def test_to_label_gives_back_what_it_is_given_without_repeats_or_known_posts():
    frame = pd.DataFrame(
        {"text": [*TEXTS, *(f"RT @ann: {text}" for text in TEXTS)]}, range(1000, 1000 + 2 * len(TEXTS))
    )
    topic = api.topic(describe="Floods")
    asked = topic.to_label(frame, 10)
    assert asked.equals(frame.loc[asked.index])
    assert topic.to_label(frame["text"], 10).equals(asked["text"])
    assert topic.to_label(list(frame["text"]), 10) == asked["text"].tolist()
    assert abs(topic.scores(asked[:9]) - topic.threshold).max() <= sorted(abs(topic.scores(TEXTS) - topic.threshold))[8]
    assert topic.scores(asked).iloc[9] > max(topic.scores(asked[:9]).max(), topic.threshold)
    taught = api.topic(describe="Floods", examples=asked.assign(label=asked["text"].map(is_flood)))
    assert sorted(map(wording, [*asked["text"], *taught.to_label(frame, 999)["text"]])) == sorted(map(wording, TEXTS))

"""A study whose topic is judged by meaning: what its run keeps, and what it says of the judge."""

import json
import zipfile
from pathlib import Path

import pandas as pd
import pytest

import earshot
from pipeline.connectors.registry import load_study
from pipeline.experiments.preview import write_answers
from pipeline.live.preparation import starting_state
from pipeline.store.checkpoints import load_checkpoint
from pipeline.store.orders import read_orders
from policy_state.errors import EarshotError
from tests import support
from tests.pipeline.runs import Live, Page, files_holding, post
from tests.pipeline.studies import edit, rows_of
from transforms.classify.analyser import forget_analysers, load_analyser
from transforms.classify.answers import Answer, load_answers
from transforms.classify.spec import TopicSpec

pytest.importorskip("onnxruntime", reason="needs the embeddings extra")

FLOOD, SOUP = "The river burst its banks and flooded the town", "This soup needs more salt"
LESSONS = (
    "label,text,use,drawn_from,out_of\nyes,A flood hit the valley\nyes,The weir overflowed\nno,Salt the soup well\n"
)
TESTS = f"yes,{FLOOD},test,matches,10\nno,{SOUP},test,the rest,90\nyes,My sofa is ruined,test,near misses,10\n"


def replayed(folder, **topic):
    texts = [FLOOD, SOUP, "https://example.org"] * 3
    times = pd.date_range("2024-03-01", periods=len(texts), freq="5min", tz="UTC")
    posts = pd.DataFrame({"id": range(len(texts)), "author": "ann", "text": texts, "time": times})
    return earshot.replay(posts, out=folder / "run", k=1, seeds=["ann"], discover="topic", **topic)


def test_a_run_stores_each_posts_score(tmp_path):
    posts = replayed(tmp_path, describe="Floods").posts
    scored = posts["text"] != "https://example.org"
    assert posts["score"].notna().tolist() == scored.tolist()
    assert posts["score"][scored].tolist() == earshot.topic(describe="Floods").scores(posts[scored]).tolist()


def test_the_methods_name_the_judge_and_its_figures_or_say_that_there_are_none(tmp_path):
    checksum = load_analyser(TopicSpec(describe="Floods")).meaning.embedder.checksum
    for name, answers, figures in [
        ("tested", LESSONS + TESTS, "On 3 labelled posts that it never learned from, its precision was 1.00"),
        ("untested", LESSONS, "No posts were held out to measure its precision and recall."),
    ]:
        (folder := tmp_path / name).mkdir()
        (folder / "labelled.csv").write_text(answers)
        replayed(folder, examples=folder / "labelled.csv")
        support.earshot("export", folder / "run", "--out", folder / "posts.csv")
        page, [note] = Page(folder / "run").text, folder.glob("posts*.md")
        for text in (page, " ".join(note.read_text().split())):
            assert (
                f"with WordLlama l2_supercat (checksum {checksum[:16]}), taught by 3 answers, at a threshold of 0.5."
                in text
            )
            assert figures in text
            assert checksum in text
        assert ("its recall 0.50" in page) == (name == "tested")
        assert "These count the posts that the model accepted, and not the topic itself" in page
        assert "counts and not estimates" not in page


def test_a_run_keeps_what_was_learned_from_examples_and_not_their_words(tmp_path):
    live = Live(tmp_path).window()
    (tmp_path / "labelled.csv").write_text(LESSONS + TESTS)
    edit(live.study, 'keywords = ["climate"]', 'examples = "labelled.csv"')
    support.earshot("amend", live.study)
    [order] = read_orders(live.run.path).values()
    assert files_holding(tmp_path, "overflowed") == ["labelled.csv"]
    (tmp_path / "labelled.csv").unlink()
    assert load_analyser(order.topic).fingerprint == order.fingerprint
    assert [(judge.answers, judge.tests) for judge in order.judges] == [(3, 3)]

    kept = Path(order.topic.examples)
    kept.write_bytes(kept.read_bytes().replace(b'"format_version":1', b'"format_version":2'))
    with pytest.raises(EarshotError, match="from a later Earshot"):
        earshot.topic(examples=kept)


def test_a_study_resumes_as_it_was_taught_after_its_answers_were_erased(tmp_path, caplog):
    (folder := tmp_path / "study").mkdir()
    live, elsewhere = Live(folder).window([post("1", "ann", FLOOD)]), tmp_path / "answers.csv"
    answers = [Answer(True, FLOOD, "1", "ann"), Answer(False, f"@ann {SOUP}", "2", "bob"), Answer(False, "Salt", "3")]
    write_answers(str(elsewhere), answers)
    edit(live.study, 'keywords = ["climate"]', 'examples = "../answers.csv"')
    support.earshot("amend", live.study)
    [order] = read_orders(live.run.path).values()
    support.earshot("forget", live.path, "ann")
    assert files_holding(tmp_path, FLOOD.lower()) == files_holding(tmp_path, "@ann") == []

    forget_analysers()
    starting_state(load_study(str(live.study)))
    assert f"the study judges as it was taught, by {order.topic.examples}." in caplog.text
    replayed(tmp_path, examples=order.topic.examples)
    assert load_checkpoint(str(tmp_path / "run")).topic == order.fingerprint
    write_answers(str(elsewhere), [*load_answers(str(elsewhere)), Answer(True, "The weir overflowed")])
    with pytest.raises(EarshotError, match="the topic or its model has changed"):
        starting_state(load_study(str(live.study)))

    support.earshot("amend", live.study)  # which learns from the answer that has lost a name
    caplog.clear()
    starting_state(load_study(str(live.study)))
    assert "has lost" not in caplog.text


def test_ones_own_table_outside_the_studys_folder_is_named_and_never_rewritten(tmp_path):
    (folder := tmp_path / "study").mkdir()
    (mine := tmp_path / "mine.csv").write_text(content := f"text,label\nThe weir overflowed,yes\n{FLOOD},yes\n")
    live = Live(folder, keywords=[], examples=mine).window([post("1", "ann", FLOOD)])
    said = support.earshot("forget", live.path, "ann").stderr
    assert f"{mine} is your own table, so remove these examples of erased posts yourself: 2." in said
    assert mine.read_text() == content


def stopped_by_meaning(folder):
    """As 0.2.0 left it, with a description and examples."""
    with zipfile.ZipFile(support.ROOT / "tests" / "stored" / "stopped-by-meaning-2.zip") as archive:
        archive.extractall(folder)
    return folder / "study.toml"


def test_a_study_of_an_earlier_release_still_notices_a_changed_topic(tmp_path):
    study = stopped_by_meaning(tmp_path)
    starting_state(load_study(str(study)))
    edit(study, '"Floods"', '"Storms"')
    with pytest.raises(EarshotError, match="the topic or its model has changed"):
        starting_state(load_study(str(study)))


def test_forget_puts_weights_in_place_of_the_examples_that_an_earlier_release_copied(tmp_path):
    study, run = stopped_by_meaning(tmp_path), tmp_path / "run"
    [copy] = run.glob("state/topics/*/*")
    texts = [row.text.lower() for row in load_answers(str(copy))]
    support.earshot("forget", run, "ann")
    assert [files_holding(run, text) for text in texts] == [[]] * len(texts) != []
    forget_analysers()
    starting_state(load_study(str(study)))


@pytest.mark.kafka
def test_a_study_of_an_earlier_release_resumes_and_records_its_new_judge(broker, tmp_path):
    study, run = stopped_by_meaning(tmp_path), tmp_path / "run"
    study.write_text(f'{study.read_text()}\n[kafka]\nservers = "{broker.servers}"\n')
    with open(tmp_path / "posts.jsonl", "a") as recording:
        for id_, text in [("later flood", FLOOD), ("later soup", SOUP)]:
            print(
                json.dumps({"id": id_, "author": "ann", "text": text, "time": "2024-03-01T04:10:00Z"}), file=recording
            )
    support.earshot("up", study)
    posts = rows_of(run, "posts")
    assert [(row["on_topic"], row["score"] is None) for row in posts[-4:]] == [
        (True, True),
        (False, True),
        (True, False),
        (False, False),
    ]
    [change] = rows_of(run, "amendments")
    assert (change["setting"], change["window_start"].hour) == ("embedding_model", 3)
    assert "WordLlama" in change["after"]

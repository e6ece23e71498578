"""`earshot amend`, and what a restart makes of a changed study file."""

import re
import shutil

import pyarrow as pa
import pytest

from pipeline.connectors.registry import load_study
from pipeline.connectors.topics import amended, in_pieces
from pipeline.live.amending import as_started
from pipeline.live.preparation import starting_state
from pipeline.store.orders import give_order, read_orders
from policy_state.errors import EarshotError
from tests.pipeline.runs import FIRST, Live, at, command, post
from tests.pipeline.studies import edit, stopped_study
from transforms.classify.analyser import load_analyser
from transforms.windows.orders import OrderBook


def restart(study):
    return starting_state(load_study(str(study)))


def last_order(run):
    return list(read_orders(str(run)).values())[-1]


@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_keyword_that_is_now_refused_may_stay_in_the_study_that_began_with_it(tmp_path, in_a_file):
    def give(*keywords):
        (tmp_path / "words.txt").write_text("\n".join(keywords))
        given = 'keywords_file = "words.txt"' if in_a_file else f"keywords = {list(keywords)}"
        live.study.write_text(re.sub(r"(?m)^keywords = .*", given, first_text))

    old = ["climate", "flood lang:en", "storm NEAR/3 surge", "[ rain ]"]
    (tmp_path / "words.txt").write_text("\n".join(old))
    live = Live(tmp_path, keywords=old).window([post("1", "ann")])  # as 0.2.0 began it, with no such check
    first_text = live.study.read_text()
    give(*old)
    restart(live.study)
    give(*old, "gale")
    assert "topic" in command("amend", live.study)
    restart(live.study)
    command("report", live.study)
    command("export", live.study, "--out", tmp_path / "export")

    give(*old, "gale lang:fr")
    with pytest.raises(EarshotError, match=r"'gale lang:fr' has an operator"):
        command("amend", live.study)
    give(*old)
    shutil.rmtree(live.path)
    with pytest.raises(EarshotError, match=r"'flood lang:en' has an operator"):
        restart(live.study)
    with pytest.raises(EarshotError, match=r"'flood lang:en' has an operator"):
        command("preview", tmp_path / "posts.jsonl", "--keywords-file", tmp_path / "words.txt")


def test_a_refused_restart_names_amend_and_then_goes_ahead(tmp_path):
    live = Live(tmp_path).window()
    assert "nothing was amended" in command("amend", live.study)
    edit(live.study, "k = 3", "k = 5\ndaily_posts = 90\nweights = { own_post = 2 }")
    edit(live.study, '["climate"]', '["climate", "#cop"]')
    with pytest.raises(EarshotError, match=r"k was 3 and is now 5.*topic.*earshot amend"):
        restart(live.study)

    assert "daily_posts was not set and is now 90" in command("amend", live.study)
    order = last_order(live.path)
    assert (order.window, order.changes["k"], order.changes["weights"][0]) == (FIRST + 2, 5, 2)
    assert restart(live.study).rules.k == 3  # until the order comes through the log
    began = as_started(load_study(str(live.study)))
    assert (began.rules.k, began.rules.daily_posts, began.topic.keywords) == (3, None, ["climate"])
    now = amended(began, str(live.path), order.id)
    assert (now.rules.k, now.rules.daily_posts, now.topic.keywords) == (5, 90, ["climate", "#cop"])
    assert "4 of the 5" in command("steer", live.path, "--pin", "a,b,c,d")

    edit(live.study, "k = 5", "k = 3")
    with pytest.raises(EarshotError, match="k was 5 and is now 3"):
        restart(live.study)
    with pytest.raises(EarshotError, match="4 accounts are pinned"):
        command("amend", live.study)


@pytest.mark.parametrize("line", ["seed = 4", 'policy = "cucb"', 'hears = "own"', 'pilot = "posts.jsonl"'])
def test_other_settings_cannot_be_amended(line, tmp_path):
    live = Live(tmp_path).window()
    edit(live.study, "k = 3", f"k = 4\n{line}")
    with pytest.raises(EarshotError, match=f"{line.split()[0]} .*changes only the topic"):
        command("amend", live.study)
    assert not read_orders(live.run.path)


def test_an_amendment_begins_at_the_first_window_from_its_time(tmp_path):
    live = Live(tmp_path).window()
    edit(live.study, "k = 3", "k = 4")
    for typed, cause in [(at(1).isoformat(), "has passed"), ("next week", "takes a date"), ("9999-12-31", "too far")]:
        with pytest.raises(EarshotError, match=cause):
            command("amend", live.study, "--from", typed)
    assert f"{at(10):%Y-%m-%d %H:%M}" in command("amend", live.study, "--from", f"{at(9, 60):%Y-%m-%d %H:%M}")
    assert last_order(live.path).window == FIRST + 10


def obeyed(live, windows):
    """The k with which the pipeline opens each of these windows, given all the orders filed."""
    book, rules, ks = OrderBook(), live.loop.rules, []
    book.add(read_orders(live.run.path).values())
    for window in windows:
        for order in book.take_due(FIRST + window):
            if order.action == "amend":
                rules, book.amendment = order.applied_to(rules), order.id
        ks.append(rules.k)
    return ks


def test_pins_are_counted_by_the_k_in_force_and_by_any_smaller_one_to_come(tmp_path):
    live = Live(tmp_path).window()
    edit(live.study, "k = 3", "k = 20")
    command("amend", live.study, "--from", at(100).isoformat())
    with pytest.raises(EarshotError, match="would pin 8 accounts, and k is 3"):
        command("steer", live.path, "--pin", "a,b,c,d,e,f,g,h")
    assert "1 of the 3" in command("steer", live.path, "--pin", "a")

    edit(live.study, "k = 20", "k = 2")
    command("amend", live.study, "--from", at(200).isoformat())
    with pytest.raises(EarshotError, match="k is to become 2"):
        command("steer", live.path, "--pin", "b,c")
    assert obeyed(live, [2, 100, 200]) == [3, 20, 2]


@pytest.mark.parametrize("k", [3, 5, 20], ids=["set back", "another", "the same, but now"])
def test_an_amendment_replaces_one_that_has_not_begun(k, tmp_path):
    live = Live(tmp_path).window()
    edit(live.study, "k = 3", "k = 20")
    command("amend", live.study, "--from", at(100).isoformat())
    assert "nothing was amended" in command("amend", live.study, "--from", at(100).isoformat())

    edit(live.study, "k = 20", f"k = {k}")
    assert f"due at {at(100):%Y-%m-%dT%H:%M:%S}Z is withdrawn" in command("amend", live.study)
    assert obeyed(live, [1, 2, 100]) == [3, k, k]
    assert "nothing was amended" in command("amend", live.study)
    restart(live.study)


def test_an_amendments_files_outlast_edits_and_a_move(tmp_path):
    (folder := tmp_path / "study").mkdir()
    live = Live(folder).window()
    (folder / "mine.py").write_text("def score(texts):\n    return ['sea' in text for text in texts]\n")
    edit(live.study, 'keywords = ["climate"]', 'scorer = "mine.py:score"')
    command("amend", live.study)
    edit(folder / "mine.py", "sea", "sky")

    moved = shutil.move(folder, tmp_path / "moved")
    order = last_order(moved / "run")
    analyser = load_analyser(amended(load_study(str(moved / "study.toml")), str(moved / "run"), order.id).topic)
    assert analyser.fingerprint == order.fingerprint
    assert analyser.scores(pa.array(["sea", "sky"])).tolist() == [1, 0]


def test_a_scorer_that_needs_the_files_beside_it_stays_with_them(tmp_path):
    live = Live(tmp_path).window()
    (tmp_path / "amended_words.py").write_text("WORD = 'sea'\n")
    (tmp_path / "mine.py").write_text(
        "from amended_words import WORD\nscore = lambda texts: [WORD in t for t in texts]"
    )
    edit(live.study, 'keywords = ["climate"]', 'scorer = "mine.py:score"')
    command("amend", live.study)
    assert last_order(live.path).topic.scorer == f"{tmp_path}/mine.py:score"


def test_a_released_study_keeps_what_it_heard_and_its_sources_budget(tmp_path):
    study = stopped_study(tmp_path)
    edit(study, 'type = "recording"\nfiles = "posts.jsonl"', 'type = "x"\ndaily_posts = 500')
    assert (restart(study).rules.hears, as_started(load_study(str(study))).rules.daily_posts) == ("all", 500)

    (tmp_path / "words.txt").write_text("flood\nlevee\n")
    with pytest.raises(EarshotError, match="keeps no copy of its topic"):
        command("amend", study)
    (tmp_path / "words.txt").write_text("flood\n")
    assert "daily_posts was not set and is now 500" in command("amend", study)
    (tmp_path / "words.txt").write_text("flood\nlevee\n")
    command("amend", study)
    assert as_started(load_study(str(study))).topic.keywords == ["flood"]
    assert last_order(tmp_path / "run").topic.keywords == ["flood", "levee"]


def test_a_long_order_travels_in_pieces_that_the_pipeline_can_tell_apart(tmp_path):
    accounts = [f"did:plc:{number}" for number in range(2500)]
    pieces = list(in_pieces(give_order(str(tmp_path), "seed", accounts, 0)))
    assert len({piece.id for piece in pieces}) == 3
    assert [account for piece in pieces for account in piece.accounts] == accounts

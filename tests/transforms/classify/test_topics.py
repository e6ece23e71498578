import pyarrow as pa
import pytest

from policy_state.errors import EarshotError
from transforms.classify.analyser import Analyser, load_analyser
from transforms.classify.spec import TopicSpec


def on_topic(texts, **spec):
    return Analyser(TopicSpec(**spec)).analyse(pa.array(texts, pa.string()))[0].tolist()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"keywords": ["-a"]}, "nothing to look for"),
        ({"keywords": [" "]}, "empty"),
        ({"keywords": ["solar OR wind"]}, "commas"),
        ({"keywords": ["COVID OR FLU"]}, "commas"),
        ({"keywords": [f"w{n}" for n in range(2001)]}, "limit"),
        ({"scorer": "json:dumps", "describe": "b"}, "--scorer and --describe"),
        ({"keywords": ["a"], "threshold": 0.5}, "applies only"),
        ({"keywords_file": "absent.txt"}, "no file absent.txt"),
        ({"topic": "politics"}, "Add --model"),
        ({"model": "absent"}, "no model file"),
        ({"scorer": "score.py"}, "FILE.py:FUNCTION"),
        ({"scorer": "absent.py:f"}, "no file absent.py"),
        ({"scorer": "absent:f"}, "No module named"),
        ({"scorer": "json:absent"}, "no function named absent"),
        ({"scorer": "json:dumps", "threshold": float("nan")}, "finite"),
    ],
)
def test_a_bad_spec_is_explained(spec, message):
    with pytest.raises(EarshotError, match=message):
        load_analyser(TopicSpec(**spec))


def test_with_no_topic_nothing_is_on_topic():
    analyser = load_analyser(TopicSpec())
    flags, terms = analyser.analyse(pa.array(["anything"]), terms=True)
    assert (analyser.has_topic, analyser.dimensions, analyser.model_checksum) == (False, 0, None)
    assert (flags.tolist(), terms.to_pylist()) == ([False], [[]])


def scorer(folder, body):
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(f"def score(texts):\n    {body}\n")
    return f"{folder / 'mine.py'}:score"


def test_a_scorer_decides_with_the_threshold(tmp_path):
    reference = scorer(tmp_path, "return (len(text) / 10 for text in texts)")
    assert on_topic(["1234", "12345"], scorer=reference) == [False, True]
    assert on_topic(["1234", "12345"], scorer=reference, threshold=0.4) == [True, True]
    assert on_topic([], scorer=reference) == []


def test_a_scorer_is_asked_once_for_each_text(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transforms.classify.scorer._MAX_REMEMBERED", 3)
    analyser = Analyser(TopicSpec(scorer=scorer(tmp_path, "print(*texts); return [text > 'a' for text in texts]")))
    flags = [analyser.analyse(pa.array(list(texts)))[0].tolist() for texts in ("aba", "bcd", "a")]
    assert analyser.costly
    assert flags == [[False, True, False], [True] * 3, [False]]
    assert capsys.readouterr().out.splitlines() == ["a b", "c d", "a"]


def test_keywords_sieve_what_a_scorer_is_asked(tmp_path, capsys):
    reference = scorer(tmp_path, "print(*texts, sep='|'); return ['river' in text for text in texts]")
    analyser = Analyser(TopicSpec(keywords=["flood", "-pub"], scorer=reference))
    texts = pa.array(["river flood", "flood of mail", "river walk", "river flood pub"])
    columns = analyser.columns(texts)
    assert columns["on_topic"].to_pylist() == [None, None, False, False]
    assert columns["keywords"].to_pylist() == [["flood"], ["flood"], [], []]
    assert analyser.analyse(texts)[0].tolist() == [True, False, False, False]
    assert capsys.readouterr().out == "river flood|flood of mail\n"
    alone = [Analyser(TopicSpec(scorer=reference)), Analyser(TopicSpec(keywords=["flood", "-pub"]))]
    assert analyser.fingerprint not in [each.fingerprint for each in alone]
    assert [each.columns(texts)["on_topic"].to_pylist() for each in alone] == [[None] * 4, [True, True, False, False]]


def test_the_fingerprint_follows_a_scorers_code_and_not_its_place(tmp_path):
    def fingerprint(folder, body, **more):
        return Analyser(TopicSpec(scorer=scorer(tmp_path / folder, body), **more)).fingerprint

    assert fingerprint("a", "return 1") == fingerprint("b", "return 1") != fingerprint("c", "return 2")
    assert fingerprint("a", "return 1") != fingerprint("a", "return 1", threshold=0.9)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return texts.lower()", r"AttributeError.*mine.py, line 2.*list of texts"),
        ("return 'cat' in texts", "returned False for 2 texts"),
        ("return [1]", "for 2 texts"),
        ("return ['yes', 'no']", "numbers"),
        ("return [1, None]", "numbers"),
        ("return [1, float('nan')]", "nan"),
        ("return (", "could not be imported: SyntaxError"),
    ],
)
def test_a_faulty_scorer_is_explained(tmp_path, body, message):
    with pytest.raises(EarshotError, match=message):
        on_topic(["a", "b"], scorer=scorer(tmp_path, body))

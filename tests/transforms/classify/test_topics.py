import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from policy_state.errors import EarshotError
from tests.support import real_data
from transforms.classify.analyser import Analyser, load_analyser
from transforms.classify.spec import TopicSpec
from transforms.classify.topics import topic as caching


def on_topic(texts, **spec):
    return Analyser(TopicSpec(**spec)).analyse(pa.array(texts, pa.string()))[0].tolist()


@pytest.mark.parametrize(
    ("keywords", "matches", "misses"),
    [
        ("covid", ["COVID-19", "#Covid", "covid's", "新型covid疫情"], ["covid19", "écovid", "covid_", "@covid", None]),
        ("covid", ["http://a.org covid"], ["http://a.org/covid", "HTTP://a.org/covid", ""]),
        ("#vote", ["go #Vote!"], ["vote", "#voter"]),
        ("climate change", ["Climate\n change", "climate&nbsp;change"], ["climate, change", "climatechange"]),
        ("c++,.net", ["I like C++.", "c++17", "ASP.NET"], ["c", "abc++", "a net"]),
        ("AT&T", ["at&amp;t", "AT&T"], ["at t"]),
        ("amp", ["my amp"], ["this &amp; that"]),
        ("cafe\u0301", ["CAFÉ", "cafe\u0301", "caf&eacute;"], ["cafe", "cafés"]),
        ("don\u2019t", ["don't", "DON\u2019T"], ["dont"]),
        ("istanbul", ["İSTANBUL"], []),
        ("выборы", ["ВЫБОРЫ!"], ["перевыборы"]),
        ("भारत", ["भारत में"], ["भारती"]),
        ("気候,น้ำ,기후", ["今日の気候は", "ดื่มน้ำเย็น", "기후가"], ["天気"]),
        ("vaccin*", ["Vaccines", "vaccin"], ["unvaccinated"]),
        ('"apple",-"apple pie",-cider', ["apple pies", "apple @cider"], ["apple pie", "cider, apple"]),
    ],
)
def test_keywords(keywords, matches, misses):
    assert on_topic(matches + misses, keywords=keywords.split(",")) == [True] * len(matches) + [False] * len(misses)


@pytest.mark.parametrize(
    ("stream", "keywords"),
    [
        ("congress", "covid,covid19,coronavirus,pandemic,vaccine"),
        ("trolls", "trump,clinton,hillary,obama,election,россия,für"),
        ("forum", "essay,essays,application,deadline,admission"),
    ],
)
def test_keywords_are_pythons_whole_words_on_real_streams(stream, keywords):
    texts = pq.read_table(real_data(f"streams/{stream}.parquet"))["text"].to_pylist()[:60_000]
    whole = re.compile(rf"\b(?:{keywords.replace(',', '|')})\b")
    expected = [bool(whole.search(re.sub(r"https?://\S+|@\w+", " ", text.lower()))) for text in texts]
    assert sum(expected) > 1000
    assert on_topic(texts, keywords=keywords.split(",")) == expected


def test_a_keyword_file_means_what_the_flag_means(tmp_path):
    path = tmp_path / "words.txt"
    path.write_bytes('\ufeff# my topic\r\n\r\n Solar  Power \r\n#wind, "coal"  # fuels\r\n-game,\r\n'.encode())
    from_flag = Analyser(TopicSpec(keywords=["coal", "-game", "#wind", "solar power", "tide"]))
    assert Analyser(TopicSpec(keywords_file=str(path), keywords=["tide"])).fingerprint == from_flag.fingerprint
    assert Analyser(TopicSpec(keywords_file=str(path))).fingerprint != from_flag.fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"caf\xe9", "not UTF-8"),
        ("solar".encode("utf-16-le"), "line 1.*invisible"),
        (b"# nothing\n", "no keywords"),
        (b"solar\n@nasa", "line 2.*never match"),
        (b"- solar\n- wind", "line 1.*bullet"),
        (b"solar;wind", "line 1.*commas"),
        (b"solar\twind", "line 1.*commas"),
    ],
)
def test_a_bad_keyword_file_is_explained(tmp_path, content, message):
    (tmp_path / "words.txt").write_bytes(content)
    with pytest.raises(EarshotError, match=message):
        Analyser(TopicSpec(keywords_file=str(tmp_path / "words.txt")))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"keywords": ["-a"]}, "nothing to look for"),
        ({"keywords": [" "]}, "empty"),
        ({"keywords": ["solar OR wind"]}, "commas"),
        ({"keywords": ["COVID OR FLU"]}, "commas"),
        ({"keywords": [f"w{n}" for n in range(2001)]}, "limit"),
        ({"keywords": ["a"], "describe": "b"}, "--keywords and --describe"),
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


def test_the_longest_list_of_keywords_works():
    keywords = [f"слово{n}" * 3 for n in range(2000)]
    assert on_topic([keywords[1234].upper(), "слово"], keywords=keywords) == [True, False]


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
    monkeypatch.setattr(caching, "_MAX_REMEMBERED", 3)
    analyser = Analyser(TopicSpec(scorer=scorer(tmp_path, "print(*texts); return [text > 'a' for text in texts]")))
    flags = [analyser.analyse(pa.array(list(texts)))[0].tolist() for texts in ("aba", "bcd", "a")]
    assert analyser.costly
    assert flags == [[False, True, False], [True] * 3, [False]]
    assert capsys.readouterr().out.splitlines() == ["a b", "c d", "a"]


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

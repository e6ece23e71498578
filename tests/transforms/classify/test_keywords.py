# ruff: noqa: RUF001
import re

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.config.keys import from_new_keys
from policy_state.errors import EarshotError
from tests.support import real_data
from transforms.classify.analyser import Analyser, frozen, load_analyser
from transforms.classify.spec import TopicSpec
from transforms.classify.spelling import BREAK, Spelling, _changeable, clue_in


def on_topic(texts, **spec):
    return Analyser(TopicSpec(**spec)).analyse(pa.array(texts, pa.string()))[0].tolist()


def assert_divides(matches, misses, **spec):
    """Both in a small batch, and in one large enough to be sieved."""
    expected = dict.fromkeys(matches, True) | dict.fromkeys(misses, False)
    for texts in (list(expected), list(expected) * 200):
        assert dict(zip(texts, on_topic(texts, **spec), strict=True)) == expected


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
        # Handles and links
        ("social", ["so social.", "@ann social", "anti-social"], ["@heron.bsky.social", "@ann@hachyderm.social"]),
        (
            "climate",
            ["@cnn-climate", "climate.then", "Climate.It is", "U.S.climate"],
            ["@a-climate.example.org", "climate.gov"],
        ),
        ("climate", ["a.org climate"], ["www.a.org/climate", "a.xyz/news/climate-de...", "WWW.A.ORG/CLIMATE"]),
        ("洪水,выборы", ["https://a.org/aを。洪水", "@ann洪水"], ["https://a.org/wiki/Выборы", "@洪水情報"]),
        # Unicode
        ("straße,yangın,ışık", ["STRASSE", "YANGIN", "Işık"], ["isik"]),
        ("σεισμός", ["ΣΕΙΣΜΌΣ", "σεισμόσ"], ["ΣΕΙΣΜΟΣ"]),
        ("covid,#防災", ["ＣＯＶＩＤの話", "𝐂𝐨𝐯𝐢𝐝", "＃防災", "Covid™", "l´covid", "1️⃣covid"], ["＠covid"]),
        ("flood", ["flo\xadod", "flo\u200bod", "flood\u200bwall", "flo&shy;od", "&#102;lood"], ["flood\xading"]),
        ("⚠️,🇪🇸", ["⚠", "⚠️", "🇩🇪🇪🇸"], ["🇩🇪🇸🇪"]),
        ("ガス", ["ｶﾞｽ", "カ\u3099ス"], ["カス"]),
        # Wildcards, terms together, and domains
        ("*wasser", ["Hochwasser", "Wasser"], ["Wasserfall"]),
        ("vaccin* mandate*", ["vaccine mandates", "vaccin mandate"], ["vaccine, mandate", "vaccine no mandate"]),
        ("wom*n,f*ck", ["women", "womxn", "f*ck"], ["womanly", "wom n"]),
        ("*a*b*c", ["xaxbxcxc"], ["abcx", "acb"]),
        ("sea * rise", ["sea level rise"], ["sea rise", "sea level will rise"]),
        ("flood AND river*,drought", ["Rivers in flood", "drought"], ["flood", "river", "flood and rain"]),
        ("flood -pub,storm NOT tea", ["flood", "storm pub", "flood tea"], ["flood pub", "tea storm"]),
        ("flood,-pub AND quiz", ["flood pub"], ["flood pub quiz"]),
        ("rock and roll,at -5", ["Rock AND roll", "at -5"], ["roll rock", "at"]),
        ("#storm #gale", ["#gale"], ["gale"]),
        ("bbc.com", ["https://www.BBC.com/a", "news.bbc.com/a", "BBC.com."], ["http://abbc.com", "http://bbc.com.au"]),
        ("site:bbc.com/news", ["http://bbc.com/news/1"], ["http://bbc.com/newsround", "http://a.org/bbc.com/news"]),
        ("flood,-spam.net", ["flood http://a.net"], ["flood http://spam.net/1"]),
        ("NOT MY KING,«Единая Россия»", ["Not my king!", "Единая Россия"], ["my king"]),
        ("flood AND -pub,洪*水", ["flood", "洪大水"], ["flood pub"]),
        ("*.gov", ["https://nasa.gov/a", "climate.gov"], ["gov", "http://gov.uk"]),
        ("amazon.com deals,1. Mai", ["Amazon.com deals", "am 1. Mai"], ["amazon deals", "Mai"]),
        ("node.js,asp.net", ["Node.js!", "ASP.NET", "asp.net"], ["node js"]),
    ],
)
def test_keywords(keywords, matches, misses):
    assert_divides(matches, misses, keywords=keywords.split(","))


@pytest.mark.parametrize(
    ("keywords", "matches", "misses"),
    [
        (
            "climate change",
            ["#ClimateChange", "#climate_change", "Climate-change", "#climatechange"],
            ["climate, change"],
        ),
        ("climate", ["#ClimateChange", "#UNClimateTalks", "my_climate"], ["#climatechange", "@ClimateDesk"]),
        ("climatechange,#vote", ["#ClimateChange", "#Vote"], ["#VoteBlue", "vote"]),
        ("covid-19", ["covid19", "COVID 19", "#Covid_19", "covid–19"], ["covid 190"]),
        ("covid", ["#COVID19"], ["#covidiots"]),
        ("écluse,lodz,σεισμός", ["ECLUSE", "e\u0301cluse", "Łódź", "ΣΕΙΣΜΟΣ"], ["écluses"]),
        ("война,еж", ["ВОЙНА", "ёж"], ["воина"]),
        ("إعصار,فيضان,موجة", ["اعصار", "فَيَضَان", "فيضـــان", "فیضان", "موجه"], ["فيض"]),
        ("काम,ガス", ["काम"], ["कम", "カス"]),
        ("flood,-flood light", ["flood"], ["#FloodLight"]),
        ("vaccin* mandate", ["#VaccineMandate", "vaccine-mandate"], ["mandate vaccine"]),
    ],
)
def test_loose_keywords(keywords, matches, misses):
    assert_divides(matches, misses, keywords=keywords.split(","), match="loose")


DISGUISES = [
    *"kKKsSſßẞiIİıeéÉ𝐞ｅσςΣか゛ﾞ가\u1100\u1161\u0301\u3099\xad\u200b\ufe0f\u0640\u064e #_-.@&",
    "&#101;",
    "&eacute;",
]
SPELLED = st.lists(st.sampled_from(DISGUISES), min_size=1, max_size=4).map("".join)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(SPELLED, min_size=1, max_size=30), st.booleans())
def test_the_sieve_loses_nothing(texts, loose):
    spelling = Spelling(loose=loose)
    for text in texts[:5]:
        clue = clue_in(spelling.read(text)[0].partition(BREAK)[0])
        passed = pc.match_substring_regex(pa.array(texts), spelling.sieve([clue])).to_pylist()
        assert all(through for each, through in zip(texts, passed, strict=True) if clue in spelling.read(each)[0])


def test_the_sieve_knows_every_character_that_changes():
    spelling = Spelling(loose=True)
    everything = (chr(code) for code in range(0x80, 0x30000) if not 0xD800 <= code < 0xE000)
    changed = [c for c in everything if spelling[ord(c)] != c]
    assert len(changed) > 5000
    assert set(changed) <= set(_changeable())


def test_long_texts_that_nearly_match_do_not_hang():
    texts = [piece * 100_000 for piece in ("ab", "a.", "a-", "@a", "#a", "ab ", "http://", "a\u0301", "&#")]
    assert not any(on_topic(texts, keywords=["*a*b*a*b*c", "ab * ab c*", "a.com"], match="loose"))


def test_a_text_is_told_its_keywords():
    analyser = Analyser(TopicSpec(keywords=["Flood", "#storm #gale", "rain AND Wind", "-pub"]))
    texts = pa.array(["FLOOD #gale", "wind, rain", "flood pub", "dry", None])
    assert analyser.matched(texts).to_pylist() == [["#gale", "flood"], ["rain AND wind"], [], [], []]
    assert Analyser(TopicSpec()).matched(texts).null_count == 5


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ("flood,-flood", "because -flood"),
        ("apple pie,-appl*", "never match"),
        ("flood -flood", "what it asks for"),
        ("flood AND @nasa", "never match"),
        ("see https://a.org", "never match"),
        ("from:nasa", "operator"),
        *((query, "operator") for query in ["flood lang:en", "flood -is:retweet", "rain min_faves:5", "a site:b.org"]),
        *((query, "proximity") for query in ["storm NEAR/3 surge", "a w/5 b", '"a b"~3', "storm AROUND(2) surge"]),
        *((query, "operator") for query in ["+flood +rain", "flood && rain", "NOT pub", "flood OR", "flood^2"]),
        *((query, "wildcard") for query in [r"\bflood\b", "flood.*", "wom?n", "gr[ae]y", "flood%"]),
        *((query, "brackets") for query in ["[ flood ]", "(flood)", "[flood,rain]", "(flood,rain)", "{flood}"]),
        *((query, "several") for query in ["\u6d2a\u6c34\uff0c\u53f0\u98ce", "a\u060c b", "a\uff1bb"]),
        ("*", "empty"),
        ("\u200b", "empty"),
        ("flood AND", "not a keyword"),
        ("(flood AND rain)", "not a keyword"),
        ('"flash flood" "storm surge"', "several"),
    ],
)
def test_a_keyword_that_cannot_work_is_refused(keywords, message):
    with pytest.raises(EarshotError, match=message):
        Analyser(from_new_keys(TopicSpec, {"keywords": keywords.split(",")}))


@pytest.mark.parametrize(
    "keyword",
    [
        "[OC]",
        ":)",
        "c++",
        "50%",
        "re:invent",
        "10:30",
        "why?",
        "near me",
        "401(k)",
        "(((x)))",
        '"(laughs)"',
        "R & D",
    ],
)
def test_punctuation_that_people_write_is_no_operator(keyword):
    assert on_topic([f"so {keyword} then", "so then"], keywords=[keyword]) == [True, False]


def test_fingerprints_are_those_of_the_first_release():
    def fingerprint(*keywords, **more):
        return Analyser(TopicSpec(keywords=list(keywords), **more)).fingerprint

    assert fingerprint("flood") == "5c6d3605678fc8a6"
    assert (
        fingerprint("Straße", "İz", "ΟΔΟΣ", "❤️", "ｘ*", '-"A  b"', "a -b", "#a #b", "a.com", "x and y")
        == "98bb62f44a31e45d"
    )
    assert len({fingerprint("x and y"), fingerprint("x AND y"), fingerprint("x and y", match="loose")}) == 3


@pytest.mark.parametrize(
    "content",
    [
        "flood\nstorm surge\n#gale\n-pub".encode("utf-16"),
        b"Keywords\r\nflood\r\nstorm surge\r\n#gale\r\n'-pub\r\n",
        b"Keywords: flood, storm surge\n#gale;\n-pub",
        b"1. flood\n2) storm surge\n* #gale\n4. -pub",
        b"1\tflood\n2\tstorm surge\n4\t#gale\n5\t-pub",
        b'n,"Search term",note\n1,flood,"wet,\ncold"\n2,storm surge,\n,,\n3,#gale\n4,-pub,',
        b"sep=;\nkeyword;category\nflood;water\nstorm surge;water\n#gale;wind\n-pub;",
        b'["flood", "storm surge", "#gale", "-pub"]',
        b'// mine\n{"keywords": ["flood", "storm surge", "#gale", "-pub"]}',
    ],
)
def test_a_keyword_file_as_people_save_it(tmp_path, content):
    (tmp_path / "words").write_bytes(content)
    expected = Analyser(TopicSpec(keywords=["flood", "storm surge", "#gale", "-pub"])).fingerprint
    assert Analyser(TopicSpec(keywords_file=str(tmp_path / "words"))).fingerprint == expected


def test_an_edited_file_is_read_afresh_unless_frozen(tmp_path):
    spec = TopicSpec(keywords_file=str(tmp_path / "words [1].txt"))
    (tmp_path / "words [1].txt").write_text("flood")
    before, kept = load_analyser(spec), frozen(spec)
    assert load_analyser(spec) is before
    (tmp_path / "words [1].txt").write_text("storm")
    assert load_analyser(spec).keywords.names == ["storm"]
    assert load_analyser(kept).fingerprint == before.fingerprint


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
        (b"solar\x07", "line 1.*invisible"),
        (b"keyword,category\n", "no keywords"),
        (b'words <- c("flood", "rain")', "line 1.*code"),
        (b"{\\rtf1 flood}", "not plain text"),
        (b"My words\n\nKeyword\nflood", "line 3.*header"),
        (b"Water:\nflood", "line 1.*heading"),
        (b"flood,water\nrain,water", "line 1.*table"),
        (b"wort,anzahl\nflut,12\nregen,7", "line 1.*table"),
        (b"keyword,exclude\nflood,pub", "line 1.*'keyword' and 'exclude'"),
        (b"keyword,note\nflood,rain,wet", "line 2.*3 cells and the header has 2"),
        (b"keyword,hits\nflood,12\nrain,7\nTotal,19", "line 4.*total"),
        (b"flood\n#NAME?", "line 2.*spreadsheet"),
        (b'keywords = ["flood", "rain"]', "line 1"),
        (b'[\n"flood",\n"@nasa"]', "line 3.*never match"),
        (b'{"yes": ["flood"], "no": ["pub"]}', "one list"),
        (b"['flood', 'rain']", "line 1.*JSON"),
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
    "content", ["keyword,hits\nTotal,3\nshell,7", "keyword,note\nshell,oil\nTotal,oil", "shell\nTotal"]
)
def test_total_is_a_keyword_where_it_can_be_no_sum(tmp_path, content):
    (tmp_path / "words.csv").write_text(content)
    assert Analyser(TopicSpec(keywords_file=str(tmp_path / "words.csv"))).keywords.names == ["shell", "total"]


def test_the_longest_list_of_keywords_works():
    keywords = [f"слово{n}" * 3 for n in range(2000)]
    assert on_topic([keywords[1234].upper(), "слово"], keywords=keywords) == [True, False]

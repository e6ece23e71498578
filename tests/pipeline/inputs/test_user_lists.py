import io

import pandas as pd
import pytest

from pipeline.config.settings import Settings
from pipeline.inputs.pilot import read_seeds
from policy_state.errors import EarshotError
from tests.transforms.parse.samples import columns_of, save
from transforms.parse.lists import read_accounts


def workbook(frame):
    buffer = io.BytesIO()
    frame.to_excel(buffer, index=False)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        "ann\nben_2\n",
        "Party,Twitter\nRed,ann\nBlue,ben_2\n",
        "#,Name,X handle,Followers\n1,Ann Ash,@Ann,120\n2,Ben Birch,ben_2,45\n,Total,,165\n",
        "handle,followers\nann,120\nben_2,45\nTotal,165\n",
        "Twitter_Handle\nann\nben_2",
        'ann  # @x, "Ann, the mayor"\nben_2  # @y, Ben',
        pytest.param(workbook(pd.DataFrame({"Name": ["A A", "B B"], "Handle": ["@Ann", "ben_2"]})), id="xlsx"),
        "\ufeff# seeds\r\n@Ann  # the mayor\r\n\r\n ben_2\xa0\r\nANN",
        "ann, ben_2,",
        "@ann @ben_2",
        "```\nann\nben_2\n```",
        "```csv\nhandle,followers\nann,120\nben_2,45\n```",
        "u/Ann /u/ben_2",
        "ann\uff0cben_2",
        "https://t.me/Ann\nhttps://www.tiktok.com/@ben_2?lang=en",
        '[\n "ann",\n "ben_2"\n]',
        "1. ann\n- \u202a@ben_2\u202c",
        "My seed list\n\nScreen Name\nann\nben_2",
        "https://twitter.com/Ann?lang=en\nx.com/ben_2/status/1",
        'id;Handle;note\n7;ann;"our #1;\nsource"\n9;ben_2;\n;;\n',
        "user_id,username\n9.06E+17,ann\n1.2E+18,ben_2",
        "ann\nben_2".encode("utf-16"),
        "# café\nann\nben_2".encode("cp1252"),
    ],
)
def test_a_list_however_it_was_typed(tmp_path, content):
    assert read_accounts(str(save(tmp_path, content))) == ["ann", "ben_2"]


@pytest.mark.parametrize(
    ("content", "accounts"),
    [
        ("handle,user_id\nann,1205247203268341761\n", ["1205247203268341761"]),
        ('="1205247203268341761"\n12.0\n"107,794,703"\n1,2', ["1205247203268341761", "12", "107794703", "1", "2"]),
        ("https://bsky.app/profile/Ann.example.org/post/3\ndid:plc:abc", ["ann.example.org", "did:plc:abc"]),
        ("https://river.example/@Ann\n@ben@river.example", ["ann@river.example", "ben@river.example"]),
        ("Account address,Show boosts\nann@river.example,true\n", ["ann@river.example"]),
        ('"user_id","screen_name"\n"x501","ann"\n"x502","ben"', ["501", "502"]),
        ("x1205247203268341761\nx501\n@ann", ["1205247203268341761", "x501", "ann"]),
        ("@ann\n@Total", ["ann", "total"]),
        ("ann\nuser\nben", ["ann", "user", "ben"]),
    ],
)
def test_ids_and_other_platforms(tmp_path, content, accounts):
    assert read_accounts(str(save(tmp_path, content))) == accounts


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("12\n1.20525E+18", "line 2: the ids were rounded"),
        ("1,20525E+18", "rounded"),
        ("1205247203268340000\n1305247203268350000\n1405247203268360000", "rounded"),
        ("ann\nJane Doe", "line 2: 'Jane Doe' is not a handle"),
        ("ann,1200\nben,15", "header"),
        ("# nobody\nhandle\n", "no accounts"),
        ("Who,Party\nann,Red\nben,Blue", "line 1: this looks like a table"),
        ("@ann,Red\n@ben,Blue", "line 1: this looks like a table"),
        ("Red\n@ann\n@ben\nBlue\n@cy", "line 1: 'Red' looks like a heading"),
        ("ann\nReds:\nben", "line 2"),
        ("ann\nben\nTotal", "line 3: 'Total' looks like a heading or a total"),
        ("Name,Konto\nAnn,ann_1\nBen,ben_2", "'Name' or in 'Konto'"),
        ("Twitter,Bluesky\nann,ann.example.org", "different platforms"),
        ('[{"handle": "ann"}]', "not a plain list"),
        (b"PK\3\4", "not plain text"),
    ],
)
def test_a_list_that_cannot_be_trusted(tmp_path, content, cause):
    with pytest.raises(EarshotError, match=cause):
        read_accounts(str(save(tmp_path, content)))


@pytest.mark.parametrize(
    "address",
    [
        "https://bsky.app/profile/Ann.example.org/lists/3kAb",
        "bsky.app/profile/did:plc:ann/feed/Rivers",
        "https://bsky.app/starter-pack/ann.example.org/3kAb",
        "https://go.bsky.app/AbC",
        "at://did:plc:ann/app.bsky.graph.list/3kAb",
        "https://x.com/i/lists/12",
    ],
)
def test_a_list_of_accounts_is_never_taken_for_its_owner(tmp_path, address):
    path = str(save(tmp_path, f"@Ben\n{address}  # the rivers\n"))
    assert read_accounts(path, groups=True) == ["ben", address]
    with pytest.raises(EarshotError, match="earshot seeds"):
        read_seeds(Settings.of(keywords=["flood"], seeds=path))


WANTED = {"text": ["text", "tweet"], "label": ["label", "topic"]}
FRAME = pd.DataFrame({"n": [1, 2, 3], "Topic": [1, None, 0], "Tweet": ["a, b\nc", "d", "é"]})


@pytest.mark.parametrize(
    "content",
    [
        "Labelled posts\n\n" + FRAME.astype({"Topic": "Int64"}).to_csv(sep=";") + ";;;\n",
        FRAME.to_json(),
        FRAME.to_json(orient="records", lines=True),
        FRAME.to_parquet(),
        workbook(FRAME),
    ],
    ids=["csv", "json", "lines", "parquet", "xlsx"],
)
def test_the_wanted_columns_of_any_table(tmp_path, content):
    expected = {"text": ["a, b\nc", "d", "é"], "label": ["1", "", "0"]}
    assert columns_of(save(tmp_path, content), WANTED) == expected
    assert columns_of(tmp_path / "data", WANTED | {"weight": []}, optional=["weight"]) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("text,mood\na,b\n", "no column for label. Its columns are: text, mood"),
        ("text,label\na,b\nc,d,e\n", "line 3"),
        ("text,label,label\na,b,c\n", "two columns"),
        ('{"text": "a", "label": ["b", "c"]}', "a list"),
    ],
)
def test_a_table_that_cannot_be_used(tmp_path, content, cause):
    with pytest.raises(EarshotError, match=cause):
        columns_of(save(tmp_path, content), WANTED)

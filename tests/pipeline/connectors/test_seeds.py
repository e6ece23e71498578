"""`earshot seeds`, and the addresses of lists and packs in a seeds file."""

import json
from contextlib import closing

import pytest

from policy_state.errors import EarshotError
from tests.pipeline.connectors.appview import FEED, HIDDEN, LIST, PACK, Api
from tests.pipeline.connectors.jetstream import did
from tests.pipeline.connectors.rig import source_in
from tests.pipeline.runs import command
from transforms.parse.lists import read_accounts

OWNER = did("owner")
MEMBERS = [did(f"member{number}") for number in range(230)]
ACTIVE = MEMBERS[:100] + MEMBERS[200:]


@pytest.fixture
def api():
    """The second page of the list is empty, as all its accounts have gone."""
    with closing(Api()) as api:
        for account in [OWNER, *MEMBERS]:
            api.add_account(account)
        api.statuses = dict.fromkeys(MEMBERS[100:200], "deleted")
        api.lists[f"at://{OWNER}/{LIST}/3kRivers"] = ("curatelist", MEMBERS)
        api.lists[f"at://{OWNER}/{LIST}/3kpests"] = ("modlist", MEMBERS[:2])
        api.packs = {
            f"at://{OWNER}/{PACK}/3kpack": f"at://{OWNER}/{LIST}/3kRivers",
            f"at://{OWNER}/{PACK}/3kold": "gone",
        }
        api.feeds[f"at://{OWNER}/{FEED}/floods"] = MEMBERS[:3]
        yield api


@pytest.fixture
def draft(api, tmp_path):
    """Runs the command, and gives the file's accounts as a study would read them, and its text."""

    def run(*arguments):
        command("seeds", *arguments, "--api", api.url, "--out", tmp_path / "seeds.txt", "--overwrite")
        return read_accounts(str(tmp_path / "seeds.txt")), (tmp_path / "seeds.txt").read_text()

    return run


@pytest.mark.parametrize(
    ("address", "members"),
    [
        ("https://bsky.app/profile/owner.example.org/lists/3kRivers", ACTIVE),
        (f"bsky.app/profile/{OWNER}/lists/3kRivers/?ref_src=share", ACTIVE),
        (f"at://Owner.Example.org/{LIST}/3kRivers", ACTIVE),
        ("https://bsky.app/starter-pack/owner.example.org/3kpack", ACTIVE),
        (f"https://bsky.app/start/{OWNER}/3kpack", ACTIVE),
        ("https://bsky.app/profile/owner.example.org/feed/floods", MEMBERS[:3]),
    ],
)
def test_an_address_means_its_members_and_not_its_owner(address, members, api, draft, tmp_path):
    assert draft(address)[0] == members
    (tmp_path / "typed.txt").write_text(f"@member7.example.org\n{address}  # found by a colleague\n")
    with source_in(tmp_path, {"type": "bluesky", "hosts": "ws://127.0.0.1:1", "api": api.url}) as source:
        assert source.resolve(read_accounts(str(tmp_path / "typed.txt"), groups=True)) == [MEMBERS[7], *members]


def test_a_moderation_list_is_warned_of(draft, caplog):
    accounts, text = draft(f"at://{OWNER}/{LIST}/3kpests")
    assert accounts == MEMBERS[:2]
    assert "is a moderation list" in text
    assert "is a moderation list" in caplog.text


def test_a_search_says_who_each_account_is_and_their_words_stay_comments(api, draft):
    hostile = 'Floods, "handle";\ndid:plc:intruder\r@a.example.org\u2028b.example.org \x1b[2J'
    api.add_account(MEMBERS[0], "weir.example.org", displayName="The\nWeir", description=hostile)
    for account in MEMBERS[1:5]:
        api.add_account(account, description="floods, mostly")
    api.labels[MEMBERS[1]] = [HIDDEN]
    accounts, text = draft("--search", "floods", "--search", "weir", "--limit", 3)
    assert accounts == MEMBERS[:3]
    assert f"{MEMBERS[0]}   # @weir.example.org | The Weir | Floods" in text
    assert "@member1.example.org | asks to be hidden" in text
    assert "\x1b" not in text


def test_a_file_gives_those_who_wrote_most_on_the_topic(api, draft, tmp_path):
    texts = {"busy": ["lunch"] * 9 + ["flood"], "keen": ["flood", "a flood"], "once": ["flood"], "never": ["tea"]}
    posts = [
        {"id": f"{author}{number}", "author": author, "text": text, "time": "2026-01-01T00:00:00Z"}
        for author, written in texts.items()
        for number, text in enumerate(written)
    ]
    (tmp_path / "posts.jsonl").write_text("\n".join(map(json.dumps, posts + posts[-2:])))
    accounts, text = draft(tmp_path / "posts.jsonl", "--keywords", "flood")
    assert accounts == ["keen", "once", "busy"]
    assert "busy   # 1 of 10 posts on topic" in text
    assert draft(tmp_path / "posts.jsonl", "--limit", 1)[0] == ["busy"]
    assert not api.calls


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give the address"),
        (["https://go.bsky.app/AbC123"], "short link"),
        (["https://bsky.app/profile/owner.example.org"], "not the full address"),
        (["https://bsky.app/profile/nobody.example.org/lists/3k"], "no account named"),
        ([f"at://{OWNER}/{LIST}/3knone"], "List not found"),
        ([f"at://{OWNER}/{PACK}/3kold"], "its list has been deleted"),
        (["--search", "volcano"], "No account was found"),
    ],
)
def test_a_failure_names_its_cause_and_writes_nothing(arguments, message, draft, tmp_path):
    with pytest.raises(EarshotError, match=message):
        draft(*arguments)
    assert not (tmp_path / "seeds.txt").exists()


def test_a_reviewed_list_is_not_overwritten(api, tmp_path):
    (tmp_path / "seeds.txt").write_text("mine")
    with pytest.raises(EarshotError, match="--overwrite"):
        command("seeds", "--search", "member", "--api", api.url, "--out", tmp_path / "seeds.txt")

"""What is erased is in no byte of a study's folder or of its exports, and all else is still there.

A Bluesky study as `earshot init` writes it runs on its own broker. Every text has a word of its own.
"""

import os
import random
import re
import shutil
import signal
import zipfile
from collections import defaultdict
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from pipeline.cli.results import Format
from tests.pipeline.connectors.appview import HIDDEN
from tests.pipeline.connectors.jetstream import Network, did, link_card, quoting
from tests.pipeline.store.test_erasure import without_a_rule
from tests.pipeline.studies import kafka_bytes, rows_of, running, wait_for, windows_archived
from tests.support import earshot
from transforms.classify.answers import load_answers

pytestmark = pytest.mark.kafka

REMOVALS = ["post deleted", "account deleted", "forgotten running", "forgotten stopped", "rechecked", "opted out"]
WORD = re.compile(r"zq[a-z]{10}qz")


class Planter:
    """Writes posts on the topic, and knows whose each marked word is."""

    def __init__(self, network):
        self.network, self._random = network, random.Random(20)
        self.words, self.posts = defaultdict(set), defaultdict(list)  # by what will become of them
        self.authors = {fate: did(f"author{number}") for number, fate in enumerate([*REMOVALS, "kept"])}

    def word(self, fate):
        word = f"zq{''.join(self._random.choices('abcdefghijklmnop', k=10))}qz"
        self.words[fate].add(word)
        return word

    def write(self, fate, author=None, **record):
        uri = self.network.create(author or self.authors[fate], **{"text": f"flood {self.word(fate)}"} | record)
        self.posts[fate].append(uri)
        return uri

    def plant(self, fate):
        """A post with a card, a reply, a quote and a broken record by the account, and all that others make of one."""
        ann, bob, cat = map(did, ["ann", "bob", "cat"])
        theirs = self.write("kept", ann)
        hers = self.write(fate, embed=link_card(self.word(fate)))
        self.write(fate, reply={"parent": {"uri": theirs}, "root": {"uri": theirs}})
        self.write(fate, embed=quoting(theirs))
        self.write("kept", bob, reply={"parent": {"uri": hers}, "root": {"uri": hers}})
        quote = self.write("kept", ann, embed=quoting(hers))
        self.write("kept", cat, embed=quoting(quote))
        for uri in (hers, quote):
            self.network.repost(bob, uri)
        self.posts[fate].append(self.network.create(self.authors[fate], text=[f"flood {self.word(fate)}"]))
        self.network.api.records[self.posts[fate][-1]] = {"text": "flood"}  # only its frame was broken


def words_in(path):
    """The marked words in a file, with whatever compresses or encodes them undone."""
    text = path.read_bytes()
    if path.suffix == ".parquet":
        text += str(pq.read_table(path).to_pylist()).encode()
    elif ".log" in path.suffixes and path.parent.name.startswith("earshot."):
        text += kafka_bytes(path)
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            text += b"".join(map(archive.read, archive.namelist()))
    return set(WORD.findall(text.decode("latin-1")))


def files_in(folder):
    """Unlike `rglob`, this passes over a folder that a running study has removed since it was listed."""
    return [Path(place, name) for place, _, names in os.walk(folder) for name in names]


def holders(folder, words):
    found = {str(path.relative_to(folder)): words_in(path) & words for path in files_in(folder)}
    return {name: each for name, each in found.items() if each}


def all_words(folder):
    found = set()
    for path in files_in(folder):
        with suppress(FileNotFoundError):
            found |= words_in(path)
    return found


@contextmanager
def up(study, network):
    run = study.with_name("flood-run")
    before = windows_archived(run)
    with running("up", study) as process:
        # Until a window has closed, a subscriber may only be asking for the time.
        wait_for(lambda: process.poll() is not None or windows_archived(run) > before, "a window")
        wait_for(lambda: process.poll() is not None or any(host.subscribers for host in network.hosts), "the stream")
        yield
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0


def settle(planter, run):
    """Wait until the run has all that has been written so far."""
    last = planter.write("kept")
    wait_for(lambda: (run / "posts").exists() and any(row["id"] == last for row in rows_of(run, "posts")), "a post")


@pytest.mark.usefixtures("java")
def test_every_kind_of_removal_takes_its_words_and_no_others(tmp_path, monkeypatch):
    (folder := tmp_path / "study").mkdir()
    study, run = folder / "flood.toml", folder / "flood-run"
    with closing(Network([did("cook")])) as network:
        network.saying, planter = "A recipe", Planter(network)
        authors = planter.authors
        network.api.labels[authors["opted out"]] = [HIDDEN]
        earshot("init", study, "--source", "bluesky", "--keywords", "flood", "--k", 20, "--window", "1s")
        local = f"hosts = {[host.url for host in network.hosts]}\napi = {network.api.url!r}\n"
        text = study.read_text().replace("[source]\n", f"[source]\n{local}")
        study.write_text(text.replace("[kafka]\n", "[kafka]\nevents = true\n"))

        with up(study, network):
            for fate in authors:
                planter.write(fate)
            followed = set(authors.values())  # only then is an account's broken record kept
            wait_for(lambda: (run / "exposure").exists() and followed <= watched(run), "the authors to be followed")
            for fate in authors:
                planter.plant(fate)
            settle(planter, run)
            assert all_words(run) == set().union(*planter.words.values())
            assert len(rows_of(run, "rejected")) == len(authors)
            wait_for(lambda: any(HIDDEN in (row["labels"] or ()) for row in rows_of(run, "profiles")), "the opt-out")
            earshot("preview", run, "--keywords", "flood", "--out", sheet := folder / "labels" / "sample.csv")
            sampled = words_in(sheet)
            assert {fate for fate in authors if sampled & planter.words[fate]} == set(authors) - {"opted out"}
            copy_while_running(run, backup := tmp_path / "backup")

            for uri in planter.posts["post deleted"]:
                network.delete(uri)
            gone = authors["account deleted"]
            network.api.statuses[gone] = "deleted"
            network.send(gone, "account", {"did": gone, "active": False, "status": "deleted"})
            earshot("forget", study, authors["forgotten running"])
            planter.plant("forgotten running")
            network.repost(did("cat"), planter.posts["post deleted"][1])
            settle(planter, run)

        for uri in planter.posts["rechecked"]:
            network.api.records.pop(uri, None)
        earshot("recheck", study, "--older-than", "1s")
        earshot("forget", study, "author3.example.org")
        removed = set().union(*(planter.words[fate] for fate in REMOVALS[:-1]))
        assert holders(folder, removed) == {}
        assert all_words(run) == planter.words["kept"] | planter.words["opted out"]
        assert words_in(sheet) <= sampled & planter.words["kept"]
        assert {row.author for row in load_answers(str(sheet))} >= {authors["kept"], did("ann"), did("bob")}
        assert without_a_rule(path.relative_to(run) for path in files_in(run)) == []

        exported = planter.words["kept"] - all_words(run / "rejected")
        monkeypatch.setenv("EARSHOT_PSEUDONYM_KEY", "a key that is long enough")
        for form, flags in [*((form, []) for form in Format), ("csv", ["--pseudonyms"])]:
            (out := tmp_path / f"export-{form}-{len(flags)}").mkdir()
            earshot("export", study, "--format", form, "--out", out / "all", *flags)
            assert all_words(out) == (set() if form in ("ids", "graphml") else exported), form
        assert words_in(run / "report.html") <= exported

        # The backup is from before every removal, and was made while the study ran. Jetstream brings the rest again.
        shutil.rmtree(run)
        shutil.copytree(backup, run)
        earshot("verify", study, "--repair")
        with up(study, network):
            for fate in ("forgotten running", "forgotten stopped"):
                planter.plant(fate)
            settle(planter, run)
    assert holders(folder, planter.words["forgotten running"] | planter.words["forgotten stopped"]) == {}
    assert all_words(run) >= planter.words["kept"]
    earshot("verify", study)


def watched(run):
    return {row["account"] for row in rows_of(run, "exposure")}


def copy_while_running(run, backup):
    """As rsync does, pass over a file that has gone since it was listed."""
    for path in files_in(run):
        (target := backup / path.relative_to(run)).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            shutil.copy(path, target)

"""How well each way of defining a topic finds it, by people's labels, and how fast texts are judged.

    python benchmarks/topics.py quality tweet-topics.json 20news-bydate.tar.gz [--embedding-model NAME]
    python benchmarks/topics.py speed POSTS.parquet [--model MODEL]
    python benchmarks/topics.py live POSTS.parquet FOLDER

For `quality`, each topic is thinned to one text in twenty. Answers come from one half of the texts, and F1 is measured
on the other at default settings. The keywords and descriptions are model-written. MODEL is trained on 20 Newsgroups.
`live` sends those texts through the tests' Jetstream to `earshot up`, whose study has a sentence and no keywords.
"""

import argparse
import json
import re
import sys
import time
from contextlib import closing
from pathlib import Path

import pandas as pd
from measuring import HERE, family

import earshot
from pipeline.experiments.training import read_labelled
from transforms.classify.embedder import load_embedder
from transforms.classify.spec import ENGLISH_MODEL

TEXTS, ONE_IN, ROUNDS, ROUND = 4000, 20, 4, 50
RATE, BURST, SECONDS, SENTENCE = 500, 50, 60, "Hurricanes and storms"
TOPICS = {
    "science_&_technology": ("Science and technology", "science,scientist*,technology,tech,research*,ai,nasa"),
    "sports_&_gaming": ("Sports and gaming", "football,basketball,baseball,soccer,nfl,nba,sport*,gaming"),
    "business_&_entrepreneurs": (
        "Business and entrepreneurs",
        "business*,entrepreneur*,startup*,economy,market*,invest*",
    ),
    "sci.med": ("Medicine and illness", "doctor*,medical,medicine,disease*,health,patient*"),
    "sci.crypt": ("Encryption and wiretapping", "encrypt*,crypto*,clipper,wiretap*,nsa,privacy"),
    "rec.autos": ("Cars", "car,cars,auto,automobile*,engine*,dealer*"),
}


def as_post(article: str) -> str:
    """The subject and the author's own words, cut to a post's length."""
    head, _, body = article.partition("\n\n")
    own = (line for line in body.splitlines() if not re.match(r"\s*[>|:]|In article|.*writes:", line))
    return " ".join(" ".join([*re.findall(r"(?m)^Subject: (?:Re: )?(.*)", head), *own]).split())[:280]


def quality(tweets: str, newsgroups: str, embedding_model: str) -> None:
    articles = read_labelled(newsgroups)
    rows = json.loads(Path(tweets).read_bytes())
    corpora = [
        [(re.sub(r"\{\{\w+}}|\{@|@}", "", row["text"]), row["label_name"]) for row in rows],
        [(as_post(text), label) for text, label in articles.train + articles.test],
    ]
    results = {}
    for corpus in (pd.DataFrame(rows, columns=["text", "name"]).drop_duplicates("text") for rows in corpora):
        corpus = corpus.sample(frac=1, random_state=7)
        for name in [name for name in TOPICS if name in set(corpus["name"])]:
            texts = corpus.assign(label=corpus["name"] == name)[["text", "label"]]
            no = texts[~texts["label"]].head(TEXTS)
            texts = pd.concat([no, texts[texts["label"]].head(len(no) // (ONE_IN - 1))]).sample(frac=1, random_state=7)
            results[name] = ways(*TOPICS[name], texts[::2], texts[1::2], embedding_model)
    table = pd.DataFrame(results)
    print(table.assign(mean=table.mean(axis=1)).round(2).to_string())


def ways(describe: str, keywords: str, pool: pd.DataFrame, test: pd.DataFrame, model: str) -> dict[str, float]:
    def by_meaning(**settings: object) -> earshot.Topic:
        return earshot.topic(embedding_model=model, **settings)

    topics = {
        "keywords": earshot.topic(keywords),
        "description": by_meaning(describe=describe),
        "30 of yes alone": by_meaning(examples=pool[pool["label"]].head(30)),
        "200 at random": by_meaning(examples=pool.head(200)),
        "description, 200 at random": by_meaning(describe=describe, examples=pool.head(200)),
    }
    taught, answers = topics["description"], pool[:0]
    for _ in range(ROUNDS):
        answers = pd.concat([answers, taught.to_label(pool, ROUND)])
        taught = topics[f"description, {len(answers)} chosen"] = by_meaning(describe=describe, examples=answers)
    said = {name: topic(test["text"]) for name, topic in topics.items()}
    return {name: 2 * (each & test["label"]).sum() / (each.sum() + test["label"].sum()) for name, each in said.items()}


def speed(path: str, model: str | None) -> None:
    texts = pd.read_parquet(path, columns=["text"])["text"].drop_duplicates().sample(frac=1, random_state=0)
    judges = {
        "keywords": (earshot.topic("covid,election,essay,climate change"), len(texts), 100_000),
        "a broad subject": (earshot.topic(describe="Science and technology"), 5000, 200),
        "a single event": (earshot.topic(describe="The floods in Derna, Libya"), 5000, 200),
        "the slow model on every post": (lambda batch: load_embedder(ENGLISH_MODEL).both(batch.tolist()), 400, 200),
    }
    if model:
        judges["a trained model"] = (earshot.topic(model=model, topic="politics"), len(texts), 100_000)
    print(f"Posts of {texts.str.len().mean():.0f} characters, a CPU-second:")
    for number, (name, (judge, count, batch)) in enumerate(judges.items()):
        fresh, began = texts[number * 5000 :][:count], time.process_time()  # so that nothing is remembered of them
        for start in range(0, len(fresh), batch):
            judge(fresh[start : start + batch])
        print(f"  {name:30} {len(fresh) / (time.process_time() - began):9,.0f}")


def live(path: str, folder: str) -> None:
    sys.path.append(str(HERE))
    from tests.pipeline.connectors.jetstream import Network, did
    from tests.pipeline.studies import running, summary_of, wait_for, windows_archived
    from tests.support import earshot as command

    texts = pd.read_parquet(path, columns=["text"])["text"].drop_duplicates().sample(RATE * SECONDS, random_state=0)
    study, run = Path(folder, "study.toml"), Path(folder, "study-run")
    Path(folder).mkdir()
    command("init", study, "--source", "bluesky", "--describe", SENTENCE, "--window", "10s")
    authors = [did(f"author{number}") for number in range(500)]
    with closing(Network(authors[:1])) as network:  # one keeps talking, since silence is taken for a broken host
        network.saying = "Good morning"
        network.fill(authors, len(authors), network.saying)
        addresses = f"hosts = {json.dumps(network.settings()['hosts'])}\napi = {network.api.url!r}\n"
        study.write_text(study.read_text().replace("[kafka]", f"{addresses}[kafka]"))
        with running("up", study, afresh=True) as process:
            wait_for(lambda: windows_archived(run) >= 1 and network.subscriptions(), "the study to start")
            spent, began = cpu_of(process.pid), time.time()
            for start in range(0, len(texts), BURST):
                time.sleep(max(0, began + start / RATE - time.time()))
                burst = zip(authors[start % len(authors) :], texts[start : start + BURST], strict=False)
                network.call(lambda burst=burst: [network._create(author, text=text) for author, text in burst])
            ended = time.time()
            wait_for(lambda: summary_of(run)["last_window"] >= ended // 10, "the last window")
            spent, lag = cpu_of(process.pid) - spent, time.time() - (ended // 10 + 1) * 10
    found = earshot.open(run)
    stored = found.posts[found.posts["on_topic"]]["text"]
    wordless = stored[~stored.str.contains(r"hurricane|storm|\band\b", case=False)]
    print(f"{len(texts) / (ended - began):.0f} posts a second; the last window was stored {lag:.1f} s after its end.")
    print(f"All the study's processes took {1000 * spent / len(texts):.2f} ms of CPU a post.")
    print(f"The topic accepts {earshot.topic(describe=SENTENCE)(texts).sum():,} of the posts sent.")
    print(f"{len(stored):,} were stored, {len(wordless):,} with no word of the sentence:", *wordless[:5], sep="\n  ")


def cpu_of(pid: int) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in family(pid))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for function, *arguments in [
        (quality, "tweets", "newsgroups"),
        (speed, "path", "--model"),
        (live, "path", "folder"),
    ]:
        command = commands.add_parser(function.__name__)
        command.set_defaults(function=function)
        for argument in arguments:
            command.add_argument(argument)
    commands.choices["quality"].add_argument("--embedding-model", default=ENGLISH_MODEL)
    given = vars(parser.parse_args())
    given.pop("function")(**given)

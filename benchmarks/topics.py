"""How well each way of defining a topic finds it, by people's labels, and how fast texts are judged.

    python benchmarks/topics.py quality tweet-topics.json 20news-bydate.tar.gz [--embedding-model NAME]
    python benchmarks/topics.py speed POSTS.parquet [--model MODEL]

For `quality`, each topic is thinned to one text in twenty. Answers come from one half of the texts, and F1 is measured
on the other at default settings. The keywords and descriptions are model-written. MODEL is trained on 20 Newsgroups.
"""

import argparse
import json
import re
import time
from pathlib import Path

import pandas as pd

import earshot
from pipeline.experiments.training import read_labelled
from transforms.classify.embedder import load_embedder
from transforms.classify.spec import ENGLISH_MODEL

TEXTS, ONE_IN, ROUNDS, ROUND = 4000, 20, 4, 50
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for function, *arguments in [(quality, "tweets", "newsgroups"), (speed, "path", "--model")]:
        command = commands.add_parser(function.__name__)
        command.set_defaults(function=function)
        for argument in arguments:
            command.add_argument(argument)
    commands.choices["quality"].add_argument("--embedding-model", default=ENGLISH_MODEL)
    given = vars(parser.parse_args())
    given.pop("function")(**given)

"""`earshot train` and `earshot preview`."""

import math
import os
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.cli.replay import Recordings
from pipeline.cli.terminal import stdout
from pipeline.config.reading import ReadOptions
from pipeline.config.wording import printable
from pipeline.store import files
from policy_state.errors import EarshotError
from transforms.classify.spec import TopicSpec

if TYPE_CHECKING:
    from pipeline.experiments.training import HeldOut

_SAMPLE, _COSTLY_SAMPLE = 200_000, 2000
_LONGEST_SHOWN = 280


def train(
    out: Annotated[str, typer.Option(metavar="MODEL", help="The model file to write.")],
    options: ReadOptions,
    more: Annotated[list[str] | None, typer.Argument(metavar="[FILE]...", help="Further files of --corpus.")] = None,
    labelled: Annotated[
        str | None,
        typer.Option(
            metavar="PATH|20newsgroups",
            help="For the classifier: a table of text and label, or 20 Newsgroups by name, archive or folder.",
        ),
    ] = None,
    corpus: Annotated[
        list[str] | None, typer.Option(metavar="FILE...", help="For contexts: posts other than those you will replay.")
    ] = None,
    text_column: Annotated[str | None, typer.Option(metavar="NAME", help="The labelled table's texts.")] = None,
    label_column: Annotated[str | None, typer.Option(metavar="NAME", help="The labelled table's labels.")] = None,
    dimensions: Annotated[int, typer.Option(min=2, max=200, metavar="N", help="LDA topics in a context.")] = 30,
    terms: Annotated[int, typer.Option(min=2, max=30_000, metavar="N", help="Stems that LDA may use.")] = 2000,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="Fixes every random choice.")] = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier model at --out.")] = False,
) -> None:
    """Train a classifier of topics, a model of accounts' contexts, or both."""
    if more and not corpus:
        raise EarshotError(f"Put --corpus or --labelled before {more[0]}; --labelled takes one path.")
    if not labelled and not corpus:
        raise EarshotError("Give --labelled to train a classifier, --corpus to train contexts, or both.")
    corpus = [*(corpus or []), *(more or [])]
    _check_destination(out, [labelled or "", *corpus], overwrite)

    from pipeline.experiments.training import train_classifier, train_contexts
    from pipeline.inputs.corpus import distinct_posts
    from transforms.classify.models.labelled import read_labelled
    from transforms.classify.models.storage import Model, save_model

    # Both inputs are read before anything slow is fitted, so that a mistake in either shows soon.
    examples = read_labelled(labelled, text_column, label_column, seed, options.encoding) if labelled else None
    contexts = train_contexts(distinct_posts(corpus, options), dimensions, terms, seed) if corpus else None
    classifier, held_out = train_classifier(examples, seed) if examples else (None, None)
    model = Model(classifier, contexts)
    save_model(model, out)

    if examples and classifier:
        _say(f"Classifier: {len(classifier.classes)} classes, {len(classifier.words):,} words.")
        if examples.unused:
            _say(f"Left out {examples.unused:,} rows that repeat another, or lack a text or a label.")
        _show_accuracy(held_out)
    if contexts:
        _say(f"Contexts: {contexts.dimensions} LDA topics over {len(contexts.terms):,} terms.")
        for number, words in enumerate(contexts.topic_words(), 1):
            _say(f"{number:4}  {' '.join(words)}")
    _say(f"The model is in {out}, with checksum {model.checksum}.")


def preview(
    paths: Recordings,
    spec: TopicSpec,
    options: ReadOptions,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="Texts in each list.")] = 10,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help=f"Posts to sample. Default: {_SAMPLE:,}, or {_COSTLY_SAMPLE:,} for embeddings and scorers.",
        ),
    ] = None,
) -> None:
    """Show what a topic matches in recorded posts, and what it narrowly misses."""
    from pipeline.inputs.corpus import sample_texts
    from transforms.classify.analyser import load_analyser
    from transforms.classify.topics.keywords import EXCLUDED, INSIDE_A_WORD

    analyser = load_analyser(spec)
    if not analyser.has_topic:
        raise EarshotError(
            "Say what is on topic: --keywords, --model with --topic, --describe, --examples or --scorer."
        )
    texts, total = sample_texts(paths, options, limit or (_COSTLY_SAMPLE if analyser.costly else _SAMPLE))
    scores = analyser.scores(texts)
    count = int((scores >= analyser.threshold).sum())
    scope = f"a sample of {len(texts):,} of the {total:,}" if len(texts) < total else f"{total:,}"
    _say(f"On topic: {count:,} ({count / len(texts):.1%}) of {scope} posts.")

    scored = list(dict(zip(texts.to_pylist(), scores.tolist(), strict=True)).items())
    matches = [(text, score) for text, score in scored if score >= analyser.threshold]
    misses = [(text, score) for text, score in scored if -math.inf < score < analyser.threshold]
    by_keywords = bool(spec.keywords or spec.keywords_file)
    lists = {"Matches, drawn at random": matches[:show]}
    if by_keywords:
        lists["Near misses: ruled out by an exclusion"] = [miss for miss in misses if miss[1] == EXCLUDED]
        lists["Near misses: a keyword inside a longer word"] = [miss for miss in misses if miss[1] == INSIDE_A_WORD]
    else:
        _say(f"The threshold is {analyser.threshold:g}; --threshold moves it.")
        lists["The weakest other matches"] = sorted(matches[show:], key=lambda match: match[1])
        lists["Near misses"] = sorted(misses, key=lambda miss: -miss[1])
    for title, rows in lists.items():
        if rows[:show]:
            stdout.print(f"\n{title}", style="bold")
        for text, score in rows[:show]:
            line = " ".join(text.split())
            line = line if len(line) <= _LONGEST_SHOWN else line[:_LONGEST_SHOWN] + "..."
            _say(f"  {line}" if by_keywords else f"{score:7.3f}  {line}")


def _check_destination(out: str, inputs: list[str], overwrite: bool) -> None:
    if not out or out.endswith("/") or os.path.isdir(out):
        raise EarshotError(f"A model is one file, and --out {out!r} is a folder. Name a file, such as model.npz.")
    if os.path.realpath(out) in map(os.path.realpath, inputs):
        raise EarshotError(f"--out {out} is also an input. Choose another name.")
    if files.exists(out) and not overwrite:
        raise EarshotError(f"{out} already exists. Choose another --out, or pass --overwrite.")


def _show_accuracy(held_out: "HeldOut | None") -> None:
    if held_out is None:
        _say("Accuracy is unknown: no class has the five texts needed to hold one out.")
        return
    _say(f"Held-out accuracy: {held_out.accuracy:.3f} on {held_out.texts:,} texts.")
    _say("  precision  recall  --topic")
    for topic, figures in held_out.topics.items():
        precision, recall = ("-" if math.isnan(figure) else f"{figure:.2f}" for figure in figures)
        _say(f"  {precision:>9}  {recall:>6}  {topic}")


def _say(line: str) -> None:
    stdout.print(printable(line), soft_wrap=True)

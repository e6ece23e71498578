"""`earshot train`, which makes a model, and `earshot preview`, which checks a topic."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.cli.flags import Only
from pipeline.cli.terminal import say, stdout, warn
from pipeline.config.settings import ReadOptions
from pipeline.store import files
from policy_state.errors import EarshotError
from transforms.classify.spec import MULTILINGUAL_MODEL, Estimate, TopicSpec

if TYPE_CHECKING:
    import pyarrow as pa

    from pipeline.experiments.preview import Preview
    from pipeline.experiments.training import HeldOut
    from transforms.classify.analyser import Analyser

_SAMPLE, _COSTLY_SAMPLE, _SLOW_SAMPLE = 200_000, 20_000, 2000
_LONGEST_SHOWN = 280
_POSTS_FOR_LANGUAGE = 200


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
    files.require_free(out, overwrite=overwrite, inputs=[labelled, *corpus])

    from pipeline.experiments.training import read_labelled, train_classifier, train_contexts
    from pipeline.inputs.inspection import distinct_posts
    from transforms.classify.trained import Model

    # Both inputs are read before anything slow is fitted, so that a mistake in either shows soon.
    examples = read_labelled(labelled, text_column, label_column, seed, options.encoding) if labelled else None
    contexts = train_contexts(distinct_posts(corpus, options), dimensions, terms, seed) if corpus else None
    classifier, held_out = train_classifier(examples, seed) if examples else (None, None)
    model = Model(classifier, contexts)
    files.write(out, model.to_bytes())

    if examples and classifier:
        say(f"Classifier: {len(classifier.classes)} classes, {len(classifier.words):,} words.")
        if examples.unused:
            say(f"Left out {examples.unused:,} rows that repeat another, or lack a text or a label.")
        _show_accuracy(held_out)
    if contexts:
        say(f"Contexts: {contexts.dimensions} LDA topics over {len(contexts.terms):,} terms.")
        for number, words in enumerate(contexts.topic_words(), 1):
            say(f"{number:4}  {' '.join(words)}")
        if same := contexts.near_identical():
            numbers = ", ".join(str(topic + 1) for topic in same)
            advice = "Train with fewer --dimensions, or on posts by more authors."
            warn(f"{len(same)} of the {contexts.dimensions} LDA topics are near-identical ({numbers}). {advice}")
    say(f"The model is in {out}, with checksum {model.checksum}.")


def preview(
    spec: TopicSpec,
    options: ReadOptions,
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="Recorded posts: files, folders or globs, or - for standard input."),
    ] = None,
    only: Only = None,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="Texts in each list.")] = 10,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help=f"Posts to sample. Default: {_SAMPLE:,}, and fewer for embeddings and scorers.",
        ),
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="CSV", help="Write a sample of posts for you to label.")] = None,
    size: Annotated[int, typer.Option(min=3, metavar="N", help="Posts in that sample.")] = 300,
    labels: Annotated[
        str | None, typer.Option(metavar="CSV", help="That sample, labelled: print the topic's precision and recall.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier file at --out.")] = False,
) -> None:
    """Show what a topic matches in recorded posts and what it narrowly misses, or measure it against your labels."""
    spec = spec.only(only)
    if spec.topics and (out or labels):
        raise EarshotError("A sample is for one topic. Name it with --only.")
    if not paths and (out or not (labels or spec.examples)):
        raise EarshotError("Name a file of posts, or give a labelled sample to --labels.")
    if out is not None:
        files.require_free(out, overwrite=overwrite, inputs=[*(paths or []), labels, spec.examples, spec.keywords_file])
        if not out.lower().endswith(".csv"):
            raise EarshotError(f"The sample is written as CSV, so --out {out} must end in .csv.")
    if labels and spec.examples and os.path.realpath(labels) == os.path.realpath(spec.examples):
        raise EarshotError("A topic cannot be tested on its own examples. Drop --labels for cross-validated figures.")

    from pipeline.experiments.preview import Preview, sample_posts
    from transforms.classify.analyser import load_analyser
    from transforms.classify.answers import load_answers

    analyser = load_analyser(spec)
    if not analyser.has_topic:
        raise EarshotError(
            "Say what is on topic: --keywords, --model with --topic, --describe, --examples or --scorer."
        )
    warn(*analyser.warnings)
    accuracy = analyser.accuracy(load_answers(labels, options.encoding), labels) if labels else analyser.tested()
    if paths:
        posts, total = sample_posts(paths, options, limit or (_SAMPLE if analyser.sieved else most_scored(analyser)))
        posts = posts if limit else _affordable(analyser, posts)
        seen = Preview(analyser, posts)
        count = int(seen.on_topic.sum())
        scope = f"a sample of {len(posts):,} of the {total:,}" if len(posts) < total else f"{total:,}"
        say(f"On topic: {count:,} ({count / max(1, len(posts)):.1%}) of {scope} posts.")
        for name, topic in analyser.named.items():
            each = Preview(topic, posts)
            _heading(f"{name}: {each.on_topic.sum():,} ({each.on_topic.sum() / max(1, len(posts)):.1%})")
            _show_preview(each, topic, show)
        if not analyser.named:
            _show_preview(seen, analyser, show)
        if out:
            _write_sample(seen, analyser, out, size)
    if analyser.examples and spec.examples:
        _show_cross_validation(analyser, spec)
    if accuracy:
        _heading(f"By your {accuracy.labelled:,} labels")
        say(*estimate_lines(accuracy.precision, accuracy.recall, accuracy.notes))


def most_scored(analyser: "Analyser") -> int:
    return _SLOW_SAMPLE if analyser.is_slow else _COSTLY_SAMPLE if analyser.costly else _SAMPLE


def _write_sample(seen: "Preview", analyser: "Analyser", out: str, size: int) -> None:
    import numpy as np

    from pipeline.experiments.preview import write_answers
    from transforms.classify.answers import GROUPS

    sample = seen.draw(size, analyser.examples.seen if analyser.examples else (), np.random.default_rng(0))
    write_answers(out, sample)
    drawn = ", ".join(f"{sum(row.drawn_from == group for row in sample):,} from {group}" for group in GROUPS)
    _heading("A sample to label")
    say(f"  {out} has {drawn}. Write yes or no in its first column, and give it to --labels.")


def _affordable(analyser: "Analyser", posts: "pa.Table") -> "pa.Table":
    """The first posts, as far as a costly topic's keywords let through no more than it can score in good time."""
    if not (analyser.costly and analyser.keywords):
        return posts
    passed = (analyser.keywords.scores(posts["text"].combine_chunks()) > 0).cumsum()
    return posts[: int(passed.searchsorted(most_scored(analyser), side="right"))]


def _show_preview(seen: "Preview", analyser: "Analyser", show: int) -> None:
    if analyser.has_scores:
        say(f"The threshold is {analyser.threshold:g}; --threshold moves it.")
    if analyser.meaning:
        from transforms.classify.embedder import readable

        first = [readable(text) for text in seen.texts[:_POSTS_FOR_LANGUAGE].to_pylist()]
        if (foreign := sum(map(analyser.meaning.embedder.is_foreign, first))) > len(first) / 10:
            warn(
                f"{foreign / len(first):.0%} of the posts seem not to be in English, and so are off topic. "
                f"For 50 languages, use --embedding-model {MULTILINGUAL_MODEL}."
            )
    if counts := seen.keyword_counts():
        _heading("    posts     alone  keyword")
        for keyword, posts, alone in counts:
            say(f"{posts:9,} {alone:9,}  {keyword}")

    matches = seen.on_topic.nonzero()[0]
    lists = {"Matches, drawn at random": matches}
    if analyser.has_scores:
        lists["The weakest other matches"] = matches[show:][seen.scores[matches[show:]].argsort(kind="stable")]
    if show:
        lists |= {f"Near misses: {reason}": rows for reason, rows in seen.near_misses.items()}
    for title, rows in lists.items():
        distinct = dict(zip(seen.texts.take(rows).to_pylist(), seen.scores[rows].tolist(), strict=True))
        if distinct and show:
            _heading(title)
        for text, score in list(distinct.items())[:show]:
            line = " ".join(text.split())
            line = line if len(line) <= _LONGEST_SHOWN else line[:_LONGEST_SHOWN] + "..."
            say(f"{score:7.3f}  {line}" if analyser.has_scores and math.isfinite(score) else f"  {line}")

    if seen.suggestions:
        _heading(" on topic     other  suggested keyword")
        for term, on_topic, other in seen.suggestions:
            say(f"{on_topic:9,} {other:9,}  {term}")


def _show_cross_validation(analyser: "Analyser", spec: TopicSpec) -> None:
    from transforms.classify.answers import precision_and_recall

    if not (tried := analyser.examples and analyser.examples.cross_validated(spec.threshold)):
        warn("Cross-validation needs five examples of yes and, if there are any, five of no.")
        return
    texts, truth, said = tried
    if analyser.keywords:
        said &= analyser.keywords.scores(texts) > 0
    _heading(f"Cross-validated on your {len(texts):,} examples, in five folds")
    precision, recall = precision_and_recall(truth, said)
    if truth.all():
        say(*estimate_lines(None, recall, ["Precision needs examples of no."]))
    else:
        note = f"{truth.mean():.0%} of the examples are on topic. Where the topic is rarer, precision will be lower."
        say(*estimate_lines(precision, recall, [note]))


def estimate_lines(precision: Estimate | None, recall: Estimate, notes: Sequence[str]) -> Iterator[str]:
    for name, estimate, lacking in (("Precision", precision, "matched"), ("Recall", recall, "is labelled yes")):
        if estimate and estimate.value is None:
            yield f"  {name}: unknown, since no text {lacking}"
        elif estimate:
            yield f"  {name}: {estimate.value:.2f} (95% interval {estimate.low:.2f} to {estimate.high:.2f})"
    yield from (f"  {note}" for note in notes)


def _show_accuracy(held_out: "HeldOut | None") -> None:
    if held_out is None:
        say("Accuracy is unknown: no class has the five texts needed to hold one out.")
        return
    say(f"Held-out accuracy: {held_out.accuracy:.3f} on {held_out.texts:,} texts.")
    say("  precision  recall  --topic")
    for topic, figures in held_out.topics.items():
        precision, recall = ("-" if math.isnan(figure) else f"{figure:.2f}" for figure in figures)
        say(f"  {precision:>9}  {recall:>6}  {topic}")


def _heading(title: str) -> None:
    stdout.print(f"\n{title}", style="bold", soft_wrap=True)

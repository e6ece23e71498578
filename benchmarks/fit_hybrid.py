"""Fit the network that `hybrid` starts a study with.

    python benchmarks/fit_hybrid.py STREAMS WORK [--studies N] [--without STREAM]...

Random studies of the public streams, and of invented ones, are played by the present `hybrid`. What it remembered of
some accounts is kept in WORK, beside what they went on to do, and WORK/weights.npz is fitted to that. To use the file,
copy it to policy_state/hybrid/. With --without, WORK/without-STREAM.npz is also fitted, to the other streams alone.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cases import Case, Study, judged
from scipy import sparse

from pipeline.config.keys import seconds_in
from policy_state.arrays import top_k
from policy_state.hybrid import forecaster as f
from policy_state.hybrid import memory as m
from policy_state.listener import DAY
from transforms.posts import MICROSECONDS

TOPICS = {
    "congress": "gun,violence,police,justice students,school,education china,iran,israel,foreign vote,voting,ballot "
    "healthcare,aca,medicare,insurance farmers,rural,agriculture,broadband veterans,military barrett,scotus,court "
    "trump,president jobs,economy,businesses,workers census thank,thanks,congratulations",
    "trolls": "music,love,video,song merkel,deutschland,berlin shooting,killed,crash,fire game,nfl,sports,football "
    "black,racism,police,cops сирии,алеппо,сша россии,путин,рф isis,syria,aleppo,russia news выборы,выборах",
    "forum": "harvard,yale,stanford,mit,princeton job,internship,career,work financial,aid,scholarship,loan,money "
    "professor,professors,exam,grade research,phd,grad friends,roommate,campus sat,act,scores math,engineering",
    "london": "cummings,durham vaccine,vaccines deaths,toll,died economy,business,businesses webinar,online trump "
    "lockdown mental,anxiety testing,tests,tracing china,wuhan nhs,ppe,staff",
    "feeds": "ukraine,russia,putin trump,biden,republican apple,google,microsoft,ai game,games,xbox,nintendo "
    "police,arrested,murder china,chinese polsce,polski,pis climate,weather,storm deal,deals,price india,pakistan",
    "uk": "labour,miliband snp,sturgeon,scotland ukip,farage cameron,tories,tory",
}
USUAL_WINDOWS = ("5m", "15m", "15m", "30m", "1h", "1h", "2h", "4h", "8h", "1d")
WINDOWS = {"london": ("15m", "1h", "2h", "3h", "6h", "1d"), "uk": ("20s", "60s", "100s")}
STREAM_ODDS = dict.fromkeys(["congress", "trolls", "forum", "feeds", "invented"], 0.17) | {"london": 0.11, "uk": 0.04}
CONDITION_ODDS = {"seeds": 0.2, "pilot": 0.22, "budget": 0.13, "scan": 0.23, "open": 0.22}
_LONGEST, _MOMENTS, _EXAMPLES, _AHEAD = 1200, 250, 6000, 24  # windows; windows and accounts kept of a study; windows
_WIDTHS, _EPOCHS, _BATCH = (64, 32), 16, 1024
_LOSS_WEIGHTS = np.float32([1, 0.3, 0.3])  # of the forecasts


def random_study(folder, rng):
    stream = str(rng.choice(list(STREAM_ODDS), p=list(STREAM_ODDS.values())))
    window = str(rng.choice(WINDOWS.get(stream, USUAL_WINDOWS)))
    length, windows = seconds_in(window) * MICROSECONDS, rng.integers(_LONGEST // 4, _LONGEST)
    if stream == "invented":
        case, posts = Case(stream, "unused", window, 1), invented(length, windows, rng)
    else:
        case = Case(stream, str(rng.choice(TOPICS[stream].split())), window, 1)
        posts = reshaped(judged(folder, stream, case.keywords, case.since), length * windows, rng)
    authors = len(posts["author"].unique())
    case = case._replace(k=max(2, round(min(authors / 6, 400) * 12 ** -rng.random())))
    condition, changes = str(rng.choice(list(CONDITION_ODDS), p=list(CONDITION_ODDS.values()))), {}
    if rng.random() < (0.7 if condition == "open" else 0.2):
        changes["reward"] = "topic" if rng.random() < 0.85 else "activity"
    if condition != "budget" and rng.random() < 0.2:
        changes["hears"] = str(rng.choice(["all", "own"]))
    if condition in ("open", "seeds") and rng.random() < 0.12:
        changes["sample_rate"] = float(rng.choice([0.01, 0.1]))
    return stream, Study(posts, case, condition, **changes)


def reshaped(posts, span, rng):
    """Another community made from a stretch of the same posts, so that six streams stand for many."""
    authors = pc.dictionary_encode(posts["author"].combine_chunks())
    if rng.random() < 0.4:  # fewer accounts
        posts = posts.filter((rng.random(len(authors.dictionary)) < rng.uniform(0.2, 0.8))[authors.indices])
    if rng.random() < 0.25:  # quieter ones
        posts = posts.filter(rng.random(len(posts)) < rng.uniform(0.15, 0.7))
    if rng.random() < 0.08:  # steady ones, with no bursts or rhythm
        times = posts["time"]
        posts = posts.take(rng.permutation(len(posts))).drop_columns("time").append_column("time", times)
    times = posts["time"].cast(pa.int64()).to_numpy()
    start = times[times.searchsorted(times[0] + rng.random() * max(0, times[-1] - times[0] - span))]
    return posts.filter((times >= start) & (times <= start + span))


def invented(length, windows, rng):
    """A community of a sort that the public streams lack: very busy or very quiet, alike or unequal, in shifts."""
    usual_rate = 10 ** rng.uniform(-2, 1.7)  # messages of one account in one window
    size = int(np.clip(10 ** rng.uniform(4, 5.6) / windows / usual_rate, 20, 3000))
    rates = rng.lognormal(0, rng.choice([0.1, 0.7, 1.5]), size)
    turns = np.arange(windows)[:, None] * length / (DAY * MICROSECONDS) + rng.random(size) * rng.random()
    rates = rates * np.exp(rng.choice([0, 1, 3]) * np.cos(2 * np.pi * turns))
    if rng.random() < 0.5:  # each account falls silent and wakes again
        switches = rng.random((windows, size)) < 10 ** rng.uniform(-3, -1)
        rates *= (switches.cumsum(axis=0) + rng.integers(2, size=size)) % 2
    counts = rng.poisson(rates * (usual_rate / rates.mean())).ravel()
    window, author = np.divmod(np.repeat(np.arange(len(counts)), counts), size)
    usual_share, likeness = 10 ** rng.uniform(-1.7, -0.3), 10 ** rng.uniform(-0.3, 1.3)
    shares = rng.beta(likeness * usual_share, likeness * (1 - usual_share), size)
    kind = rng.choice(3, len(author), p=rng.dirichlet([2, 0.7, 0.7]))
    target = rng.choice(size, len(author), p=rng.dirichlet(np.ones(size)))
    kind[target == author] = 0
    columns = {
        "id": np.arange(len(author)).astype(str),
        "author": author.astype(str),
        "kind": np.array(["post", "repost", "reply"])[kind],
        "target": pa.array(target.astype(str), mask=kind == 0),
        "time": pa.array(((window + rng.random(len(author))) * length).astype(int), pa.timestamp("us", "UTC")),
        "on_topic": rng.random(len(author)) < shares[np.where(kind == 0, author, target)],
    }
    return pa.table(columns).sort_by("time")


def truth(study, policy):
    """What each account earns, in best-paid messages, and is delivered: two matrices of windows by accounts."""
    messages, setup = study.messages, policy.setup
    received = (messages.target != messages.nobody) & (setup.hears == "all")
    both = np.concatenate([np.arange(len(messages)), np.flatnonzero(received)])
    cells = messages.window[both] - study.windows.start, np.concatenate([messages.author, messages.target[received]])
    kinds = np.concatenate([messages.kind, messages.kind[received] + 2])
    shape = (len(study.windows) + _AHEAD, messages.nobody + 1)
    worth = (kinds < 3) * 1.0 if setup.reward == "activity" else np.array(setup.weights)[kinds] * study.on_topic[both]
    earned = sparse.csr_array((worth, cells), shape)
    if setup.reward != "count":
        earned.data = np.tanh(earned.data) / max(setup.weights) if setup.reward == "topic" else np.sign(earned.data)
    return earned, sparse.csr_array((np.ones(len(both)), cells), shape)


def examples(study, rng):
    """Inputs, the outcomes of `FORECASTS`, and weights that undo the thinning of windows in which nothing happened."""
    loop = study.start()
    listener, policy, kept = loop.listener, loop.listener.policy, []
    earned, delivered = truth(study, policy)
    code = dict(zip(study.messages.accounts.tolist(), range(study.messages.nobody), strict=True))
    for step, window in enumerate(study.windows):
        if policy.size and rng.random() < _MOMENTS / len(study.windows):
            rows = contenders(listener, loop.choice, rng)
            codes = np.array([code.get(name, study.messages.nobody) for name in listener.accounts.names(rows)])
            now = np.array([matrix[np.full(len(codes), step), codes] for matrix in (earned, delivered)]).T
            odds = np.where(now[:, 0] > 0, 1, np.where(now[:, 1] > 0, 0.35, 0.12))
            keep = rng.random(len(rows)) < odds
            shared = np.tile(policy.circumstances(window), (keep.sum(), 1))
            inputs = np.hstack([policy.describe(rows[keep], window), shared])
            kept.append((inputs, now[keep], 1 / odds[keep], np.full(keep.sum(), step), codes[keep]))
        next(study.play(loop, range(window, window + 1)))
    inputs, now, weights, steps, codes = (np.concatenate(part) for part in zip(*kept, strict=True))
    some = rng.permutation(len(inputs))[:_EXAMPLES]
    promise = np.mean([earned[steps[some] + ahead, codes[some]] > 0 for ahead in range(1, 1 + _AHEAD)], axis=0)
    return {"inputs": inputs[some], "outcomes": np.column_stack([now[some], promise]), "weights": weights[some]}


def contenders(listener, choice, rng):
    """The accounts whose forecasts matter: some followed, some runners-up, some just heard of, and a few others."""
    policy, k = listener.policy, listener.rules.k
    groups = [
        (listener.accounts.rows(choice.accounts), 50),
        (top_k(policy.score(choice.window, rng), 4 * k, rng), 60),
        (np.flatnonzero(policy.last[:, m.HEARD :].max(axis=1) >= policy.t - 2), 20),
        (np.arange(policy.size), 15),
    ]
    return np.unique(np.concatenate([rng.choice(rows, min(n, len(rows)), replace=False) for rows, n in groups]))


def loss_weights(study):
    """Each study counts about alike, however rare its topic. Promise is learned only from accounts that earned."""
    outcomes, weights = study["outcomes"], np.repeat(study["weights"][:, None], len(f.FORECASTS), axis=1)
    weights[:, f.PROMISE] *= outcomes[:, f.EARNED] > 0
    return _LOSS_WEIGHTS * weights * 1000 / (150 + (weights * np.minimum(outcomes, 3)).sum(axis=0))


def fit(studies, rng):
    """Adam on the quasi-likelihood of overdispersed counts, which is also what the last layer learns by in a study."""
    inputs, outcomes = (
        np.concatenate([study[name] for study in studies], dtype="f4") for name in ("inputs", "outcomes")
    )
    weights = np.concatenate([loss_weights(study) for study in studies], dtype="f4")
    shared = len(f.fitted()["circumstances"])
    familiar = np.array([inputs[:, -shared:].min(axis=0), inputs[:, -shared:].max(axis=0)])
    offsets = np.pad(inputs[:, :-shared][:, f.OWN_RATES], ((0, 0), (0, 1)))
    mean, spread = inputs.mean(axis=0), inputs.std(axis=0) + 0.05
    inputs -= mean
    inputs /= spread
    sizes = [inputs.shape[1], *_WIDTHS, len(f.FORECASTS)]
    layers = [(rng.normal(size=shape) / np.sqrt(shape[0])).astype("f4") for shape in pairwise(sizes)]
    biases = [np.zeros(size, "f4") for size in sizes[1:]]
    moments = [np.zeros((2, *array.shape), "f4") for array in layers + biases]
    batches = [
        batch for _ in range(_EPOCHS) for batch in np.array_split(rng.permutation(len(inputs)), len(inputs) // _BATCH)
    ]
    for step, batch in enumerate(batches):
        given = inputs[batch]
        # Exact circumstances would let the network tell the streams apart, and learn each by heart.
        given[:, -shared:] += 0.3 * rng.standard_normal((len(batch), shared), "f4")
        gradients = backward(layers, biases, given, offsets[batch], outcomes[batch], weights[batch])
        rate = 0.004 * min((step + 1) / 300, 1 - step / len(batches))
        for array, gradient, (first, second) in zip(layers + biases, gradients, moments, strict=True):
            first += 0.1 * (gradient - first)
            second += max(0.002, 1 / (step + 1)) * (gradient**2 - second)
            array -= rate * (first / (np.sqrt(second) + 1e-6) + 0.05 * array * (array.ndim == 2))
    first = layers[0] / spread[:, None]
    return {
        "inputs": first[:-shared],
        "circumstances": first[-shared:],
        "familiar": familiar,
        "first_bias": biases[0] - mean @ first,
        "second": layers[1],
        "second_bias": biases[1],
        "last": layers[2],
        "last_bias": biases[2],
    }


def backward(layers, biases, inputs, offsets, outcomes, weights):
    """The gradients of the layers, and then of the biases."""
    values = [inputs]
    for layer, bias in zip(layers[:-1], biases, strict=False):
        values.append(np.maximum(values[-1] @ layer + bias, 0))
    expected = np.exp(np.minimum(values[-1] @ layers[-1] + biases[-1] + offsets, 8))
    errors = [weights * np.maximum((expected - outcomes) / (1 + f.OVERDISPERSION * expected), -12)]
    for layer, value in zip(layers[:0:-1], values[:0:-1], strict=True):
        errors.insert(0, (errors[0] @ layer.T) * (value > 0))
    return [value.T @ error for value, error in zip(values, errors, strict=True)] + [e.sum(axis=0) for e in errors]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("streams", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--studies", type=int, default=600)
    parser.add_argument("--without", action="append", default=[], choices=TOPICS)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for number in range(options.studies):
        if not any(options.work.glob(f"{number}-*.npz")):
            stream, study = random_study(options.streams, rng := np.random.default_rng(number))
            if study.on_topic.sum() >= 100 and (
                study.seeds or study.pilot or study.settings.rules.discover != "interactions"
            ):
                np.savez(options.work / f"{number}-{stream}.npz", **examples(study, rng))
    for left_out in [None, *options.without]:
        paths = [path for path in sorted(options.work.glob("[0-9]*.npz")) if not path.stem.endswith(f"-{left_out}")]
        weights = fit([dict(np.load(path)) for path in paths], np.random.default_rng(0))
        np.savez(options.work / (f"without-{left_out}.npz" if left_out else "weights.npz"), **weights)
        print(f"Fitted on {len(paths)} studies" + (f", without {left_out}" if left_out else ""), flush=True)


if __name__ == "__main__":
    main()

"""The words from which synthetic posts are drawn, commonest first."""

from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policy_state.arrays import Floats, Ints
from transforms.posts import KINDS, MICROSECONDS, POSTS

_SUBJECTS = {
    "climate": """climate emissions carbon warming solar energy drought flood wildfire glacier renewable turbine coal
        methane heatwave forest ocean pollution grid battery ice storm species reef treaty record policy report""",
    "football": """match goal league striker keeper penalty transfer coach season derby stadium referee midfield cup
        injury fans tackle corner lineup kickoff trophy squad winger pitch relegation record score energy""",
    "music": """album song concert guitar tour band lyrics vinyl chorus festival drummer playlist single melody stage
        studio piano encore bass singer remix tickets jazz ballad record score fans season""",
    "food": """recipe dinner bread oven garlic pasta soup bakery cheese spice lunch kitchen roast butter noodles sauce
        coffee dough salad dessert market lemon grill pepper ice cup season taste""",
    "technology": """software code laptop server update bug compiler database phone chip network release browser
        robot sensor cloud startup keyboard screen password app kernel cache download battery grid report patch""",
    "health": """doctor hospital sleep vaccine clinic nurse exercise therapy patient diet virus surgery symptoms trial
        heart recovery medicine fever immune pharmacy stress blood ward dose injury pollution report policy""",
}
SUBJECTS = {name: words.split() for name, words in _SUBJECTS.items()}

_FILLER = """the a and to of in is for this that with on today new just really think people good time week big look
    great never again morning tonight everyone still love news thanks wow finally maybe story long best"""
FILLER = _FILLER.split()


START = datetime(2030, 1, 7, tzinfo=UTC)
_HOUR = 3600 * MICROSECONDS
_ANSWERS_PER_POST = 0.6
_REPOST_SHARE = 0.7


@dataclass(frozen=True)
class Accounts:
    activity: Floats  # shares of all posts
    appeal: Floats  # how readily others repost and answer it
    peak_hour: Floats
    interests: Floats  # accounts x subjects


def generate(*, accounts: int = 1500, days: int = 14, posts_per_day: int = 6000, seed: int = 0) -> pa.Table:
    """About `posts_per_day` messages a day from `START` on, in time order.

    The table has the columns of `POSTS`, and `subject`: which of `SUBJECTS` a text was drawn from.
    """
    rng = np.random.default_rng(seed)
    people = Accounts(
        activity=_shares(np.minimum(rng.pareto(1.2, accounts) + 0.2, 60)),
        appeal=rng.lognormal(0, 1, accounts),
        peak_hour=(rng.choice([3, 14, 20], accounts) + rng.normal(0, 2, accounts)) % 24,
        interests=rng.dirichlet(np.full(len(SUBJECTS), 0.25), accounts),
    )
    hours = days * 24
    authors, times, subjects = _originals(rng, people, hours, days * posts_per_day / (1 + _ANSWERS_PER_POST))
    parents, answerers, answer_times = _answers(rng, people, authors, times, subjects)
    in_time = answer_times < hours * _HOUR
    parents, answerers, answer_times = parents[in_time], answerers[in_time], answer_times[in_time]

    # From here on a row is a message: first the originals, each its own parent, then the answers.
    kinds = np.concatenate([np.zeros(len(authors), int), np.where(rng.random(len(parents)) < _REPOST_SHARE, 1, 2)])
    parents = np.concatenate([np.arange(len(authors)), parents])
    names = pa.array([f"synthetic_{number:05}" for number in range(accounts)])
    ids = pc.binary_join_element_wise(f"s{seed}", pa.array(np.arange(len(kinds))).cast(pa.string()), "-")
    targets = names.take(pa.array(authors[parents], mask=kinds == 0))
    bodies = _texts(rng, subjects[parents]).take(np.where(kinds == 1, parents, np.arange(len(kinds))))
    openings = pc.binary_join_element_wise(pa.array([None, "RT @", "@"]).take(kinds), targets, " ", "").fill_null("")
    columns = {
        "id": ids,
        "author": names.take(np.concatenate([authors, answerers])),
        "text": pc.binary_join_element_wise(openings, bodies, ""),
        "time": np.concatenate([times, answer_times]) + int(START.timestamp()) * MICROSECONDS,
        "kind": pa.array(KINDS).take(kinds),
        "target": targets,
        "original": ids.take(pa.array(parents, mask=kinds != 1)),
    }
    table = pa.table(
        {f.name: columns.get(f.name, pa.nulls(len(kinds), f.type)) for f in POSTS}, schema=POSTS
    ).append_column("subject", pa.array(list(SUBJECTS)).take(subjects[parents]))
    return table.sort_by("time")


def _originals(rng: np.random.Generator, people: Accounts, hours: int, expected: float) -> tuple[Ints, Ints, Ints]:
    """Who posts, when and on what: a daily rhythm, with bursts by single accounts and surges of whole subjects."""
    bursts = np.zeros_like(people.activity)
    surges = np.zeros(len(SUBJECTS))
    drawn = []
    for hour in range(hours):
        bursts = 0.8 * bursts + 25 * (rng.random(len(bursts)) < 1 / 200)
        surges = 0.9 * surges + 3 * (rng.random(len(surges)) < 1 / 100)
        rhythm = np.exp(1.5 * np.cos(2 * np.pi * (hour - people.peak_hour) / 24))
        rates = (people.activity * rhythm * (1 + bursts))[:, None] * people.interests * (1 + surges)
        # Over-drawn and then thinned, so that a surge adds posts and the total still comes out as asked.
        cells = np.repeat(np.arange(rates.size), rng.poisson(rates.ravel() * expected / hours))
        drawn.append((cells, hour * _HOUR + rng.integers(_HOUR, size=len(cells))))
    cells, times = map(np.concatenate, zip(*drawn, strict=True))
    kept = rng.random(len(cells)) * len(cells) < expected
    return cells[kept] // len(SUBJECTS), times[kept], cells[kept] % len(SUBJECTS)


def _answers(
    rng: np.random.Generator, people: Accounts, authors: Ints, times: Ints, subjects: Ints
) -> tuple[Ints, Ints, Ints]:
    """Which post each repost or reply answers, who writes it and when. Accounts answer on what interests them."""
    pull = people.appeal[authors] * rng.lognormal(0, 1, len(authors))
    parents = np.repeat(np.arange(len(authors)), rng.poisson(_shares(pull) * len(authors) * _ANSWERS_PER_POST))
    answerers = np.zeros(len(parents), np.int64)
    for subject in range(len(SUBJECTS)):
        rows = np.flatnonzero(subjects[parents] == subject)
        keenness = _shares(np.sqrt(people.activity) * people.interests[:, subject])
        answerers[rows] = rng.choice(len(keenness), len(rows), p=keenness)
    delays = 1 + rng.exponential(_HOUR / 2, len(parents)).astype(np.int64)
    others = answerers != authors[parents]
    return parents[others], answerers[others], (times[parents] + delays)[others]


def _texts(rng: np.random.Generator, subjects: Ints) -> pa.Array:
    """Word salad: mostly filler and the subject's own words, with a few strays so that classifying can go wrong."""
    lists = [*SUBJECTS.values(), FILLER]
    sizes = np.array([len(words) for words in lists])
    lengths = rng.integers(6, 20, len(subjects))
    own = subjects.repeat(lengths)
    draw = rng.random(len(own))
    sources = np.select([draw < 0.5, draw < 0.6], [len(SUBJECTS), rng.integers(len(SUBJECTS), size=len(own))], own)
    ranks = (rng.random(len(own)) ** 1.7 * sizes[sources]).astype(np.int64)
    words = pa.array([word for words in lists for word in words]).take((sizes.cumsum() - sizes)[sources] + ranks)
    return pc.binary_join(pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), words), " ")


def _shares(weights: Floats) -> Floats:
    return np.asarray(weights / weights.sum())

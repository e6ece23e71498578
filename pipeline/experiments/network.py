"""A seeded, synthetic social network. No real person or post is behind any of it."""

from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policy_state.arrays import Floats, Ints
from transforms.posts import KINDS, MICROSECONDS, POSTS

# What is said on each subject, commonest first.
_CLAUSES = {
    "climate": """the climate report says emissions are still rising; carbon emissions from coal fell again;
        the climate march filled the square; solar energy is now cheaper than coal; a carbon tax is back in the
        climate plan; ocean warming broke another record; methane emissions were left out of the climate treaty;
        the drought and the heatwave are what warming looks like; the forest stores less carbon after each wildfire;
        solar panels and wind turbines ran the whole grid; warming has taken half the glacier; the flood has people
        talking about climate policy""",
    "football": """the striker scored a late goal to win the match; the keeper saved a penalty in the cup match;
        the coach says the squad can win the league; the referee gave a penalty and the fans are furious; the derby
        match sold out the stadium; our new striker is the best transfer of the season; one more goal keeps the
        squad in the league; the coach changed the midfield before kickoff; the fans sang until the cup left the
        pitch; an injury ends the season for our keeper; the league table says relegation; the winger has a record
        for goals from a corner""",
    "music": """the band has a new album and a tour; the singer opened the concert with a new song; the guitar
        melody is the best song on the album; tickets for the concert tour sold out; the band played the whole album
        on stage; the festival has a jazz stage for piano and guitar; the singer wrote the lyrics in the studio;
        the fans knew the chorus of every song; the album is out on vinyl at last; the drummer has left the band;
        the encore was a piano ballad; the festival playlist is one long remix""",
    "food": """this pasta recipe needs more garlic; dinner is soup with fresh bread and butter; the bakery takes its
        bread out of the oven at six; the recipe says to roast the garlic in butter; lunch was noodles in a pepper
        sauce; the cheese from the market made the dinner; my kitchen smells of bread dough and coffee; a little
        lemon saves any salad or soup; the oven burned the dessert again; the sauce for the pasta takes all day;
        the spice stall has the best lunch in the market; the kitchen is trying a new cheese recipe""",
    "technology": """the software update broke the server again; one line of code fixed the database bug; the new
        laptop has a faster chip and a better screen; the phone app needs an update and a new password; the server
        lost its network during the release; the browser update has a patch for that bug; the compiler found a bug
        in old code; the startup moved its database to the cloud; the robot runs on open software; my phone battery
        outlasts my laptop; the kernel release adds code for the new chip; the app keeps its cache on the server""",
    "health": """the doctor says sleep and exercise beat any medicine; the hospital needs more nurses for its
        patients; the clinic has the new vaccine in stock; the vaccine trial protected most patients from the virus;
        the nurse says the fever is a common symptom; the hospital opened a ward for heart surgery; my doctor wants
        a blood test and a better diet; exercise therapy speeds recovery after surgery; stress and poor sleep weaken
        the immune system; the pharmacy has run out of that medicine; the clinic sees more patients with the virus;
        the heart patient left hospital early""",
}
SUBJECTS = {name: [" ".join(clause.split()) for clause in text.split(";")] for name, text in _CLAUSES.items()}
_OPENINGS = "Just heard that|I think|Apparently|Today I learned that|Turns out|Looks like|They say|Guess what:|So|Wow,"
_JOINS = ", and |, but |. Also, |. Meanwhile |. By the way, "
_ENDINGS = ".|!|. Thoughts?|. More soon.|. What a week.|. Who knew?|. Long story.|. Tell everyone.|. Not again.|..."

START = datetime(2030, 1, 7, tzinfo=UTC)
_HOUR = 3600 * MICROSECONDS
_ANSWERS_PER_POST = 0.6
_REPOST_SHARE = 0.7


@dataclass(frozen=True)
class Population:
    activity: Floats  # shares of all posts
    appeal: Floats  # how readily others repost and answer it
    peak_hour: Floats
    interests: Floats  # accounts x subjects


def generate(*, accounts: int = 1500, days: int = 14, posts_per_day: int = 6000, seed: int = 0) -> pa.Table:
    """About `posts_per_day` messages a day from `START` on, in time order.

    The table has the columns of `POSTS`, and `subject`: which of `SUBJECTS` a text was drawn from.
    """
    rng = np.random.default_rng(seed)
    people = Population(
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


def _originals(rng: np.random.Generator, people: Population, hours: int, expected: float) -> tuple[Ints, Ints, Ints]:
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
    rng: np.random.Generator, people: Population, authors: Ints, times: Ints, subjects: Ints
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
    """A sentence or two on each subject. The second may stray to another, so that classifying can go wrong."""
    count, clauses = len(subjects), pa.array([clause for each in SUBJECTS.values() for clause in each])
    per_subject = len(clauses) // len(SUBJECTS)

    def any_of(choices: str) -> pa.Array:
        return pa.array(options := choices.split("|")).take(rng.integers(len(options), size=count))

    first = (rng.random(count) ** 1.4 * per_subject).astype(np.int64)
    second = (first + rng.integers(1, per_subject, count)) % per_subject
    draw = rng.random(count)
    others = np.where(draw < 0.08, rng.integers(len(SUBJECTS), size=count), subjects)
    more = clauses.take(pa.array(others * per_subject + second, mask=draw > 0.7))
    more = pc.binary_join_element_wise(any_of(_JOINS), more, "").fill_null("")
    said = clauses.take(subjects * per_subject + first)
    return pc.binary_join_element_wise(any_of(_OPENINGS), " ", said, more, any_of(_ENDINGS), "")


def _shares(weights: Floats) -> Floats:
    return np.asarray(weights / weights.sum())

"""Named replays of the public streams, for benchmarks that measure yield."""

from contextlib import contextmanager
from itertools import islice

from pipeline.config.reading import ReplayOptions
from pipeline.config.settings import Settings
from pipeline.experiments.compare.prepared import prepare

FILES = {
    "congress": "congress.parquet",
    "trolls": "trolls.parquet",
    "forum": "forum.parquet",
    "uk": "uk-election.jsonl.zst",
}

# Each case is named after its stream, and has keywords, a window and k. Without keywords, activity is what earns.
GROUPS = {
    "headline": {
        "congress-covid": ("covid,covid19,coronavirus,pandemic,vaccine", "15m", 50),
        "congress-climate": ("climate,energy,wildfire,wildfires,environment", "1h", 20),
        "trolls-election": ("trump,clinton,hillary,obama,election", "15m", 20),
        "forum-essays": ("essay,essays,application,deadline,admission", "1h", 100),
    },
    # No constant of the hybrid policy was chosen on these, or on the headline cases.
    "held-out": {
        "congress-guns": ("gun,violence,police,justice", "15m", 20),
        "congress-schools": ("students,school,schools,education", "3h", 30),
        "congress-abroad": ("china,iran,israel,foreign", "30m", 15),
        "trolls-music": ("music,love,video,song", "10m", 40),
        "trolls-germany": ("merkel,deutschland,berlin", "1h", 5),
        "trolls-crime": ("shooting,killed,crash,fire", "5m", 15),
        "forum-universities": ("harvard,yale,stanford,mit,princeton", "15m", 40),
        "forum-careers": ("job,internship,career,work", "4h", 100),
        "forum-activity": ("", "1h", 50),
        "uk-labour": ("labour,miliband", "100s", 50),
    },
    # Quick ones, with topics and settings that were used in choosing the constants.
    "development": {
        "congress-health": ("healthcare,aca,medicare,insurance,medicaid", "2h", 50),
        "congress-farms": ("farmers,rural,agriculture,broadband", "1h", 40),
        "trolls-sport": ("game,nfl,sports,football,baseball", "1h", 30),
        "forum-aid": ("financial,aid,scholarship,loan,money", "2h", 200),
        "uk-scotland": ("snp,sturgeon,scotland", "100s", 100),
    },
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}


def stream_of(name):
    return name.partition("-")[0]


@contextmanager
def opened(name, streams, model=None):
    """Gives the featurised case, its settings, and the reward of its best fixed set."""
    keywords, window, k = CASES[name]
    topic = {"keywords": keywords.split(",")} if keywords else {"reward": "activity"}
    settings = Settings(window=window, k=k, model=model, **topic)
    path = str(streams / FILES[stream_of(name)])
    with prepare([path], settings, ReplayOptions(workers=1), terms=bool(model)) as arena:
        yield arena, settings, sum(islice(arena.hindsight(settings, [k]).earnings.values(), k))

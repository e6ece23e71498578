"""What the platforms' readers share."""

import re

from transforms.parse.identifiers import identifier
from transforms.parse.problems import Unusable
from transforms.posts import Deletion, Loss, Post, Profile

# A page may hold good posts and bad ones, so a bad one is an item like the others.
Item = Post | Deletion | Loss | Profile | Unusable
Id = str | int | float | None

RETWEET_PREFIX = re.compile(r"RT @(\w+)")


def required_id(value: object, what: str) -> str:
    text = identifier(value)
    if text is None:
        raise Unusable(f"it has no {what}")
    return text

"""What the sources that talk to a platform share."""

from collections.abc import Iterator, Sequence
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

from msgspec import Meta

from policy_state.errors import EarshotError
from transforms.parse.problems import quoted

T = TypeVar("T")

USUAL_PATIENCE = 30.0
Patience = Annotated[
    float,
    Meta(ge=0.1, le=600, description="Seconds of silence after which a connection is dead. Other waits scale with it."),
]

_NAMES_SHOWN = 50


def require_url(setting: str, url: str, scheme: str) -> None:
    """`scheme` is the encrypted one. Its plain form is for this machine only, since it may carry a token."""
    parts = urlsplit(url)
    local = parts.scheme == scheme[:-1] and parts.hostname in ("localhost", "127.0.0.1", "::1")
    bare = parts.hostname and parts.port != 0 and not (parts.query or parts.fragment or "@" in parts.netloc)
    if not (bare and (local or parts.scheme == scheme) and url.isascii() and url.isprintable() and " " not in url):
        raise ValueError(f"{setting} must read {scheme}://HOST, with no login or query ({scheme[:-1]}:// on loopback)")


def batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def require_found(platform: str, missing: Sequence[str]) -> None:
    if missing:
        more = f" and {len(missing) - _NAMES_SHOWN:,} more" if len(missing) > _NAMES_SHOWN else ""
        names = ", ".join(map(quoted, missing[:_NAMES_SHOWN]))
        raise EarshotError(f"{platform} has no account named {names}{more}. Correct or remove each, or give its id.")

"""X, through the filtered stream of API v2."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Meta

from pipeline.config.starter import Starter
from pipeline.connectors.remote import USUAL_PATIENCE, Patience, require_url
from pipeline.connectors.source import Findings, Links, Source, SourceContext, SourceSettings

_LONGEST_NAME = 64  # of a variable; a token is longer


class XSettings(SourceSettings, tag="x", frozen=True, kw_only=True):
    received: Annotated[
        bool, Meta(description="Also buy other people's replies to, and reposts of, the followed accounts.")
    ] = False
    buy_profiles: Annotated[
        bool, Meta(description="Also ask for each post's author, whom X charges for, to fill the profiles table.")
    ] = False
    token_env: Annotated[str, Meta(description="Environment variable that holds the bearer token.")] = "X_BEARER_TOKEN"
    token_file: Annotated[str | None, Meta(description="File that holds the token instead.")] = None
    max_rules: Annotated[int, Meta(ge=1, description="Rules that your project may have.")] = 1000
    rule_length: Annotated[int, Meta(ge=100, description="Characters that a rule may have.")] = 1024
    api: Annotated[str, Meta(description="X's API.")] = "https://api.x.com"
    patience: Patience = USUAL_PATIENCE

    title = "X's filtered stream"
    starter = Starter(
        study="""\
seeds = "seeds.txt"   # accounts to start from, one a line; others are met in reposts and replies
daily_posts = 1000   # X charges for each post, so the stream stops for the day at this many""",
        source='token_env = "X_BEARER_TOKEN"   # the environment variable that holds your token',
        advice="Edit it, list some accounts in seeds.txt beside it",
    )
    links = Links(
        accounts=[(r"(\d+)", r"https://x.com/i/user/\1"), (r"(\w{1,15})", r"https://x.com/\1")],
        posts=[(r"(\d+)", r"https://x.com/i/status/\1")],
        formats=["twitter", "x-"],
    )

    def __post_init__(self) -> None:
        require_url("api", self.api, "https")
        if not self.token_env.isidentifier() or len(self.token_env) > _LONGEST_NAME:
            raise ValueError("token_env is the name of an environment variable, not the token or $NAME")
        if self.token_file and self.token_file.startswith(("AAAAAAAA", "Bearer ")):
            raise ValueError("token_file is the name of a file, not the token")

    @property
    def scale(self) -> float:
        """Of X's documented waits."""
        return self.patience / USUAL_PATIENCE

    def read_seeds(self, path: str) -> list[str]:
        from pipeline.inputs.lists import read_accounts

        return read_accounts(path, groups=True)  # resolving them says why X's lists are not read

    def recheck(self, ids: Sequence[str], folder: str) -> Iterator[Findings]:
        from pipeline.connectors.x.api import recheck

        return recheck(self, folder, ids)


def open_source(settings: XSettings, context: SourceContext) -> Source:
    from pipeline.connectors.x.source import X

    return X(settings, context)

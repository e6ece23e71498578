"""X's API v2: the source's settings, requests and their failures in plain words, and the check of stored posts."""

import logging
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta

from pipeline.config.starter import Starter
from pipeline.config.toml import beside
from pipeline.connectors.remote import (
    LONGEST_REQUEST,
    RETRIES,
    UNREADABLE,
    USUAL_PATIENCE,
    Api,
    BackOff,
    Patience,
    TransientError,
    batches,
    present,
    require_found,
    require_url,
    wait_asked,
)
from pipeline.connectors.source import Findings, Links, Source, SourceContext, SourceSettings
from policy_state.errors import EarshotError
from transforms.parse.lists import read_accounts
from transforms.parse.platforms.x import read_compliance
from transforms.parse.problems import Unusable, quoted
from transforms.posts import Deletion, Profile

if TYPE_CHECKING:
    import httpx

_ID = re.compile(r"[0-9]{1,19}")
_HANDLE = re.compile(r"\w{1,15}", re.ASCII)
_HANDLES_AT_ONCE = 100
USER_FIELDS = "username,name,description,public_metrics"  # X charges by the user, whatever the fields
_log = logging.getLogger(__name__)
_JOBS = "/2/compliance/jobs"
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
        return read_accounts(path, groups=True)  # resolving them says why X's lists are not read

    def recheck(self, ids: Sequence[str], folder: str) -> Iterator[Findings]:
        """The posts that X says to delete, from one job. A job that fails raises, and so finds nothing gone."""
        if not (asked := set(filter(is_id, ids))):
            return
        with closing(XApi(self, folder, RETRIES)) as api:
            results = _compliance_job(api, sorted(asked), self.patience)
        try:
            items = [item for line in results.splitlines() if line.strip() for item in read_compliance(line)]
        except (Unusable, *UNREADABLE):
            raise EarshotError("The results of X's compliance job cannot be read") from None
        gone = {item.id for item in items if isinstance(item, Deletion) and item.id}  # it asked about no accounts
        yield Findings(len(asked), [Deletion(each, None) for each in sorted(gone & asked)])


def open_source(settings: XSettings, context: SourceContext) -> Source:
    from pipeline.connectors.x.source import X

    return X(settings, context)


def is_id(name: str) -> bool:
    """Whether a name is a numeric id. Nothing else may go into a rule, where it could be an operator."""
    return bool(_ID.fullmatch(name))


class Waits:
    """The pauses that X documents for each kind of failure, times `scale`."""

    def __init__(self, scale: float) -> None:
        self._back_offs = {
            "network": BackOff(0.25 * scale, 16 * scale, step=0.25 * scale),
            "http": BackOff(5 * scale, 320 * scale),
            "limit": BackOff(60 * scale, LONGEST_REQUEST * scale),
        }

    def after(self, failure: TransientError) -> float:
        return self._back_offs[failure.kind].pause(failure.wait)

    def reset(self) -> None:
        for back_off in self._back_offs.values():
            back_off.reset()


class Problem(msgspec.Struct):
    """An error as X reports it."""

    title: str = ""
    type: str = ""
    value: str = ""  # of a refused rule
    disconnect_type: str | None = None
    connection_issue: str | None = None
    reset_date: str | None = None  # of a spending cap

    @property
    def name(self) -> str:
        """X's code for it. The free text is left out of logs and gaps, since it may repeat an account or a token."""
        codes = (self.type.rpartition("/")[2], self.title)
        return next((code for code in codes if re.fullmatch(r"[A-Za-z -]{1,40}", code)), "no reason given")


class Paging(msgspec.Struct, frozen=True):
    next_token: str | None = None


class _Audience(msgspec.Struct, frozen=True):
    followers_count: int | None = None


class _FoundUser(msgspec.Struct):
    id: str
    username: str
    name: str | None = None
    description: str | None = None
    public_metrics: _Audience = _Audience()

    def profile(self) -> Profile:
        followers = self.public_metrics.followers_count
        return Profile(self.id, self.username.lower(), self.name, self.description or None, followers, None, present())


class _Users(msgspec.Struct):
    data: list[_FoundUser] = []


class XApi(Api):
    """Makes requests to X. It reads the token only when first used."""

    def __init__(self, settings: XSettings, folder: str, retries: int = 0) -> None:
        super().__init__("X", settings.api, settings.patience, Waits(settings.scale), retries)
        self._file, self._variable = settings.token_file and beside(folder, settings.token_file), settings.token_env
        self._place = f"the file {self._file}" if self._file else f"the environment variable {self._variable}"

    def resolve(self, names: Sequence[str]) -> tuple[list[str], list[Profile]]:
        """The ids of accounts as a person would type them, and the profiles that came with those of handles."""
        if address := next((name for name in names if "/lists/" in name), None):
            raise EarshotError(f"{address} is a list, and X charges for each member. List the accounts themselves.")
        typed = [name.removeprefix("@").lower() for name in names]
        found = {name: name for name in typed if is_id(name)}
        handles = [name for name in dict.fromkeys(typed) if name not in found]
        require_found("X", [name for name in handles if not _HANDLE.fullmatch(name)])  # before paying for the rest
        profiles = []
        for batch in batches(handles, _HANDLES_AT_ONCE):
            query = {"usernames": ",".join(batch), "user.fields": USER_FIELDS}
            users = self.ask("GET", "/2/users/by", _Users, params=query).data
            profiles += [user.profile() for user in users]
            found |= {user.username.lower(): user.id for user in users}
        require_found("X", [name for name in handles if name not in found])
        return [found[name] for name in typed], profiles

    def credentials(self) -> dict[str, str]:
        try:
            text = Path(self._file).read_text("utf-8-sig") if self._file else os.getenv(self._variable, "")
        except OSError as error:
            raise EarshotError(f"Cannot read token_file {self._file}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise EarshotError(f"token_file {self._file} is not UTF-8 text. Save the token in it as UTF-8.") from None
        token = text.strip().strip("\"'").removeprefix("Bearer ")
        if not re.fullmatch(r"[!-~]+", token):
            raise EarshotError(f"X needs your app's bearer token. Put it, and nothing else, in {self._place}.")
        return {"Authorization": f"Bearer {token}"}

    def failure(self, response: "httpx.Response") -> EarshotError:
        problem, status = Problem(), response.status_code
        with suppress(*UNREADABLE):
            problem = msgspec.json.decode(response.read(), type=Problem)
        cause = f"X answered HTTP {status} ({problem.name})"
        if status == HTTPStatus.UNAUTHORIZED:
            return EarshotError(f"{cause}. Check the bearer token in {self._place}.")
        if problem.title == "SpendCapReached":  # a 403. It is asked again hourly, since the cap may be raised
            until = f" until {day}" if re.fullmatch(r"\d{4}-\d\d-\d\d", day := problem.reset_date or "") else ""
            return TransientError(
                f"X answered HTTP {status} (SpendCapReached): the account's spending limit blocks it{until}; "
                "raise that in X's developer console",
                "limit",
            )
        if status == HTTPStatus.FORBIDDEN:
            return EarshotError(f"{cause}. Check that the token's app has access to this part of X's API.")
        if status == HTTPStatus.PAYMENT_REQUIRED:  # capture carries on by itself once there is credit again
            return TransientError(f"{cause}: the account's credit is spent; buy more in X's developer console", "limit")
        if problem.connection_issue == "TooManyConnections":
            return TransientError(
                f"X answered HTTP {status} (TooManyConnections): the app's one stream is in use by another program "
                "or study, or X has not yet noticed that the last one ended",
                "limit",
            )
        if problem.name == "usage-capped":
            cause += ": the project has had all the posts that X allows it this billing month"
        kind: Literal["limit", "http"] = "limit" if status == HTTPStatus.TOO_MANY_REQUESTS else "http"
        return TransientError(cause, kind, wait_asked(status, response.headers))


class _Job(msgspec.Struct):
    id: str
    status: str
    upload_url: str = ""
    download_url: str = ""


class _JobAnswer(msgspec.Struct):
    data: _Job


def _compliance_job(api: XApi, ids: Sequence[str], patience: float) -> bytes:
    """Take one job from its start to its results."""
    created = job = api.ask("POST", _JOBS, _JobAnswer, json={"type": "tweets"}).data
    path = f"{_JOBS}/{job.id}"
    try:
        _transfer(api, "PUT", job.upload_url, content="\n".join(ids) + "\n", headers={"Content-Type": "text/plain"})
        _log.info("Waiting for X to check %d posts.", len(ids))
        while job.status not in ("complete", "failed", "expired"):
            time.sleep(patience)
            job = api.ask("GET", path, _JobAnswer).data
    except BaseException:
        with suppress(EarshotError):  # an unfinished job would keep X from taking the next
            api.ask_once("DELETE", path, bytes)
        raise
    if job.status != "complete":
        raise EarshotError(f"X's compliance job ended as {quoted(job.status)}")
    return _transfer(api, "GET", job.download_url or created.download_url)


def _transfer(api: XApi, method: str, url: str, **options: Any) -> bytes:
    """Use one of a job's addresses. Their queries are signatures, and so are never shown."""
    try:
        require_url("The address of a compliance job", url.partition("?")[0], "https")
    except ValueError as error:
        raise EarshotError(str(error)) from None
    return api.ask(method, url, bytes, **options)

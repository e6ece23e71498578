"""Requests to X: their failures in plain words, the waits after each, and the jobs that say which posts must go."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import httpx
import msgspec

from pipeline.config.toml import beside
from pipeline.connectors.remote import (
    LONGEST_REQUEST,
    RETRIES,
    BackOff,
    TransientError,
    batches,
    present,
    require_found,
    require_url,
    retrying,
)
from pipeline.connectors.source import Findings
from pipeline.connectors.x import XSettings
from policy_state.errors import EarshotError
from transforms.parse.platforms.x import read_compliance
from transforms.parse.problems import Unusable, quoted
from transforms.posts import Deletion, Profile

T = TypeVar("T")

_ID = re.compile(r"[0-9]{1,19}")
_HANDLE = re.compile(r"\w{1,15}", re.ASCII)
_HANDLES_AT_ONCE = 100
USER_FIELDS = "username,name,description,public_metrics"  # X charges by the user, whatever the fields
_log = logging.getLogger(__name__)
_JOBS = "/2/compliance/jobs"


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


class _Metrics(msgspec.Struct):
    followers_count: int | None = None


class _User(msgspec.Struct):
    id: str
    username: str
    name: str | None = None
    description: str | None = None
    public_metrics: _Metrics = msgspec.field(default_factory=_Metrics)

    def profile(self) -> Profile:
        followers = self.public_metrics.followers_count
        return Profile(self.id, self.username.lower(), self.name, self.description or None, followers, None, present())


class _Users(msgspec.Struct):
    data: list[_User] = []


class Api:
    """Makes requests to X. It reads the token, and connects, only when first used."""

    def __init__(self, settings: XSettings, folder: str) -> None:
        self._settings = settings
        self._file = settings.token_file and beside(folder, settings.token_file)
        self._place = f"the file {self._file}" if self._file else f"the environment variable {settings.token_env}"

    @cached_property
    def client(self) -> httpx.Client:
        headers = {"Authorization": f"Bearer {self._token()}"}
        return httpx.Client(base_url=self._settings.api, headers=headers, timeout=self._settings.patience)

    @contextmanager
    def open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """A successful response, not yet read. `path` may be a whole address; the token goes only to X's own."""
        request, home = self.client.build_request(method, path, **options), self.client.base_url
        if (request.url.scheme, request.url.netloc) != (home.scheme, home.netloc):
            del request.headers["Authorization"]
        try:
            with closing(self.client.send(request, stream=True)) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except httpx.ReadTimeout:
            raise TransientError(f"X sent nothing for {self._settings.patience:g}s", "network") from None
        except (httpx.ReadError, httpx.RemoteProtocolError):
            raise TransientError("X dropped the connection", "network") from None
        except httpx.RequestError as error:
            raise TransientError(
                f"X is unreachable at {self._settings.api} ({type(error).__name__})", "network"
            ) from None

    def ask(self, method: str, path: str, shape: type[T], **options: Any) -> T:
        with self.open(method, path, **options) as response:
            try:
                return msgspec.json.decode(response.read(), type=shape)
            except (msgspec.DecodeError, UnicodeError):
                raise TransientError(f"{self._settings.api} gave an answer that is not X's", "http") from None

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

    def close(self) -> None:
        if "client" in vars(self):
            self.client.close()

    def _token(self) -> str:
        try:
            text = Path(self._file).read_text("utf-8-sig") if self._file else os.getenv(self._settings.token_env, "")
        except OSError as error:
            raise EarshotError(f"Cannot read token_file {self._file}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise EarshotError(f"token_file {self._file} is not UTF-8 text. Save the token in it as UTF-8.") from None
        token = text.strip().strip("\"'").removeprefix("Bearer ")
        if not re.fullmatch(r"[!-~]+", token):
            raise EarshotError(f"X needs your app's bearer token. Put it, and nothing else, in {self._place}.")
        return token

    def _refusal(self, response: httpx.Response) -> EarshotError:
        problem, wait, status = Problem(), 0.0, response.status_code
        with suppress(msgspec.DecodeError, UnicodeError):
            problem = msgspec.json.decode(response.read(), type=Problem)
        cause = f"X answered HTTP {status} ({problem.name})"
        if response.url.netloc != self.client.base_url.netloc:  # the token never went there
            return TransientError(f"{response.url.host} answered HTTP {status}", "http")
        if status == httpx.codes.UNAUTHORIZED:
            return EarshotError(f"{cause}. Check the bearer token in {self._place}.")
        if problem.title == "SpendCapReached":  # a 403. It is asked again hourly, since the cap may be raised
            until = f" until {day}" if re.fullmatch(r"\d{4}-\d\d-\d\d", day := problem.reset_date or "") else ""
            return TransientError(
                f"X answered HTTP {status} (SpendCapReached): the account's spending limit blocks it{until}; "
                "raise that in X's developer console",
                "limit",
            )
        if status == httpx.codes.FORBIDDEN:
            return EarshotError(f"{cause}. Check that the token's app has access to this part of X's API.")
        if status == httpx.codes.PAYMENT_REQUIRED:  # capture carries on by itself once there is credit again
            return TransientError(f"{cause}: the account's credit is spent; buy more in X's developer console", "limit")
        if problem.connection_issue == "TooManyConnections":
            return TransientError(
                f"X answered HTTP {status} (TooManyConnections): the app's one stream is in use by another program "
                "or study, or X has not yet noticed that the last one ended",
                "limit",
            )
        if problem.name == "usage-capped":
            cause += ": the project has had all the posts that X allows it this billing month"
        if status == httpx.codes.TOO_MANY_REQUESTS:
            # The reset time comes with every answer, but matters only if it is the calls that ran out.
            if response.headers.get("x-rate-limit-remaining", "0") == "0":
                with suppress(ValueError):
                    wait = int(response.headers.get("x-rate-limit-reset", "")) - time.time()
            return TransientError(cause, "limit", wait)
        return TransientError(cause, "http")


class _Job(msgspec.Struct):
    id: str
    status: str
    upload_url: str = ""
    download_url: str = ""


class _JobAnswer(msgspec.Struct):
    data: _Job


def recheck(settings: XSettings, folder: str, ids: Sequence[str]) -> Iterator[Findings]:
    """The posts that X says to delete, from one job. A job that fails raises, and so finds nothing gone."""
    if not (asked := set(filter(is_id, ids))):
        return
    with closing(Api(settings, folder)) as api:
        results = _JobClient(api, settings).results(sorted(asked))
    try:
        items = [item for line in results.splitlines() if line.strip() for item in read_compliance(line)]
    except (Unusable, msgspec.DecodeError, UnicodeError):
        raise EarshotError("The results of X's compliance job cannot be read") from None
    gone = {item.id for item in items if isinstance(item, Deletion) and item.id}  # this job asked about no accounts
    yield Findings(len(asked), [Deletion(each, None) for each in sorted(gone & asked)])


class _JobClient:
    """Takes one job from its start to its results."""

    def __init__(self, api: Api, settings: XSettings) -> None:
        self._api, self._settings = api, settings

    def results(self, ids: Sequence[str]) -> bytes:
        created = job = self._retrying(lambda: self._api.ask("POST", _JOBS, _JobAnswer, json={"type": "tweets"})).data
        path = f"{_JOBS}/{job.id}"
        try:
            self._transfer("PUT", job.upload_url, content="\n".join(ids) + "\n", headers={"Content-Type": "text/plain"})
            _log.info("Waiting for X to check %d posts.", len(ids))
            while job.status not in ("complete", "failed", "expired"):
                time.sleep(self._settings.patience)
                job = self._retrying(lambda: self._api.ask("GET", path, _JobAnswer)).data
        except BaseException:  # an unfinished job would keep X from taking the next
            with suppress(EarshotError):
                self._api.ask("DELETE", path, msgspec.Raw)
            raise
        if job.status != "complete":
            raise EarshotError(f"X's compliance job ended as {quoted(job.status)}")
        return self._transfer("GET", job.download_url or created.download_url)

    def _transfer(self, method: str, url: str, **options: Any) -> bytes:
        """Use one of a job's addresses. Their queries are signatures, and so are never shown."""
        try:
            require_url("The address of a compliance job", url.partition("?")[0], "https")
        except ValueError as error:
            raise EarshotError(str(error)) from None

        def once() -> bytes:
            with self._api.open(method, url, **options) as response:
                return response.read()

        return self._retrying(once)

    def _retrying(self, call: Callable[[], T]) -> T:
        return retrying(call, Waits(self._settings.scale).after, RETRIES)

"""Keep X's rules in step with the follow set, and change as few of them as possible."""

import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from pipeline.connectors.remote import TransientError, Worker, batches, packed, present
from pipeline.connectors.source import SourceContext, Watching
from pipeline.connectors.x import Paging, Problem, Waits, XApi, XSettings, is_id
from pipeline.wording import counted

_PATH = "/2/tweets/search/stream/rules"
_RULES_AT_ONCE = 250
_MOST_TO_SPLIT = 8  # when more rules than this are refused, the cause is not an account
_RECHECK_SECONDS = 300  # someone else may delete our rules, and a refusal may not last

Group = tuple[str, ...]


class Rule(msgspec.Struct):
    id: str
    value: str
    tag: str = ""


class _Answer(msgspec.Struct):
    meta: Paging = Paging()
    data: list[Rule] = []
    errors: list[Problem] = []


def rule_for(accounts: Iterable[str], settings: XSettings) -> str:
    operators = ("from", "to", "retweets_of") if settings.received else ("from",)
    return " OR ".join(f"{operator}:{account}" for account in accounts for operator in operators)


def pack(accounts: Iterable[str], settings: XSettings) -> list[Group]:
    """Divide accounts into groups that each fill one rule."""
    room = settings.rule_length + len(" OR ")
    return list(map(tuple, packed(sorted(accounts), lambda each: len(rule_for([each], settings) + " OR "), room)))


class StreamRules:
    """Keeps the rules that carry a study's tag, and touches no others. `report` is told whom they cover."""

    def __init__(
        self, api: XApi, settings: XSettings, context: SourceContext, report: Callable[[frozenset[str]], None]
    ) -> None:
        self._api, self._settings, self._report = api, settings, report
        self._tag, self._holds_lease = f"earshot/{context.study}", context.holds_lease
        self._ours: dict[str, Group] = {}  # by the rule's id
        self._refused: dict[str, str] = {}  # accounts that X takes in no rule, and why
        self.foreign = 0

    def read(self) -> None:
        rules: list[Rule] = []
        query: dict[str, str | int] = {"max_results": 1000}
        while True:
            answer = self._api.ask("GET", _PATH, _Answer, params=query)
            rules += answer.data
            if not answer.meta.next_token:
                break
            query["pagination_token"] = answer.meta.next_token
        self._ours = {rule.id: self._accounts_in(rule) for rule in rules if rule.tag == self._tag}
        self.foreign = len(rules) - len(self._ours)
        self._announce()

    def apply(self, wanted: frozenset[str]) -> str | None:
        """Make the rules cover these accounts. Returns what stood in the way, if anything did."""
        self.read()
        self._refused = {account: why for account, why in self._refused.items() if account in wanted}
        obstacle = next(iter(self._refused.values()), None)
        stale, missing = self._plan(wanted.difference(self._refused))
        while missing:
            room = self._settings.max_rules - self.foreign - len(self._ours)
            if room > 0:
                size = min(room, _RULES_AT_ONCE)
                again, refusal = self._add(missing[:size])
                missing, obstacle = again + missing[size:], refusal or obstacle
            elif stale:  # the only case in which deleting comes first
                needed = len(missing) - room
                obstacle = self._delete(stale[:needed]) or obstacle
                stale = stale[needed:]
            else:
                return f"the project may have no more than {self._settings.max_rules:,} rules"
        return self._delete(stale) or obstacle

    def forget_refusals(self) -> None:
        self._refused = {}

    def _plan(self, wanted: frozenset[str]) -> tuple[list[str], list[Group]]:
        """The rules to delete and to add. A rule stays while all of its accounts do."""
        kept, left = [], set(wanted)
        for rule, accounts in sorted(self._ours.items(), key=lambda item: -len(item[1])):
            if accounts and left.issuperset(accounts):
                kept.append(rule)
                left.difference_update(accounts)
        room, missing = self._settings.max_rules - self.foreign, pack(left, self._settings)
        # Half-empty rules pile up as the set changes. Once they are in the way, the smallest are merged.
        step = 1
        while kept and len(kept) + len(missing) > room:
            left.update(account for rule in kept[-step:] for account in self._ours[rule])
            kept, missing, step = kept[:-step], pack(left, self._settings), 2 * step
        unchanged = {self._ours[rule] for rule in self._ours if rule not in kept}.intersection(missing)
        stale = [rule for rule, accounts in self._ours.items() if rule not in kept and accounts not in unchanged]
        return stale, [group for group in missing if group not in unchanged]

    def _add(self, groups: Sequence[Group]) -> tuple[list[Group], str | None]:
        """Add rules. Returns the groups worth another try, and any refusal, which X gives in an answer of 200."""
        left = {rule_for(group, self._settings): group for group in groups}
        answer = self._change({"add": [{"value": value, "tag": self._tag} for value in left]})
        self._ours |= {rule.id: left.pop(rule.value) for rule in answer.data if rule.value in left}
        self._announce()
        if not left:
            return [], None
        why = f"X refused a rule ({(answer.errors or [Problem()])[0].name})"
        blamed = {problem.value for problem in answer.errors if problem.name != "rule-cap"}
        refused = [left.pop(value) for value in list(left) if value in blamed]
        if not 0 < len(refused) <= _MOST_TO_SPLIT:
            return [], why
        # Halve them, so that one account does not cost the others in its rule.
        self._refused |= {group[0]: why for group in refused if len(group) == 1}
        halves = [half for group in refused if len(group) > 1 for half in (group[::2], group[1::2])]
        return [*halves, *left.values()], why if any(len(group) == 1 for group in refused) else None

    def _delete(self, rules: Sequence[str]) -> str | None:
        obstacle = None
        for batch in batches(rules, _RULES_AT_ONCE):
            for rule in batch:
                del self._ours[rule]
            self._announce()  # first, since the rules may go even if no answer comes
            if errors := self._change({"delete": {"ids": batch}}).errors:
                obstacle = f"X did not delete a rule ({errors[0].name})"
        return obstacle

    def _change(self, body: dict[str, Any]) -> _Answer:
        if not self._holds_lease():  # the rules with this tag may now be a successor's
            raise TransientError("this connector cannot confirm its lease", "network")
        return self._api.ask("POST", _PATH, _Answer, json=body)

    def _accounts_in(self, rule: Rule) -> Group:
        """The accounts that a rule covers; none if it was written with other settings or by hand."""
        accounts = tuple(re.findall(r"from:([0-9]+)", rule.value))
        return accounts if rule.value == rule_for(accounts, self._settings) else ()

    def _announce(self) -> None:
        self._report(frozenset(account for accounts in self._ours.values() for account in accounts))


class RuleKeeper(Worker):
    """Applies `wanted` whenever it changes, and lists in `changes` from when X has confirmed rules for whom."""

    def __init__(self, api: XApi, settings: XSettings, context: SourceContext) -> None:
        super().__init__(Waits(settings.scale))
        self.rules, self._scale = StreamRules(api, settings, context, self._note), settings.scale
        self.wanted = self.covered = frozenset[str]()
        self.changes: deque[Watching] = deque()
        self._applied: frozenset[str] | None = None
        self._trouble: str | None = None
        self._recheck_at = 0.0

    def turn(self) -> float:
        wanted, is_due = self.wanted, time.monotonic() >= self._recheck_at
        if wanted == self._applied and not is_due:
            return self._scale / 2
        if is_due:
            self.rules.forget_refusals()
            self._recheck_at = time.monotonic() + _RECHECK_SECONDS * self._scale
        obstacle = self.rules.apply(frozenset(filter(is_id, wanted)))
        self._applied = wanted
        self._conclude(wanted, obstacle or "X knows accounts by their numeric ids")
        return 0

    def failed(self, failure: TransientError) -> None:
        self._applied = None
        self._conclude(self.wanted, str(failure))

    def _conclude(self, wanted: frozenset[str], cause: str) -> None:
        unheard = len(wanted - self.covered)
        self._trouble = f"{counted(unheard, 'account')} unheard, as {cause}" if unheard else None
        self._note(self.covered)

    def _note(self, covered: frozenset[str]) -> None:
        self.covered = covered
        self.changes.append(Watching(present(), covered, self._trouble))

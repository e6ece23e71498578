"""From settings to the objects of a run, refusing at once what cannot work."""

from typing import Literal

import msgspec

from pipeline.run_directory.summary import Summary
from pipeline.settings import Settings
from policy_state.errors import EarshotError
from policy_state.listener import Listener, Rules
from policy_state.registry import policy_type, read_parameters
from transforms.analysis import load_analyser
from transforms.loop import Loop
from transforms.readers.lists import read_accounts


def rules_for(settings: Settings) -> Rules:
    analyser, policy = load_analyser(settings), policy_type(settings.policy)
    if not analyser.has_topic and settings.reward != "activity":
        raise EarshotError("Say what is on topic: for instance --keywords a,b, or --model MODEL --topic NAME.")
    return Rules(
        k=settings.k,
        policy=settings.policy,
        # With the defaults spelled out, stored state does not depend on a later release's.
        params=msgspec.json.decode(msgspec.json.encode(read_parameters(settings.policy, settings.set))),
        seed=settings.seed,
        window_seconds=settings.window_seconds,
        dimensions=analyser.dimensions if policy.needs_contexts or policy.uses_contexts else 0,
        reward=settings.reward,
        weights=settings.weight_per_kind,
        discover=settings.discover or "active",
        newcomers=settings.newcomers,
        max_accounts=settings.max_accounts,
        known_limit=settings.known_limit,
        sample_rate=settings.sample_rate,
        random_share=settings.random_share,
    )


def new_loop(settings: Settings) -> Loop:
    return Loop(Listener(rules_for(settings)), load_analyser(settings).fingerprint)


def read_seeds(settings: Settings) -> list[str]:
    if settings.seeds is not None:
        return read_accounts(settings.seeds)
    if settings.discover == "interactions" and not settings.sample_rate:
        raise EarshotError("Discovery by interactions needs somewhere to start: give seeds, a file of accounts.")
    return []


def new_summary(settings: Settings, mode: Literal["replay", "live"], name: str) -> Summary:
    analyser, rules = load_analyser(settings), rules_for(settings)
    return Summary(
        mode=mode,
        name=name,
        window_seconds=rules.window_seconds,
        seed=settings.seed,
        settings=msgspec.to_builtins(settings) | {"discover": rules.discover, "set": rules.params},
        model_checksum=analyser.model_checksum,
        topic_words=analyser.topic_words(),
    )

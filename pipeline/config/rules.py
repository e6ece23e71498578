"""From settings to the objects of a run, refusing at once what cannot work."""

import msgspec

from pipeline.config.settings import Settings
from policy_state.errors import EarshotError
from policy_state.listener import Listener
from policy_state.registry import default_parameters, policy_type, read_parameters
from policy_state.rules import Rules
from transforms.classify.analyser import load_analyser
from transforms.loop import Loop


def rules_for(settings: Settings) -> Rules:
    analyser, policy = load_analyser(settings), policy_type(settings.policy)
    if not analyser.has_topic and (settings.reward != "activity" or settings.discover == "topic"):
        raise EarshotError("Say what is on topic: for instance --keywords a,b, or --model MODEL --topic NAME.")
    params = read_parameters(settings.policy, default_parameters(settings.policy, settings.reward) | settings.set)
    return Rules(
        k=settings.k,
        policy=settings.policy,
        # With the defaults spelled out, stored state does not depend on a later release's.
        params=msgspec.json.decode(msgspec.json.encode(params)),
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
        sample_unit=settings.sample_unit,
        random_share=settings.random_share,
        hears=settings.hears or "all",
        daily_posts=settings.daily_posts,
        stay_seconds=settings.stay_seconds,
    )


def new_loop(settings: Settings) -> Loop:
    return Loop(Listener(rules_for(settings)), load_analyser(settings).fingerprint)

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
    """The study's rules, completed with what its policy and its topic's model decide."""
    rules = _polled(settings.rules) if settings.rules.page else settings.rules
    if rules.deadline_seconds and not rules.page:
        raise EarshotError("A deadline is for sources that are polled. In a replay, add --page, as in --page 20.")
    analyser, policy = load_analyser(settings.topic), policy_type(rules.policy)
    needs_topic = rules.reward != "activity" or rules.discover == "topic" or rules.search_every_seconds
    if needs_topic and not analyser.has_topic:
        raise EarshotError("Say what is on topic: for instance --keywords a,b, or --model MODEL --topic NAME.")
    params = read_parameters(rules.policy, default_parameters(rules.policy, rules.reward) | rules.params)
    return msgspec.structs.replace(
        rules,
        # With the defaults spelled out, stored state does not depend on a later release's.
        params=msgspec.json.decode(msgspec.json.encode(params)),
        dimensions=analyser.dimensions if policy.needs_contexts or policy.uses_contexts else 0,
    )


def _polled(rules: Rules) -> Rules:
    """A request brings only an account's own messages, and the default policy is then a schedule."""
    for_streams = {
        "daily_posts": rules.daily_posts,
        "sample_rate": rules.sample_rate,
        "stay": rules.stay_seconds,
        'discover = "topic"': rules.discover == "topic",
    }
    if given := [name for name, value in for_streams.items() if value]:
        raise EarshotError(f"{given[0]} needs a stream. Where sources are polled, k requests a window are the budget.")
    return msgspec.structs.replace(rules, hears="own", policy="schedule" if rules.policy == "hybrid" else rules.policy)


def new_loop(settings: Settings) -> Loop:
    return Loop(Listener(rules_for(settings)), load_analyser(settings.topic).fingerprint)

"""What a program written against a release may rely on. tests/stored/surface-*.json holds each release's list.

`python -m tests.test_surface` prints today's. A later list may add to an earlier one, and never change it.
"""

import dataclasses
import importlib
import inspect
import json
import socket
import subprocess
import sys
import time

import msgspec
import pytest
import typer

from pipeline.broker.jvm import free_ports
from pipeline.cli import build_app
from pipeline.config.kafka import KafkaSettings
from pipeline.config.keys import keys_of
from pipeline.config.study import Study
from pipeline.connectors.registry import settings_type
from policy_state import policy_names
from policy_state.registry import policy_type
from tests.support import ROOT

MODULES = ["earshot", "policy_state", "transforms.beam"]
SOURCES = ["bluesky", "x", "feeds", "mastodon", "kafka", "recording", "external"]
WITHDRAWN = {"earshot.Policy.choose_beside", "policy_state.Policy.choose_beside"}  # never in the manual
RELEASES = sorted((ROOT / "tests" / "stored").glob("surface-*.json"))


def parameters(function):
    """Each parameter's position, if it can be given by position, and its default."""
    found = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = position if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.name.lower()
        is_needed = parameter.default is parameter.empty and not parameter.kind.name.startswith("VAR")
        default = "a function" if inspect.isfunction(parameter.default) else repr(parameter.default)
        found[parameter.name] = [place, "required" if is_needed else default]
    return found


def exported():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            has_signature = callable(value) and not (isinstance(value, type) and issubclass(value, Exception))
            yield path, parameters(value) if has_signature else {}
            for attribute, member in vars(value).items() if isinstance(value, type) else ():
                if not attribute.startswith("_") and inspect.isroutine(member):
                    method = getattr(value, attribute)
                    yield f"{path}.{attribute}", parameters(method) if callable(method) else {}
            if dataclasses.is_dataclass(value):
                yield f"{path} fields", {field.name: [] for field in dataclasses.fields(value)}


def commands():
    for name, command in typer.main.get_command(build_app()).commands.items():
        options = [option for option in command.params if option.param_type_name == "option"]
        arguments = [option for option in command.params if option not in options]
        flags = {flag: ["required"] if option.required else [] for option in options for flag in option.opts}
        yield f"earshot {name}", flags | {f"argument {index}": [] for index in range(len(arguments))}


def keys():
    tables = {"study": Study, "study [kafka]": KafkaSettings}
    tables |= {f"study [source] {name}": settings_type(name) for name in SOURCES}
    tables |= {f"policy {name}": policy_type(name).Params for name in policy_names()}
    for name, struct in tables.items():
        required = {field.name for field in msgspec.structs.fields(struct) if field.required}
        offered = {key.name: ["required"] if key.field in required else [] for key in keys_of(struct).values()}
        yield name, offered | ({"daily_posts": []} if name == "study [source] x" else {})  # moved up as a file is read


def surface():
    return dict([*exported(), *commands(), *keys()])


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_all_that_was_released_is_still_offered(release):
    today = surface()
    for name, released in json.loads(release.read_text()).items():
        if name in WITHDRAWN:
            continue
        assert name in today
        assert released.keys() <= today[name].keys(), name
        for part, now in today[name].items():
            before = released.get(part)
            if before is None:
                assert "required" not in now, f"{name} newly requires {part}"
            else:
                assert now == before or ("required" in before and now[: len(before) - 1] == before[:-1]), (name, part)


def test_the_worker_pool_starts_by_its_released_name():
    (port,) = free_ports(1)
    with subprocess.Popen([sys.executable, "-m", "pipeline.runners.pool", str(port)]) as pool:
        try:
            while True:
                assert pool.poll() is None
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
        finally:
            pool.kill()


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(parts)}" for name, parts in surface().items()) + "\n}")

"""Turn a settings struct into flags, so that the command line and the study file cannot drift apart."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import typer
from msgspec import inspect as types

from pipeline.config.keys import Key, as_keys, from_new_keys, keys_of, split_list
from policy_state.errors import EarshotError

Only = Annotated[str | None, typer.Option(metavar="NAME", help="Only this one of the named topics.")]

_METAVARS = {
    types.IntType: "N",
    types.FloatType: "X",
    types.DictType: "NAME=VALUE",
    types.ListType: "A,B",
    types.StrType: "TEXT",
}


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter that is annotated with a struct by one flag for each of its keys."""
    parameters = inspect.signature(command, eval_str=True).parameters.values()
    structs = {p.name: p.annotation for p in parameters if isinstance(p.annotation, msgspec.StructMeta)}
    plain = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters if p.name not in structs]
    flags = [flag for struct in structs.values() for flag in _flags(struct)]

    @functools.wraps(command)
    def call(**given: Any) -> None:
        built = {name: _build(struct, given) for name, struct in structs.items()}
        command(**given, **built)

    call.__signature__ = inspect.Signature([*plain, *flags])  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in [*plain, *flags]}
    return call


@functools.cache
def _flags(struct: Any) -> list[inspect.Parameter]:
    return [_flag(keys_of(struct)[name], default) for name, default in as_keys(struct()).items()]


def _flag(key: Key, default: Any) -> inspect.Parameter:
    kind, text = key.kind, key.description + (f" Default: {default}." if default else "")
    metavar = "|".join(map(str, kind.values)) if isinstance(kind, types.LiteralType) else _METAVARS.get(type(kind))
    option = typer.Option(_spelling(key.name), help=text, metavar=metavar, show_default=False)
    # Values arrive as text, and are checked exactly as the study file's are.
    arrives_as: Any = str | None
    if isinstance(kind, types.BoolType):
        arrives_as = bool | None
    elif isinstance(kind, types.DictType | types.ListType):
        arrives_as = list[str] | None
    annotation = Annotated[arrives_as, option]
    return inspect.Parameter(key.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def _build(struct: Any, given: dict[str, Any]) -> Any:
    values = {}
    for name, key in keys_of(struct).items():
        value = given.pop(name)
        if isinstance(value, list):
            value = _pairs(name, value) if isinstance(key.kind, types.DictType) else split_list(",".join(value))
        values[name] = value
    return from_new_keys(struct, values, _spelling)


def _pairs(name: str, texts: list[str]) -> dict[str, str]:
    """`a=1,b=2` is two pairs; in `a=x,y` the comma belongs to the value."""
    pairs = [pair.partition("=") for text in texts for pair in re.split(r",(?=\s*\w+\s*=)", text)]
    for key, equals, _ in pairs:
        if not equals:
            raise EarshotError(f"{_spelling(name)} takes NAME=VALUE, not {key!r}.")
    return {key.strip(): value.strip() for key, _, value in pairs}

"""Turn a settings struct into flags, so that the command line and the study file cannot drift apart."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import typer
from msgspec import inspect as types

from policy_state.errors import EarshotError

_METAVARS = {
    types.IntType: "N",
    types.FloatType: "X",
    types.DictType: "NAME=VALUE",
    types.ListType: "A,B",
    types.StrType: "TEXT",
}


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter that is annotated with a struct by one flag per field."""
    parameters = inspect.signature(command, eval_str=True).parameters.values()
    structs = {p.name: p.annotation for p in parameters if isinstance(p.annotation, msgspec.StructMeta)}
    plain = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters if p.name not in structs]
    flags = [_flag(field) for struct in structs.values() for field in _fields(struct)]

    @functools.wraps(command)
    def call(**given: Any) -> None:
        built = {name: _build(struct, given) for name, struct in structs.items()}
        command(**given, **built)

    call.__signature__ = inspect.Signature([*plain, *flags])  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in [*plain, *flags]}
    return call


def _fields(struct: Any) -> tuple[types.Field, ...]:
    info = types.type_info(struct)
    assert isinstance(info, types.StructType)
    return info.fields


def _bare(kind: types.Type) -> types.Type:
    """The type without its help text or its `| None`."""
    if isinstance(kind, types.Metadata):
        return _bare(kind.type)
    return _bare(kind.types[0]) if isinstance(kind, types.UnionType) else kind


def _description(kind: types.Type) -> str:
    if isinstance(kind, types.Metadata):
        return str((kind.extra_json_schema or {}).get("description", ""))
    return _description(kind.types[0]) if isinstance(kind, types.UnionType) else ""


def _flag(field: types.Field) -> inspect.Parameter:
    kind, text = _bare(field.type), _description(field.type)
    if field.default not in (msgspec.NODEFAULT, None, False, ""):
        text += f" Default: {field.default}."
    metavar = "|".join(map(str, kind.values)) if isinstance(kind, types.LiteralType) else _METAVARS.get(type(kind))
    option = typer.Option(_spelling(field.name), help=text, metavar=metavar, show_default=False)
    # Values arrive as text and msgspec checks them, exactly as it checks the study file's.
    arrives_as: Any = str | None
    if isinstance(kind, types.BoolType):
        arrives_as = bool | None
    elif isinstance(kind, types.DictType | types.ListType):
        arrives_as = list[str] | None
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[arrives_as, option]
    )


def _spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def _build(struct: Any, given: dict[str, Any]) -> Any:
    values = {}
    for field in _fields(struct):
        value = given.pop(field.name)
        if value is None:
            continue
        if isinstance(_bare(field.type), types.DictType):
            value = _pairs(field.name, value)
        elif isinstance(value, list):
            value = [item.strip() for text in value for item in text.split(",") if item.strip()]
        values[field.name] = value
    try:
        return msgspec.convert(values, struct, strict=False)
    except msgspec.ValidationError as error:
        problem = re.fullmatch(r"(.*) - at `\$\.(\w+).*`", str(error))
        if problem is None:
            raise EarshotError(str(error)) from None
        raise EarshotError(f"{_spelling(problem[2])} {values.get(problem[2])!r}: {problem[1]}.") from None


def _pairs(name: str, texts: list[str]) -> dict[str, str]:
    """`a=1,b=2` is two pairs; in `a=x,y` the comma belongs to the value."""
    pairs = [pair.partition("=") for text in texts for pair in re.split(r",(?=\s*\w+\s*=)", text)]
    for key, equals, _ in pairs:
        if not equals:
            raise EarshotError(f"{_spelling(name)} takes NAME=VALUE, not {key!r}.")
    return {key.strip(): value.strip() for key, _, value in pairs}

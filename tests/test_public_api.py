"""What programs may rely on. A released line of public_api.txt is never changed or removed.

`python -m tests.test_public_api` adds the lines of new names to it.
"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import click
import msgspec

import harness_replay as hr
from harness_replay import cli
from harness_replay.web import app

PINNED = Path(__file__).with_name("public_api.txt")
DOCS = Path(__file__).parent.parent / "docs"
MODULES = [
    "harness_replay",
    "harness_replay.integrations.anthropic",
    "harness_replay.integrations.langgraph",
    "harness_replay.integrations.openai",
    "harness_replay.integrations.openai_agents",
    "harness_replay.integrations.opentelemetry",
    "harness_replay.integrations.pydantic_ai",
    "harness_replay.operations",
    "harness_replay.seam",
    "harness_replay.testing.checks",
    "harness_replay.testing",
    "harness_replay.web",
]
# Users receive these and never construct them.
RECEIVED = {
    *("HeldTurn", "History", "Script"),
    *("Adapter", "App", "EventCursor", "EventStream", "Harness", "Playback", "RecordCursor"),
    *("Recording", "Replayer", "Session", "Store", "Subscription", "Turn", "ModelCall"),
}
PROTOCOL_METHODS = {"__aenter__", "__aexit__", "__aiter__", "__anext__", "__call__"}


def exported():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__.replace('harness_replay', 'hr')}.{name}", getattr(module, name)


def parameters(name, function):
    """A line each, so that a new optional one only adds a line."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        default = parameter.default
        plain = default is None or isinstance(default, (bool, int, float, str, tuple))
        shown = "" if default is parameter.empty else f"={default!r}" if plain else "=…"
        kind = parameter.kind.description
        yield f"{name}({parameter.name}{shown}) {place if 'positional' in kind else ''} {kind}"


def function_lines(name, function):
    yield f"{name}()" + " async" * inspect.iscoroutinefunction(function)
    yield from parameters(name, function)


def class_lines(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("harness_replay")]
    yield from (f"{name} is a {base.__name__}" for base in ours[1:] if base.__name__ in hr.__all__)
    if issubclass(cls, hr.Event) and cls is not hr.Event:
        yield f"{name} has the tag {cls.__struct_config__.tag}"
    if issubclass(cls, hr.HarnessError) and "__init__" not in vars(cls):
        return
    is_data = issubclass(cls, (msgspec.Struct, tuple)) or dataclasses.is_dataclass(cls)
    if cls.__name__ not in RECEIVED and (is_data or not getattr(cls, "_is_protocol", False)):
        # The header is pinned once, and a framework's own fields are not ours to promise.
        inherited = [*(hr.Event.__struct_fields__ if hr.Event in ours[1:] else ())]
        inherited += getattr(cls.__mro__[1], "__dataclass_fields__", ())
        for line in parameters(name, cls if is_data else cls.__init__):
            if re.search(r"\((\w+)", line)[1] not in inherited:
                yield line
    for base in ours:
        if base is not cls and base.__name__ in hr.__all__:
            continue
        for member, value in vars(base).items():
            if member.startswith("_") and member not in PROTOCOL_METHODS:
                continue
            if isinstance(value, property):
                yield f"{name}.{member}"
            elif member in PROTOCOL_METHODS:
                yield f"{name}.{member}()"
            elif inspect.isfunction(value) or isinstance(value, classmethod):
                yield from function_lines(f"{name}.{member}", getattr(cls, member))


def current_lines():
    for name, value in exported():
        yield name
        if inspect.isclass(value):
            yield from class_lines(name, value)
        elif inspect.isfunction(value):
            yield from function_lines(name, value)
    for name, command in cli.main.commands.items():
        for place, option in enumerate(p for p in command.params if isinstance(p, click.Argument)):
            yield f"command {name} argument {place} {option.human_readable_name}"
        for option in (p for p in command.params if isinstance(p, click.Option)):
            choices = getattr(option.type, "choices", [""])
            yield from (f"command {name} {flag} {c}" for flag in option.opts for c in choices)
    yield from (
        f"route {method} {path}"
        for method, path, _ in [
            *app._ROUTES,
            *app._DETAIL_ROUTES,
            app._RENAME_ROUTE,
            app._DELETE_ROUTE,
        ]
    )


def current():
    return {" ".join(line.split()) for line in current_lines()}


def pinned():
    return set(PINNED.read_text().splitlines())


def test_nothing_released_has_changed():
    assert sorted(pinned() - current()) == []


def test_nothing_is_exported_unpinned():
    assert sorted(current() - pinned()) == []


def test_the_manual_names_everything_exported():
    words = set(re.findall(r"\w+", "".join(page.read_text() for page in DOCS.glob("*.md"))))
    assert [name for name, _ in exported() if name.rpartition(".")[2] not in words] == []


async def test_the_attributes_of_live_objects(connect):
    harness = await connect("memory:")
    adapter = hr.Adapter.new(await harness.session("chat"))
    async with adapter.session.turn("hi", turn_id="t") as turn:
        assert (turn.id, turn.loop_id, turn.message.text, turn.resumed) == (
            "t",
            "main",
            "hi",
            False,
        )
    assert (adapter.session.id, type(harness.store)) == ("chat", hr.Store)
    assert {"turns", "loops", "open_gates", "last_seq"} <= vars(adapter.transcript).keys()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | current())))


def test_every_public_class_function_and_method_has_a_docstring():
    bare = []
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            members = vars(value) if inspect.isclass(value) else {}
            for member, item in {"": value, **members}.items():
                item = getattr(item, "fget", getattr(item, "__func__", item))
                is_code = inspect.isfunction(item) or (inspect.isclass(item) and not member)
                # A dataclass with none gets its signature as one.
                text = (item.__doc__ or "") if is_code else "-"
                if not member.startswith("_") and (not text or text.startswith(f"{name}(")):
                    bare.append(f"{module.__name__}.{name}.{member}")
    assert bare == []

"""Finding the application's own code from a `module:name` option."""

import os
import pkgutil
import sys
from typing import Any

import click


class Imported(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """As with `python -m`, the working directory is searched first."""

    name = "module:name"

    def __init__(self, *, must_be_callable: bool) -> None:
        self._must_be_callable = must_be_callable

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        module, colon, _ = value.partition(":")
        if not colon or module.endswith(".py"):
            self.fail(f"write {value!r} as module:name, such as shop:agent.", param, ctx)
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        try:
            found = pkgutil.resolve_name(value)
        except (ImportError, AttributeError, ValueError) as error:
            self.fail(f"{value!r} cannot be imported: {error}.", param, ctx)
        if self._must_be_callable and not callable(found):
            self.fail(f"{value!r} is not a function.", param, ctx)
        return found


agent_option = click.option(
    "--agent",
    required=True,
    type=Imported(must_be_callable=True),
    help="The function that runs a turn, such as shop:agent.",
)
events_option = click.option(
    "--events",
    type=Imported(must_be_callable=False),
    help="A list of the application's own event classes, such as shop:EVENTS.",
)

"""Refusing wrong arguments before an operation has changed anything."""

import inspect
import io
import os
from collections.abc import Callable
from typing import Literal, TypeVar

T = TypeVar("T")


def check_path(path: object, method: Literal["read", "write"]) -> None:
    is_binary_file = hasattr(path, method) and not isinstance(path, io.TextIOBase)
    if not (isinstance(path, (str, os.PathLike)) or is_binary_file):
        raise TypeError(f"path must be a path or an open binary file, not {type(path).__name__}")


def check_callbacks(progress: object, on_session: object = None) -> None:
    if progress is not None and (not callable(progress) or inspect.iscoroutinefunction(progress)):
        raise TypeError("progress must be a plain function, not an async one or another value")
    if on_session is not None and not callable(on_session):
        raise TypeError(f"on_session must be a function, not {type(on_session).__name__}")


def check_wait(wait: float) -> None:
    if not wait >= 0:
        raise ValueError("wait must be zero or more seconds")


async def tell(on_session: Callable[[T], object] | None, result: T) -> None:
    if on_session is not None and inspect.isawaitable(returned := on_session(result)):
        await returned

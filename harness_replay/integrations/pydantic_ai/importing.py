"""Pydantic AI's message JSON, as a session of a journal."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_ai import messages as ai

from harness_replay import Harness, InvalidExportError, Message
from harness_replay.integrations.pydantic_ai import messages
from harness_replay.integrations.pydantic_ai.notes import MessagesNote, StoredMessage
from harness_replay.seam import PastMessage, import_turns, mend_text

# The file is read whole.
_MAX_FILE_BYTES = 256 * 2**20
_NOT_SPACE = re.compile(r"\S")


async def import_messages(harness: Harness, path: str | os.PathLike[str], session_id: str) -> str:
    """Make a new session of a file that holds `result.all_messages_json()`, and give its id.

    It may also hold one such array for each run, one message a line, or an object with `messages`.
    Each user prompt begins a turn, and every message keeps its time. Raises `InvalidExportError`,
    which names the message, if one cannot be read, or if the file is over 256 MiB. If this is
    cancelled or fails, the session is whole or absent.
    """
    return await import_turns(harness, session_id, _past(Path(path)))


def _past(path: Path) -> Iterator[PastMessage]:
    previous: ai.ModelMessage | None = None
    for number, value in enumerate(_listed(path), 1):
        name = f"message {number}"
        message = _validated(name, value)
        if isinstance(message, ai.ModelResponse):
            yield _stored(name, message, [messages.shown_response(message)])
        else:
            yield from _requests(name, message, previous)
        previous = message


def _requests(
    name: str, request: ai.ModelRequest, previous: ai.ModelMessage | None
) -> Iterator[PastMessage]:
    """A request may hold both the results that end one turn and the prompt of the next."""
    results = [part for part in request.parts if isinstance(part, ai.ToolReturnPart)]
    prompts = [part for part in request.parts if isinstance(part, ai.UserPromptPart)]
    shown = [Message("tool", [block]) for part in results for block in messages.shown_result(part)]
    # Within a run, content beside results comes from the tools and not from the user.
    if not prompts or (results and previous is not None and previous.run_id == request.run_id):
        yield _stored(name, request, shown)
        return
    if results:
        yield _stored(name, dataclasses.replace(request, parts=results), shown)
        rest = [part for part in request.parts if not isinstance(part, ai.ToolReturnPart)]
        request = dataclasses.replace(request, parts=rest)
    blocks = [block for part in prompts for block in messages.shown_prompt(part.content).blocks]
    yield _stored(name, request, [Message("user", blocks)])


def _stored(name: str, message: ai.ModelMessage, shown: list[Message]) -> PastMessage:
    note = MessagesNote(messages=[StoredMessage.of(message)])
    visible = [found for found in shown if found.blocks or found.role == "user"]
    return PastMessage(visible, note, _time_of(message), name)


def _time_of(message: ai.ModelMessage) -> datetime | None:
    times = (getattr(part, "timestamp", None) for part in reversed(message.parts))
    if isinstance(message, ai.ModelResponse):
        return message.timestamp
    return next(filter(None, times), message.timestamp)


def _listed(path: Path) -> list[Any]:
    """A file may have one value for each run: its new messages, or all of them so far."""
    listed: list[Any] = []
    for line, value in _values(path):
        more = _messages_in(value, line)
        if listed and more[: len(listed)] == listed:
            listed = more
            continue
        if listed and more and _begins_another(more[0], listed):
            problem = "another conversation or branch begins here; give each a file of its own"
            raise _fault(f"line {line}", problem, line)
        listed += more
    return listed


def _begins_another(message: Any, listed: list[Any]) -> bool:
    ids = {each.get("conversation_id") for each in (message, listed[-1]) if isinstance(each, dict)}
    return message == listed[0] or len(ids - {None}) > 1


def _messages_in(value: Any, line: int) -> list[Any]:
    if isinstance(value, str):  # As when JSON text is kept in a field of other JSON.
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    match value:
        case list():
            return value
        case {"parts": _}:
            return [value]
        case {"messages": list() | str() as inner}:
            return _messages_in(inner, line)
    raise _fault(f"line {line}", "it is no JSON array; save it from all_messages_json()", line)


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    """The file's JSON values, each with the line on which it begins."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise _fault("the file", "it is over 256 MiB; split it, or take media out of it")
        text = _text(path.read_bytes())
        decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
        while found := _NOT_SPACE.search(text, end):
            line, start = line + text.count("\n", start, found.start()), found.start()
            value, end = decoder.raw_decode(text, start)
            yield line, value
    except OSError as error:
        raise _fault(repr(str(path)), f"it cannot be read ({error.strerror})") from error
    except (ValueError, RecursionError) as error:
        problem = f"it is not JSON ({error}); save it again from all_messages_json()"
        raise _fault("the file", problem, getattr(error, "lineno", None)) from None


def _text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "surrogatepass")


def _validated(name: str, value: Any) -> ai.ModelMessage:
    try:
        # As JSON, which is where bytes are read from base64.
        return messages.load([mend_text(json.dumps(value, ensure_ascii=False))])[0]
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"][2:]))
        problem = f"{where}: {first['msg']}" if where else first["msg"]
    except (ValueError, TypeError, RecursionError) as error:
        problem = str(error)
    raise _fault(name, f"it is no Pydantic AI message ({problem[:300]}); correct or remove it")


def _fault(name: str, problem: str, line: int | None = None) -> InvalidExportError:
    return InvalidExportError(f"{name}: {problem}. Nothing was imported", line=line)

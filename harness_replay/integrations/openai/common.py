"""What the two APIs have in common."""

from typing import Any

import msgspec
import openai

import harness_replay as hr


def checked_client(client: object) -> openai.AsyncOpenAI:
    if not isinstance(client, openai.AsyncOpenAI):
        raise TypeError(f"an AsyncOpenAI client is needed, not {type(client).__name__}")
    return client


def cut_off(stream: openai.AsyncStream[Any]) -> openai.APIConnectionError:
    return openai.APIConnectionError(
        message="The stream ended before the reply did.", request=stream.response.request
    )


def arguments_text(call: hr.ToolCallBlock) -> str:
    if isinstance(call.arguments, str):
        return call.arguments
    return msgspec.json.encode({} if call.arguments is None else call.arguments).decode()


def text_of_file(block: hr.MediaBlock) -> str | None:
    """These APIs take no text file, so it goes in as text."""
    if block.data is None or not block.media_type.startswith("text/"):
        return None
    return f"{block.name or 'A file'}:\n{block.data.decode(errors='replace')}"

"""The model and the tools that the checks give an integration."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from harness_replay.events.messages import (
    Block,
    Message,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
    ToolResultBlock,
)
from harness_replay.seam.approvals import GateOptions

REFUSED_PROMPT = "refuse this"
SPEECHLESS_PROMPT = "only think"


class ProviderError(Exception):
    """The scripted model refuses a request, as a provider would."""


class Script:
    """A strict model and three tools. Each check makes one and passes it to your function.

    Give your framework the tools "refund", "lookup" and "search". Each takes `order: int` and
    returns `await script.tool(name, order)`. "refund" needs approval, with `script.gate` as the
    gate function, and "search" is repeatable. Your model is `await script.reply(history)`.
    """

    def __init__(self) -> None:
        self._prompt = ""
        self._ran: list[str] = []
        self._requests: list[list[tuple[str, str]]] = []
        self._hooks: dict[str, Callable[[], Awaitable[None]]] = {}

    async def reply(self, history: Sequence[Message]) -> Message:
        """The model. Pass what your framework sent it, as messages; system messages are ignored.

        The reply holds text, thinking and calls. Let its exceptions through, with no retries.
        """
        seen = _outline(history)
        self._requests.append(seen)
        starts = [place for place, line in enumerate(seen) if line == ("user", self._prompt)]
        if not starts:
            raise ProviderError(f"the prompt {self._prompt!r} is not in the request: {seen}")
        if ("user", REFUSED_PROMPT) in seen:
            raise ProviderError("the prompt is too long")
        if self._prompt == SPEECHLESS_PROMPT:
            return Message("assistant", [ThinkingBlock("Hmm.")])
        _validate(history)
        made = sum(kind == "call" for kind, _ in seen[starts[-1] :])
        await self._at(f"model after {made} calls")
        calls = self._calls(made, sum(kind == "call" for kind, _ in seen))
        text = "Let me check." if calls else f"Re: {self._prompt}"
        return Message("assistant", [TextBlock(text), *calls])

    async def tool(self, name: str, order: int) -> str:
        """The body of each of the three tools."""
        self._ran.append(f"{name}:{order}")
        await self._at(name)
        return f"{name} {order} ok"

    def gate(self, call: ToolCallBlock) -> GateOptions:
        """The gate function: the order is editable, and the tool can be allowed for good."""
        return GateOptions(title="Refund?", editable=["order"], remember_as=call.name)

    def _calls(self, made: int, first_id: int) -> list[Block]:
        """The prompt "refund:7 lookup:8 / refund:9" asks for two calls, and then for a third."""
        for part in self._prompt.split("/"):
            words = [word.split(":") for word in part.split() if ":" in word]
            if made == 0:
                return [
                    ToolCallBlock(f"call_{number}", name, {"order": int(order)})
                    for number, (name, order) in enumerate(words, first_id)
                ]
            made -= len(words)
        return []

    async def _at(self, point: str) -> None:
        if (hook := self._hooks.pop(point, None)) is not None:
            await hook()

    def _stall(self, point: str) -> asyncio.Event:
        """The script will hang at this point, once. Gives the event that says that it does."""
        reached = asyncio.Event()

        async def hang() -> None:
            reached.set()
            await asyncio.Event().wait()

        self._hooks[point] = hang
        return reached

    def _fail(self, point: str) -> None:
        async def fail() -> None:
            raise ProviderError("overloaded")

        self._hooks[point] = fail

    def _last(self, kind: str) -> list[str]:
        return [text for other, text in self._requests[-1] if other == kind]


def _outline(history: Sequence[Message]) -> list[tuple[str, str]]:
    lines: list[tuple[str, str]] = []
    for message in history:
        for block in message.blocks if message.role != "system" else ():
            if isinstance(block, ToolCallBlock):
                lines.append(("call", block.name))
            elif isinstance(block, ToolResultBlock):
                lines.append(("result", block.text))
            elif isinstance(block, TextBlock):
                lines.append((message.role, block.text))
    return lines


def _validate(history: Sequence[Message]) -> None:
    waiting: list[str] = []
    for message in history:
        if message.role == "assistant" and not (
            message.text.strip() or any(isinstance(b, ToolCallBlock) for b in message.blocks)
        ):
            raise ProviderError(f"an assistant message says nothing: {message}")
        for block in message.blocks:
            if isinstance(block, ToolCallBlock):
                waiting.append(block.id)
            elif isinstance(block, ToolResultBlock):
                if block.tool_call_id not in waiting:
                    raise ProviderError(f"a result has no call: {block}")
                waiting.remove(block.tool_call_id)
            elif waiting and message.role == "user":
                raise ProviderError(f"a message follows calls with no result: {waiting}")
    if waiting:
        raise ProviderError(f"calls have no result: {waiting}")

"""Running one tool call: its arguments, its approval, and its result."""

import asyncio
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import msgspec
import pydantic_core

import harness_replay as hr
from harness_replay import seam
from harness_replay.integrations.sdk_loop.dialect import Content, Dialect, Item
from harness_replay.integrations.sdk_loop.notes import Result

Tool = Callable[..., Any]
Approve = Collection[str] | Callable[[hr.ToolCallBlock], bool | Awaitable[bool]]

_PLAIN = (str, int, float, bool, type(None))
log = logging.getLogger("harness_replay")


class _UnusableCallError(Exception):
    """Its text is for the model."""


@dataclass(frozen=True)
class Tools:
    turn: hr.Turn
    dialect: Dialect
    approve: Approve
    repeatable: Collection[str]
    gate: seam.GateFunction | None
    deadline: timedelta | None

    async def run(self, key: str, call: Item, tool: Tool | None) -> Item:
        """Gives the result as the history has it."""
        turn = self.turn
        known = seam.tool_call(turn, key)
        has_begun = known is not None
        try:
            block = self._as_it_will_run(self.dialect.call_block(call), call, tool)
        except _UnusableCallError as error:
            if not has_begun:
                return await self._store(key, call, str(error), is_error=True)
            raise TypeError(f"{error} The call fitted before the turn was resumed.") from None
        if not has_begun and seam.has_step(turn, _result_key(key)):
            # The model has been told that it was not run, so a deploy must not make it run.
            return self.dialect.result(call, "Not run: the call did not fit.", is_error=True)
        # A question that was asked stands, even if a deploy has changed the rule. One that an
        # earlier attempt left unanswered is not among the turn's gates, and is asked again.
        was_asked = key in turn.gates or (known is not None and known.gate is not None)
        if was_asked or (not has_begun and await self._needs_approval(block)):
            question = seam.Question(key, block)
            answers = await seam.ask_all(
                turn, [question], wait=True, gate=self.gate, deadline=self.deadline
            )
            assert answers is not None
            [answer] = answers
            if not answer.approved:
                return self._as_known(key, call)
            if answer.arguments is not None:
                block = msgspec.structs.replace(block, arguments=answer.arguments)
        content = await self._content(key, block, tool)
        return (
            self._as_known(key, call) if content is None else await self._store(key, call, content)
        )

    async def _needs_approval(self, call: hr.ToolCallBlock) -> bool:
        needs = self.approve(call) if callable(self.approve) else call.name in self.approve
        return await needs if inspect.isawaitable(needs) else needs

    def _as_it_will_run(
        self, block: hr.ToolCallBlock, call: Item, tool: Tool | None
    ) -> hr.ToolCallBlock:
        if tool is None:
            raise _UnusableCallError(f"Not run: there is no tool named {block.name!r}.")
        if self.dialect.takes_text(call):
            return block
        if not isinstance(block.arguments, dict):
            raise _UnusableCallError("Not run: the arguments are not a JSON object.")
        # What the application has bound, such as the user, is not the model's to choose or to see.
        bound = tool.keywords if isinstance(tool, functools.partial) else {}
        signature = inspect.signature(tool)
        try:
            signature.bind(**block.arguments)
            if taken := bound.keys() & block.arguments.keys():
                raise TypeError(f"got an unexpected keyword argument {min(taken)!r}")
        except TypeError as error:
            raise _UnusableCallError(f"Not run: the arguments do not fit: {error}.") from None
        defaults = {
            name: parameter.default
            for name, parameter in signature.parameters.items()
            if name not in block.arguments and name not in bound
            if type(parameter.default) in _PLAIN and parameter.kind != parameter.POSITIONAL_ONLY
        }
        return msgspec.structs.replace(block, arguments=block.arguments | defaults)

    async def _content(self, key: str, call: hr.ToolCallBlock, tool: Any) -> Content | None:
        """None if the call has no result."""
        claim = seam.ToolClaim(
            self.turn,
            key,
            call.name,
            call.arguments,
            tool_call_id=call.id,
            repeatable=call.name in self.repeatable,
            check_arguments=False,
        )
        try:
            outcome = await claim.begin()
        except Exception as error:
            # A re-run raises a recorded failure here, once it has stored it.
            known = None if isinstance(error, hr.HarnessError) else seam.tool_call(self.turn, key)
            if known is None or known.state != "failed":
                raise
            return None
        if outcome is not None:
            return outcome.result if outcome.has_result else None
        try:
            with claim.running():
                content = self._as_content(await _called(tool, call.arguments))
        except hr.HarnessError:  # The journal's trouble is no failure of the tool.
            claim.abandon()
            raise
        except Exception as error:
            log.warning("the tool %r failed", call.name, exc_info=error)
            await claim.fail(error)
            return None
        except BaseException:
            claim.abandon()
            raise
        await claim.finish(content)
        return content

    def _as_content(self, result: object) -> Content:
        if isinstance(result, str):
            return seam.mend_text(str.__str__(result))
        try:
            value = pydantic_core.to_jsonable_python(result, bytes_mode="base64", fallback=str)
            text = msgspec.json.encode(value).decode()
        except (ValueError, RecursionError):  # Told that it failed, a model would call it again.
            return seam.mend_text(str(result))
        types = self.dialect.part_types
        if value and isinstance(value, list):
            kinds = [part.get("type") if isinstance(part, dict) else None for part in value]
            if all(isinstance(kind, str) and kind in types for kind in kinds):
                return value
        return text

    async def _store(self, key: str, call: Item, content: Content, is_error: bool = False) -> Item:
        result = self.dialect.result(call, content, is_error=is_error)
        block = self.dialect.result_block(self.dialect.call_block(call).id, result)
        shown = hr.Message("tool", [msgspec.structs.replace(block, is_error=is_error)])
        notes = [] if isinstance(content, str) else [Result(api=self.dialect.name, value=result)]
        try:
            await seam.store_step(self.turn, [shown], *notes, key=_result_key(key))
        except hr.InvalidEventError:  # Too large. The tool has run, and that is stored.
            return self._as_known(key, call)
        return self._with_remark(key, result, block.text)

    def _as_known(self, key: str, call: Item) -> Item:
        """For a call that gave no result here. The history says the same of it."""
        known = seam.tool_call(self.turn, key)
        assert known is not None
        text = known.result.text if known.result else known.explanation
        result = self.dialect.result(call, text, is_error=known.state != "done")
        return self._with_remark(key, result, text)

    def _with_remark(self, key: str, result: Item, text: str) -> Item:
        remark = seam.remark(self.turn, key, text) or ""
        return self.dialect.with_remark(result, f"\n\n{remark}" if text and remark else remark)


def _result_key(key: str) -> str:
    return f"{key}-result"


async def _called(tool: Tool, arguments: Any) -> object:
    named = isinstance(arguments, dict)
    call = functools.partial(tool, **arguments) if named else functools.partial(tool, arguments)
    result = call() if inspect.iscoroutinefunction(tool) else await asyncio.to_thread(call)
    return await result if inspect.isawaitable(result) else result

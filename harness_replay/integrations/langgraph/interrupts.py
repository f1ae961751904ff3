"""A graph's interrupts as gates, and their answers as what the graph is resumed with."""

import asyncio
import itertools
import re
from collections.abc import Awaitable, Mapping, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
from langchain_core.messages import AIMessage, ToolCall
from langchain_core.tools import BaseTool
from langgraph.types import Interrupt
from pydantic import BaseModel, ValidationError

import harness_replay as hr
from harness_replay import seam
from harness_replay.integrations.langgraph import questions
from harness_replay.integrations.langgraph.recorder import Recorder
from harness_replay.integrations.langgraph.thread import Thread

_INTERRUPT = "__interrupt__"
_OUR_KEYS = re.compile(r"((reply|message)-\d+\.|interrupt-)\d+$")

current_gates: ContextVar["Gates"] = ContextVar("harness_replay.langgraph.gates")


class _Review(NamedTuple):
    """A call that `HumanInTheLoopMiddleware` holds back."""

    question: seam.Question
    description: str | None
    decisions: Sequence[str]


class Gates:
    def __init__(
        self,
        recorder: Recorder,
        thread: Thread,
        tools: Mapping[str, BaseTool],
        gate: seam.GateFunction | None,
        deadline: timedelta | None,
    ) -> None:
        self._recorder = recorder
        self._turn = recorder.turn
        self._thread = thread
        self._tools = tools
        self._gate = gate
        self._deadline = deadline

    async def answers(self, pending: Sequence[Interrupt], *, wait: bool) -> dict[str, Any] | None:
        """Open every gate, and give each interrupt's answer by its id. None while one is open."""
        reviews = {each.id: await self._reviews(each) for each in pending}
        asked = []
        for each in pending:
            if not reviews[each.id]:
                asked.append(await self._open(each))
            for review in reviews[each.id]:
                await self._open_review(review)
                asked.append(review.question)
        if (given := await seam.ask_all(self._turn, asked, wait=wait)) is None:
            return None
        answers, resume = iter(given), dict[str, Any]()
        for each in pending:
            decisions = [self._decision(review, next(answers)) for review in reviews[each.id]]
            if not decisions:
                resume[each.id] = questions.value(next(answers), questions.schema_of(each))
            else:
                is_batch = "action_requests" in each.value
                resume[each.id] = {"decisions": decisions} if is_batch else decisions[0]
        return resume

    async def are_answered(self, *, wait: bool) -> bool:
        """A fork asks again for an approval that its checkpoint may have taken in already."""
        known = [_known(key) for key in self._turn.gates if _OUR_KEYS.search(key)]
        return await seam.ask_all(self._turn, known, wait=wait) is not None

    async def enter(self, tool_key: str) -> None:
        """Tie a tool's earlier questions to the attempt that may finish it."""
        known = [_known(key) for key in self._turn.gates if key.startswith(f"{tool_key}/")]
        await seam.ask_all(self._turn, known, wait=False)

    async def open_inside(self, tool_key: str, pending: Sequence[Interrupt]) -> None:
        """A tool's own questions are named after it, since a re-run skips them with the tool."""
        for each in pending:
            if not _asked_in(each):
                await self._open(each, f"{tool_key}/")

    async def ask_again(self, pending: Sequence[Interrupt], error: Exception) -> bool:
        """Open new gates after an answer that did not fit its schema. False if none can be."""
        typed = [each for each in pending if questions.is_typed_in(questions.schema_of(each))]
        keys = [(each, self._key_of(each)) for each in typed if not _asked_in(each)]
        # A tool that got such an answer has failed, and is not entered again.
        again = [each for each, key in keys if key is not None and "/" not in key]
        for each in again:
            await self._open_anew(each, "", questions.misfit(error))
        return bool(again)

    def _key_of(self, pending: Interrupt) -> str | None:
        known = [key for key, private in self._turn.private.items() if private == pending.id]
        return max(known, key=lambda key: int(key.rpartition("-")[2]), default=None)

    async def _open(self, pending: Interrupt, prefix: str = "") -> seam.Question:
        return _known(self._key_of(pending) or await self._open_anew(pending, prefix))

    async def _open_anew(self, pending: Interrupt, prefix: str, remark: str = "") -> str:
        """Gates are numbered, since an interrupt has another id in a re-run."""
        fields = questions.fields(pending)
        if remark:
            fields["body"] = f"{fields.get('body', '')}\n\n{remark}".lstrip()
        numbered = (f"{prefix}interrupt-{number}" for number in itertools.count(1))
        key = next(key for key in numbered if key not in self._turn.gates)
        await self._turn.open_gate(key, **fields, private=pending.id, deadline=self._deadline)
        return key

    async def _reviews(self, pending: Interrupt) -> list[_Review]:
        if not (asked := _asked_in(pending)):
            return []
        reply = await asyncio.to_thread(self._last_reply, pending)
        calls, reviews = list(reply.tool_calls if reply else ()), []
        for place, (request, decisions) in enumerate(asked, 1):
            call = next((call for call in calls if _is_asked(call, request)), None)
            key = None
            if reply is not None and call is not None:
                calls.remove(call)
                key = self._recorder.key_of_call(reply, call)
            call_id = (call and call["id"]) or ""
            block = hr.ToolCallBlock(call_id, request["name"], self._validated(request))
            question = seam.Question(key or f"review-{pending.id}-{place}", block)
            reviews.append(_Review(question, request.get("description"), decisions))
        return reviews

    def _last_reply(self, pending: Interrupt) -> AIMessage | None:
        """The innermost graph that the interrupt stopped has the newest checkpoint."""
        thread, serde = self._thread, self._recorder.serde
        for saved in thread.newest_first(None):
            writes = thread.pending(serde, saved)
            stopped = [each for _, name, value in writes if name == _INTERRUPT for each in value]
            if any(each.id == pending.id for each in stopped):
                state = thread.load(serde, saved).checkpoint["channel_values"]
                replies = [m for m in state.get("messages", ()) if isinstance(m, AIMessage)]
                return replies[-1] if replies else self._recorder.last_reply
        return None

    def _validated(self, request: Mapping[str, Any]) -> Any:
        """The arguments as the tool will get them, with its defaults."""
        tool = self._tools.get(request["name"])
        schema = tool.tool_call_schema if tool else None
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            try:
                return schema.model_validate(request["args"]).model_dump(mode="json", by_alias=True)
            except ValidationError:
                pass  # The tool will refuse them, and the model is told why.
        return request["args"]

    async def _open_review(self, review: _Review) -> None:
        decisions, call = review.decisions, review.question.call
        can_run = "approve" in decisions or "edit" in decisions
        actions = ["approve"] if can_run else ["respond"] if "respond" in decisions else []
        usual = seam.GateOptions(
            body=review.description,
            actions=actions + ["deny"] * ("reject" in decisions),
            editable=list(call.arguments) if "edit" in decisions else (),
        )

        async def options(call: hr.ToolCallBlock) -> seam.GateOptions | Mapping[str, Any]:
            given = self._gate(call) if self._gate else None
            chosen = await given if isinstance(given, Awaitable) else given
            if isinstance(chosen, Mapping):
                return msgspec.structs.asdict(usual) | dict(chosen)
            return usual if chosen is None else chosen

        await seam.ask_all(
            self._turn, [review.question], wait=False, gate=options, deadline=self._deadline
        )

    def _decision(self, review: _Review, answer: hr.GateResolved) -> dict[str, Any]:
        key, call = review.question
        if answer.approved:
            shown = self._turn.gates[key].arguments
            if answer.arguments in (None, shown) and "approve" in review.decisions:
                return {"type": "approve"}
            edited = {"name": call.name, "args": answer.arguments or shown or {}}
            return {"type": "edit", "edited_action": edited}
        if answer.action == "respond" or "reject" not in review.decisions:
            told = answer.text if answer.action == "respond" else seam.refusal(answer)
            return {"type": "respond", "message": told or ""}
        reason = answer.text if answer.action == "deny" else seam.refusal(answer)
        return {"type": "reject", "message": reason} if reason else {"type": "reject"}


def _known(key: str) -> seam.Question:
    return seam.Question(key, hr.ToolCallBlock("", ""))


def _asked_in(pending: Interrupt) -> list[tuple[Any, Sequence[str]]]:
    """The calls that `HumanInTheLoopMiddleware` asks about, each with the decisions it allows."""
    match pending.value:
        case {"action_requests": [*asked], "review_configs": [*configs]}:
            reviews: list[tuple[Any, Sequence[str]]] = []
            for pair in itertools.zip_longest(asked, configs):
                match pair:
                    case {"name": str(), "args": dict()} as request, {
                        "allowed_decisions": [*kinds]
                    }:
                        reviews.append((request, kinds))
                    case _:
                        return []  # Another shape is a plain question.
            return reviews
        case {"type": "tool_approval", "tool_call_id": _}:
            return [(pending.value, _decisions_in(pending.response_schema))]
    return []


def _is_asked(call: ToolCall, request: Mapping[str, Any]) -> bool:
    if "tool_call_id" in request:
        return bool(call["id"] == request["tool_call_id"])
    return (call["name"], call["args"]) == (request["name"], request["args"])


def _decisions_in(schema: Any) -> list[str]:
    """The decisions that the JSON schema of a single call's interrupt allows."""
    if "discriminator" in schema:
        return list(schema["discriminator"]["mapping"])
    return [schema["properties"]["type"]["const"]]

"""One run as AG-UI's events. What those cannot say, a snapshot of the messages does. No I/O."""

from collections.abc import Callable, Sequence

from harness_replay.events import types as ev
from harness_replay.events.base import Event, event_body
from harness_replay.web.ag_ui.messages import ReplyMessages, call_id, interrupt_of
from harness_replay.web.ag_ui.posted import RunInput
from harness_replay.web.conversation.exchanges import Exchange
from harness_replay.web.conversation.following import frame
from harness_replay.web.conversation.parts import Text
from harness_replay.web.conversation.values import Json, for_browser, present
from harness_replay.web.problems import Problem

# Without this, a client keeps the activities that a snapshot lacks.
_OWNS_ACTIVITIES = {"@ag-ui/client": {"authoritativeActivityTypes": None}}


class Run:
    """`thread()` gives the messages of a snapshot."""

    def __init__(
        self, posted: RunInput, thread: Callable[[], list[Json]], refusals: Sequence[Problem] = ()
    ) -> None:
        self.headers: dict[str, str] = {}
        self._ids = {"threadId": posted.thread_id, "runId": posted.run_id}
        self._thread = thread
        self._refusals = refusals
        self._rendered = ReplyMessages()
        # The role of each message that the client has, in its order. It posts no activities.
        self._roles = {message.id: message.role for message in posted.messages}
        self._reply: list[Json] | None = None
        self._reply_is_last = True
        # By id, the roles of the messages whose text has started and not ended.
        self._open: dict[str, str] = {}
        self._events: list[Json] = []

    def history_alone(self) -> bytes:
        self._emit("RUN_STARTED", **self._ids)
        self._snapshot()
        self._emit("RUN_FINISHED", **self._ids)
        return self._take()

    def opening(self, exchange: Exchange) -> bytes:
        self._emit("RUN_STARTED", **self._ids)
        for refusal in self._refusals:
            self._emit("CUSTOM", name="refusal", value=refusal.fields())
        return self._take()

    def update(self, exchange: Exchange, passing: Sequence[Event]) -> bytes:
        reply = self._rendered.of(exchange)
        if self._reply is None or not self._can_extend(self._reply, reply):
            self._snapshot()
            self._reply_is_last = list(self._roles)[-1:] == [m["id"] for m in reply[-1:]]
        else:
            held = {message["id"]: message for message in self._reply}
            for message in reply:
                if held.get(message["id"]) != message:
                    self._send(message, held.get(message["id"]))
        self._reply = reply
        if not any(isinstance(part, Text) and part.streaming for part in exchange.reply.parts):
            self._end_texts()
        for event in passing:
            self._emit("CUSTOM", name=event.type, value=for_browser(event_body(event)))
        return self._take()

    def ending(self, exchange: Exchange, problem: Problem | None) -> bytes:
        self._end_texts()
        if not exchange.is_shown:
            self._snapshot()
        if problem is not None:
            return self._take() + self.farewell(problem)
        self._emit("RUN_FINISHED", **self._ids, outcome=_outcome(exchange))
        return self._take()

    def farewell(self, problem: Problem) -> bytes:
        return frame({"type": "RUN_ERROR", "code": problem.error, "message": problem.message})

    def _emit(self, kind: str, **fields: object) -> None:
        self._events.append(present(type=kind, **fields))

    def _take(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(map(frame, events))

    def _snapshot(self) -> None:
        self._end_texts()
        messages = self._thread()
        roles = {message["id"]: message["role"] for message in messages}
        knows_activities = self._reply is not None
        comparable = [id_ for id_, role in roles.items() if knows_activities or role != "activity"]
        if comparable[: len(self._roles)] != list(self._roles):
            self._clear()
        self._emit("MESSAGES_SNAPSHOT", messages=messages, metadata=_OWNS_ACTIVITIES)
        self._roles = roles

    def _clear(self) -> None:
        """A snapshot moves no message that the client has, and may leave its reasoning."""
        reasoning = [id_ for id_, role in self._roles.items() if role == "reasoning"]
        if reasoning:
            stand_ins = [{"id": id_, "role": "assistant"} for id_ in reasoning]
            self._emit("MESSAGES_SNAPSHOT", messages=stand_ins, metadata=_OWNS_ACTIVITIES)
        self._emit("MESSAGES_SNAPSHOT", messages=[], metadata=_OWNS_ACTIVITIES)

    def _can_extend(self, held: list[Json], wanted: list[Json]) -> bool:
        """Whether events alone bring the client's reply to the wanted one, in the same order."""
        by_id = {message["id"]: message for message in held}
        if by_id.keys() - {message["id"] for message in wanted}:
            return False
        left = len(held)
        for place, message in enumerate(wanted):
            if (known := by_id.get(message["id"])) is not None:
                left -= 1
                if known != message and not _can_change(known, message):
                    return False
            elif message["role"] == "tool":
                # A client puts a result after the activities that follow its call.
                following = wanted[place + 1] if left else {}
                if "error" in message or following.get("role") == "activity":
                    return False
            elif left or not self._reply_is_last:
                return False
        return True

    def _send(self, message: Json, known: Json | None) -> None:
        message_id, role, content = message["id"], message["role"], message.get("content")
        if role == "activity":
            kind = message["activityType"]
            self._emit(
                "ACTIVITY_SNAPSHOT", messageId=message_id, activityType=kind, content=content
            )
        elif role == "tool":
            call = message["toolCallId"]
            self._emit("TOOL_CALL_RESULT", messageId=message_id, toolCallId=call, content=content)
            self._place_result(message_id)
        elif content is None:
            self._send_call(message_id, message["toolCalls"][0])
        else:
            self._send_text(message_id, role, content[len(known["content"]) if known else 0 :])
        self._roles[message_id] = role

    def _place_result(self, message_id: str) -> None:
        if message_id not in self._roles:
            entries = list(self._roles.items())
            place = list(self._roles).index(message_id.removesuffix(":result")) + 1
            self._roles = dict([*entries[:place], (message_id, "tool"), *entries[place:]])

    def _send_call(self, message_id: str, call: Json) -> None:
        function, name = call["function"], {"toolCallId": call["id"]}
        self._emit(
            "TOOL_CALL_START", **name, toolCallName=function["name"], parentMessageId=message_id
        )
        self._emit("TOOL_CALL_ARGS", **name, delta=function["arguments"])
        self._emit("TOOL_CALL_END", **name)

    def _send_text(self, message_id: str, role: str, delta: str) -> None:
        kind = "REASONING_MESSAGE" if role == "reasoning" else "TEXT_MESSAGE"
        if message_id not in self._open:
            self._end_texts()
            self._open[message_id] = role
            if role == "reasoning":
                self._emit("REASONING_START", messageId=message_id)
            self._emit(f"{kind}_START", messageId=message_id, role=role)
        self._emit(f"{kind}_CONTENT", messageId=message_id, delta=delta)

    def _end_texts(self) -> None:
        while self._open:
            message_id, role = self._open.popitem()
            if role == "reasoning":
                self._emit("REASONING_MESSAGE_END", messageId=message_id)
                self._emit("REASONING_END", messageId=message_id)
            else:
                self._emit("TEXT_MESSAGE_END", messageId=message_id)


def _can_change(known: Json, message: Json) -> bool:
    if known["role"] != message["role"] or "toolCalls" in known or "toolCalls" in message:
        return False
    if message["role"] == "tool":
        return False
    return message["role"] == "activity" or bool(message["content"].startswith(known["content"]))


def _outcome(exchange: Exchange) -> Json:
    if isinstance(exchange.end, ev.TurnInterrupted):
        return {"type": "cancelled"}
    reply = exchange.reply
    questions = list(reply.open_questions.values())
    if interrupts := [interrupt_of(exchange, q) for q in questions if not q.is_for_browser]:
        return {"type": "interrupt", "interrupts": interrupts}
    pending = [call_id(exchange, reply.tool_for(question).id) for question in questions]
    return present(type="success", pendingToolCallIds=pending or None)

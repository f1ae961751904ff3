"""A client's copy of a reply, and the chunks that bring it up to date. No I/O.

A client adds parts, extends the text that it has open, and changes tool and data parts. It removes
and moves nothing, so its copy may end up different. `matches` tells.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from harness_replay.web.conversation.values import Json, present, same_value

_TEXTS = ("text", "reasoning")
_INPUT = ("type", "input", "title")
_OUTCOME = ("output", "errorText")


@dataclass(eq=False)
class _Held:
    part: Json
    # The rendered part that it was last brought up to.
    source: Json | None = None
    # The id under which the client takes more of this text.
    open_id: str | None = None
    # The client has this text as several parts.
    is_split: bool = False


class ClientCopy:
    def __init__(self, parts: Iterable[Json] = (), *, sdk: int = 6) -> None:
        self._held = [_Held(dict(part)) for part in parts]
        self._sdk = sdk
        self._chunks: list[Json] = []
        self._in_step = False
        self._places: list[_Held] = []
        # The client shows something that it was sent here, and that has been taken back.
        self.shows_withdrawn = False

    def update(self, wanted: list[Json]) -> list[Json]:
        self._chunks = []
        places, unused = self._pair(wanted)
        if unused and self._reset_step(unused):
            places, unused = self._pair(wanted)
        self.shows_withdrawn |= any(held.source is not None for held in unused)
        for held in unused:
            self._end_text(held)
        self._places = [
            self._bring_up(held, part) for held, part in zip(places, wanted, strict=True)
        ]
        return self._chunks

    def close(self) -> list[Json]:
        self._chunks = []
        for held in self._held:
            self._end_text(held)
        self._finish_step()
        return self._chunks

    @property
    def is_empty(self) -> bool:
        return not self._held

    @property
    def matches(self) -> bool:
        return self._places == self._held and all(map(_is_as_wanted, self._held))

    def _pair(self, wanted: list[Json]) -> tuple[list[_Held | None], list[_Held]]:
        unused, places = dict.fromkeys(self._held), []
        for part in wanted:
            places.append(held := next((held for held in unused if _fits(held, part)), None))
            if held is not None:
                del unused[held]
        return places, list(unused)

    def _reset_step(self, unused: list[_Held]) -> bool:
        last_step = self._last_step()
        in_reach = [held for held in unused if held in last_step]
        # A tool's part stays: to send it again could run the tool in the browser again.
        if self._sdk < 7 or not in_reach or any("toolCallId" in held.part for held in last_step):
            return False
        del self._held[-len(last_step) :]
        self._emit("reset-step")
        return True

    def _last_step(self) -> list[_Held]:
        starts = (n for n, held in enumerate(self._held, 1) if held.part["type"] == "step-start")
        return self._held[max(starts, default=0) :]

    def _emit(self, kind: str, **fields: object) -> None:
        self._chunks.append(present(type=kind, **fields))

    def _bring_up(self, held: _Held | None, part: Json) -> _Held:
        is_new = held is None
        if held is None:
            self._held.append(held := _Held({"type": part["type"]}))
        elif held.source is part:
            return held
        held.source = part
        if part["type"] in _TEXTS:
            self._text(held, part)
        elif "toolCallId" in part:
            self._tool(held, part)
        elif part["type"] == "step-start":
            if is_new:
                self._finish_step()
                self._emit("start-step")
                self._in_step = True
        elif is_new or not _same(held.part, part, "data"):
            held.part = part
            self._chunks.append(part)
        return held

    def _finish_step(self) -> None:
        # At this chunk a client forgets which texts are open.
        if self._in_step and not any(held.open_id for held in self._held):
            self._in_step = False
            self._emit("finish-step")

    def _text(self, held: _Held, part: Json) -> None:
        kind, known = part["type"], held.part.get("text", "")
        if len(part["text"]) > len(known) and part["text"].startswith(known):
            if held.open_id is None:
                held.open_id, held.is_split = str(self._held.index(held)), bool(known)
                self._emit(f"{kind}-start", id=held.open_id)
            self._emit(f"{kind}-delta", id=held.open_id, delta=part["text"][len(known) :])
            held.part["text"] = part["text"]
        if part["state"] == "done":
            self._end_text(held)

    def _end_text(self, held: _Held) -> None:
        if held.open_id is not None:
            self._emit(f"{held.part['type']}-end", id=held.open_id)
            held.open_id = None

    def _tool(self, held: _Held, part: Json) -> None:
        has, state = held.part, part["state"]
        is_new = "state" not in has
        if is_new or not _same(has, part, *_INPUT) or _must_start_over(has, part):
            self._send_input(held, part)
        self._approval(held, part)
        if state in ("input-available", "approval-responded"):
            if has["state"] == "approval-requested":  # Take the buttons away.
                self._send_input(held, part)
        elif state == "output-denied" and has["state"] != state:
            self._emit("tool-output-denied", toolCallId=part["toolCallId"])
            has["state"] = state
        elif not _same(has, part, "state", "providerExecuted", *_OUTCOME):
            outcome = {name: part.get(name) for name in (*_OUTCOME, "providerExecuted")}
            self._emit(f"tool-{state}", toolCallId=part["toolCallId"], **outcome)
            has.update(outcome, state=state)

    def _send_input(self, held: _Held, part: Json) -> None:
        # The client looks for the part in the last step alone, and would add a second one.
        if held in self._last_step():
            names = ("toolCallId", "input", "title", "providerExecuted")
            fields = {name: part.get(name) for name in names}
            self._emit(
                "tool-input-available", toolName=part["type"].removeprefix("tool-"), **fields
            )
            held.part.update(fields, type=part["type"], state="input-available")
            held.part.update(dict.fromkeys(_OUTCOME))

    def _approval(self, held: _Held, part: Json) -> None:
        has = held.part
        wanted, known = part.get("approval"), has.get("approval")
        if wanted is None:
            # The person's answer came too late. Asking again is what clears it.
            if known and "approved" in known and part["state"].startswith("output-"):
                self._request_approval(held, known["id"])
        elif "approved" not in wanted:
            if known != wanted or has["state"] != "approval-requested":
                self._request_approval(held, wanted["id"])
        elif known != wanted:
            if known != {"id": wanted["id"]}:
                self._request_approval(held, wanted["id"])
            if self._sdk >= 7:
                answer = {"approved": wanted["approved"], "reason": wanted.get("reason")}
                self._emit("tool-approval-response", approvalId=wanted["id"], **answer)
                has.update(state="approval-responded", approval=wanted)

    def _request_approval(self, held: _Held, gate_id: str) -> None:
        self._emit("tool-approval-request", approvalId=gate_id, toolCallId=held.part["toolCallId"])
        held.part.update(state="approval-requested", approval={"id": gate_id})


def _fits(held: _Held, part: Json) -> bool:
    has = held.part
    if held.source is part:
        return True
    if "toolCallId" in part:
        return bool(has.get("toolCallId") == part["toolCallId"])
    if has["type"] != part["type"]:
        return False
    if part["type"] not in _TEXTS:
        return _same(has, part, "id", "url") and ("id" in part or _same(has, part, "data"))
    known, text = has.get("text", ""), part["text"]
    # Text that is streamed again is not sent again, nor is a step that only trims its draft.
    is_within = known.startswith(text) if part["state"] == "streaming" else text.strip() in known
    return bool(text.startswith(known) or is_within)


def _must_start_over(has: Json, part: Json) -> bool:
    """Only its input takes an outcome off a part."""
    if part["state"] == "input-available":
        return not _same(has, part, "state", "providerExecuted")
    had_outcome = any(has.get(name) is not None for name in _OUTCOME)
    return had_outcome and not any(name in part for name in _OUTCOME)


def _is_as_wanted(held: _Held) -> bool:
    part = held.source or {}
    if part.get("type") in _TEXTS:
        return not held.is_split and _same(held.part, part, "text")
    return "toolCallId" not in part or _same(held.part, part, "state", "approval", *_INPUT)


def _same(has: Json, part: Json, *names: str) -> bool:
    return all(same_value(has.get(name), part.get(name)) for name in names)

"""One reply as the SDK's chunks."""

from collections.abc import Iterable, Sequence

from harness_replay.events import types as ev
from harness_replay.events.base import Event, event_body
from harness_replay.journal.encoding import to_json
from harness_replay.web.chat.client_copy import ClientCopy
from harness_replay.web.chat.ui_messages import ReplyParts, metadata_of
from harness_replay.web.conversation.exchanges import Exchange
from harness_replay.web.conversation.following import frame
from harness_replay.web.conversation.values import Json, for_browser
from harness_replay.web.problems import Problem

_DONE = b"data: [DONE]\n\n"
# The page should load the chat's messages again.
_STALE = frame({"type": "data-stale", "data": None, "transient": True})


class Chunks:
    """`refusals` are answers that a gate did not take. `is_behind`: the client lacks a message."""

    def __init__(
        self,
        copy: ClientCopy,
        *,
        is_replay: bool = False,
        is_behind: bool = False,
        refusals: Sequence[Problem] = (),
    ) -> None:
        self.headers = {"x-vercel-ai-ui-message-stream": "v1"}
        self._copy = copy
        self._is_replay = is_replay
        self._is_behind = is_behind
        self._refusals = refusals
        self._parts = ReplyParts()
        self._metadata: Json = {}
        self._said_stale = False

    def opening(self, exchange: Exchange) -> bytes:
        chunks = [_transient("refusal", refusal.fields()) for refusal in self._refusals]
        start: Json = {"type": "start", "messageId": exchange.reply_id}
        if self._copy.is_empty:
            # As at its beginning, so that a post and its retry get the same stream.
            start["messageMetadata"] = self._metadata = {"turn": exchange.first_summary()}
        return _frames([start, *chunks])

    def update(self, exchange: Exchange, passing: Sequence[Event]) -> bytes:
        chunks = self._copy.update(self._parts.of(exchange))
        if (metadata := metadata_of(exchange)) != self._metadata:
            self._metadata = metadata
            chunks.append({"type": "message-metadata", "messageMetadata": metadata})
        chunks += (_transient(e.type, event_body(e)) | {"id": e.event_id} for e in passing)
        return _frames(chunks) + self._stale_if(self._copy.shows_withdrawn)

    def ending(self, exchange: Exchange, problem: Problem | None) -> bytes:
        # A page that is told of an open reply's replay would only ask for the same replay.
        differs = not self._copy.matches and not (self._is_replay and exchange.is_open)
        last = _frames(self._copy.close())
        last += self._stale_if(differs or self._is_behind or not exchange.is_shown)
        if problem is not None:
            return last + self.farewell(problem)
        if isinstance(exchange.end, ev.TurnInterrupted):
            return last + frame({"type": "abort", "reason": exchange.end.reason}) + _DONE
        reason = "tool-calls" if exchange.is_open else "stop"
        return last + frame({"type": "finish", "finishReason": reason}) + _DONE

    def farewell(self, problem: Problem) -> bytes:
        return frame({"type": "error", "errorText": to_json(problem.fields()).decode()}) + _DONE

    def _stale_if(self, is_stale: bool) -> bytes:
        if not is_stale or self._said_stale:
            return b""
        self._said_stale = True
        return _STALE


def _transient(name: str, data: object) -> Json:
    return {"type": f"data-{name}", "data": for_browser(data), "transient": True}


def _frames(chunks: Iterable[Json]) -> bytes:
    return b"".join(map(frame, chunks))

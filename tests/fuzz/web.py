"""Requests to the app, which is called in this process. None may get a status of 500 or more."""

import asyncio
import json
from typing import NamedTuple
from unittest import mock
from urllib.parse import quote, unquote

import harness_replay as hr
from harness_replay.web import create_app, run_in_browser
from harness_replay.web.conversation import following
from tests.fuzz import samples
from tests.fuzz.samples import SESSION
from tests.fuzz.targets import Target
from tests.testing.agents import record_refunds

_PICTURE = "iVBORw0KGgo="
_MOST_REQUESTS = 8
_PATIENCE_SECONDS = 15


class Answer(NamedTuple):
    status: int
    body: bytes

    @property
    def frames(self):
        lines = self.body.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


async def call(app, method, target, body=b""):
    """As a server would, with no client between that could tidy the request."""
    path, _, query = target.partition(b"?")
    scope = {
        "type": "http",
        "method": method,
        "path": unquote(path.decode("latin-1")),
        "query_string": query,
        "headers": [(b"host", b"localhost"), (b"content-type", b"application/json")],
    }
    received, sent = asyncio.Queue(), []
    received.put_nowait({"type": "http.request", "body": body})

    async def send(message):
        sent.append(message)

    async with asyncio.timeout(_PATIENCE_SECONDS):
        await app(scope, received.get, send)
    answer = Answer(sent[0]["status"], b"".join(message["body"] for message in sent[1:]))
    assert answer.status < 500, answer
    assert all(isinstance(frame, dict) for frame in answer.frames)
    if answer.status >= 400:
        assert list(json.loads(answer.body)) == ["error", "seq", "message"]
    return answer


async def _anyone(request, session_id, action):
    return True


async def _agent(turn):
    """It needs an approval, and then a tool of the browser's."""
    await turn.history()
    calls = [hr.ToolCallBlock("c1", "refund", {"amount": 40}), hr.ToolCallBlock("c2", "locate", {})]
    await turn.step(hr.Message("assistant", calls), key="calls")
    question = {"arguments": {"amount": 40}, "editable": ["amount"], "tool_call_id": "c1"}
    await turn.ask("refund", "Refund?", **question)
    await turn.step(hr.Message.tool_result("c1", "Paid."), key="paid")
    try:
        place = await run_in_browser(turn, "locate", "locate", tool_call_id="c2")
    except hr.ToolFailedError:
        place = None
    await turn.step([hr.Message.tool_result("c2", repr(place)), hr.Message.assistant("Done.")])


def _line(post):
    return json.dumps(post).encode() + b"\n"


class Posts(Target):
    """An input is one body to a line. They are posted in order, to a new store."""

    route: bytes

    async def setup(self):
        lines = []
        async with self._app() as app:

            async def post(body):
                lines.append(_line(body))
                answer = await call(app, "POST", self.route, lines[-1])
                assert answer.status == 200, answer
                return answer

            await self.converse(app, post)
            assert (await app.harness.transcript(SESSION)).turns[0].status == "done"
        self._valid = [b"".join(lines[:count]) for count in range(1, len(lines) + 1)]
        return [b"\0" + data for data in self._valid]

    def _app(self):
        return create_app(hr.connect("memory:"), authorize=_anyone, agent=_agent, viewer=True)

    async def read(self, options, data):
        # A stream lingers at a gate in case the turn goes on, which would take all the time.
        # Cutting that short can get the next post refused, so the valid inputs are spared.
        quiet = following._QUIET_SECONDS if data in self._valid else 0.005
        with mock.patch.object(following, "_QUIET_SECONDS", quiet):
            await self._post_all(data)

    async def _post_all(self, data):
        async with self._app() as app:
            bodies = data.splitlines()[:_MOST_REQUESTS]
            statuses = {(await call(app, "POST", self.route, body)).status for body in bodies}
            self.outcomes["read whole" if statuses == {200} else "refused"] += 1
            # Whatever was stored must be shown again, in each of the three forms.
            for info in await app.harness.sessions():
                name = quote(info.id, safe="").encode()
                thread = _line({"threadId": info.id, "runId": "r"})
                for request in (
                    ("GET", b"/chat/%b/messages" % name),
                    ("GET", b"/sessions/%b/view" % name),
                    ("POST", b"/ag-ui", thread),
                ):
                    assert (answer := await call(app, *request)).status == 200, answer


class Chat(Posts):
    route = b"/chat"

    async def converse(self, app, post):
        url = f"data:image/png;base64,{_PICTURE}"
        parts = [
            {"type": "text", "text": "Refund *this*"},
            {"type": "file", "mediaType": "image/png", "filename": "a.png", "url": url},
            {"type": "data-order", "id": "d1", "data": {"order": 7}},
        ]
        prompt = {"id": "m1", "role": "user", "parts": parts, "metadata": {"tab": 1}}
        await post({"id": SESSION, "messages": [prompt], "trigger": "submit-message"})

        async def reply_with(name, **fields):
            reply = json.loads((await call(app, "GET", b"/chat/chat/messages")).body)[-1]
            [part] = (part for part in reply["parts"] if part["type"] == f"tool-{name}")
            part |= fields
            del reply["metadata"]  # It has times, which would make each run's inputs differ.
            return reply

        [gate] = await app.harness.open_gates(SESSION)
        approval = {"id": gate.id, "approved": True, "reason": "Fine"}
        extras = {"action": "approve", "arguments": {"amount": 5}, "always": False}
        approved = await reply_with("refund", state="approval-responded", approval=approval)
        await post({"id": SESSION, "message": approved, "answers": {gate.id: extras}})
        located = await reply_with("locate", state="output-available", output={"city": "Oslo"})
        await post({"id": SESSION, "messages": [located], "messageId": located["id"]})
        await post({"id": SESSION, "message": prompt | {"id": "m2"}, "revision": 99})
        await post(
            {"id": SESSION, "message": prompt, "trigger": "regenerate-message", "revision": 99}
        )


class AgUi(Posts):
    route = b"/ag-ui"

    async def converse(self, app, post):
        source = {"type": "data", "value": _PICTURE, "mimeType": "image/png"}
        content = [
            {"type": "text", "text": "Refund *this*"},
            {"type": "image", "source": source, "metadata": {"filename": "a.png"}},
        ]
        run = {"threadId": SESSION, "runId": "r"}
        prompt = {"id": "m1", "role": "user", "content": content, "metadata": {"tab": 1}}
        await post(run | {"messages": [prompt]})
        [gate] = await app.harness.open_gates(SESSION)
        payload = {"approved": True, "text": "Fine", "arguments": {"amount": 5}, "always": False}
        entry = {"interruptId": gate.id, "status": "resolved", "payload": payload}
        answer = await post(run | {"messages": [prompt], "resume": [entry]})
        [call_id] = answer.frames[-1]["outcome"]["pendingToolCallIds"]
        output = {"id": "o", "role": "tool", "toolCallId": call_id, "content": "{}", "error": None}
        await post(run | {"messages": [output]})
        edited = prompt | {"content": "Other"}
        await post(run | {"messages": [edited], "forwardedProps": {"replace": True}})


class Queries(Target):
    """An input is one path and query to a line, for a store that does not change."""

    async def setup(self, store=None):
        harness = (await self.connect(store or self.directory / "store"))[0]
        await samples.record_session(harness)
        for session_id in ("a", "b"):
            await record_refunds(harness, session_id)
            await harness.update_session(session_id, owner="ada", metadata={"n": 1, "tag": "x"})
        app = create_app(harness, authorize=_anyone, viewer=True, inspect=True)
        self._app = await self.closing.enter_async_context(app)
        paged = [
            "/sessions?limit=1&order=recent&owner=ada&metadata.n=1&metadata.tag=x",
            "/sessions?limit=1&order=id&prefix=&state=idle&last_turn=done",
            "/search?limit=1&q=order&owner=ada",
        ]
        inputs = []
        for first in paged:
            cursor = json.loads((await call(app, "GET", first.encode())).body)["next"]
            inputs.append(f"{first}\n{first}&cursor={quote(cursor)}")
        inputs += [
            "/sessions?order=recent&after=a\n/gates?limit=1&after=a\n/approvals?limit=1",
            "/sessions/chat/history?after=1&limit=5\n/sessions/a/history?before=9&limit=2",
            "/chat/chat/messages?before=20&limit=2",
            "/sessions/chat/view?at=9&events=5&forward=2\n/sessions/a/view?around=9&tab=events",
        ]
        return [b"\0" + text.encode() for text in inputs] + await self._places()

    async def _places(self):
        """The routes that name a place, each with the first place at which it finds something."""
        found = []
        for pattern in (
            b"/sessions/a/timeline?seq=%d",
            b"/sessions/a/note?seq=%d",
            b"/sessions/a/model-call?seq=%d",
            b"/sessions/a/part?place=%d.0.0",
            b"/chat/chat/media?at=%d.0.1",
        ):
            answers = [await call(self._app, "GET", pattern % seq) for seq in range(1, 20)]
            found.append(b"\0" + pattern % ([a.status for a in answers].index(200) + 1))
        return found

    async def read(self, options, data):
        # A stream of events has no end.
        lines = [line for line in data.splitlines() if "/events" not in unquote(line)]
        statuses = {(await call(self._app, "GET", line)).status for line in lines[:_MOST_REQUESTS]}
        self.outcomes["read whole" if statuses == {200} else "refused"] += 1

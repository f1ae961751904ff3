"""The ASGI app: its routes, and its life."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from inspect import iscoroutinefunction
from typing import Literal, Self

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from harness_replay import _tasks
from harness_replay._ids import check_type
from harness_replay._tasks import Opening
from harness_replay.harness import Harness
from harness_replay.session.origins import checked_agent
from harness_replay.web import ag_ui, chat, finding, routes
from harness_replay.web.access import Access, Authorize, Identify
from harness_replay.web.conversation import media
from harness_replay.web.limits import WebLimits
from harness_replay.web.problems import Refusal, problem_of, shutting_down
from harness_replay.web.runs import Context, Running, Runs
from harness_replay.web.service import Service
from harness_replay.web.streams import Streams, stream_refusal
from harness_replay.web.viewer import forking, inspecting, page, reading
from harness_replay.worker.choices import Takes
from harness_replay.worker.job import Agent
from harness_replay.worker.worker import DRAIN_SECONDS, MAX_ATTEMPTS, checked_settings

Handler = Callable[[Service, Request], Awaitable[Response]]

# An id is all that lies between a fixed first and a fixed last segment. So no id can pass for
# another route, whether or not a proxy decodes its slashes.
_SESSION = "/sessions/{session_id:path}"
_ROUTES: list[tuple[str, str, Handler]] = [
    ("GET", "/sessions", finding.sessions),
    ("GET", "/gates", finding.all_gates),
    ("GET", f"{_SESSION}/events", routes.events),
    ("GET", f"{_SESSION}/history", routes.history),
    ("GET", f"{_SESSION}/info", routes.info),
    ("GET", f"{_SESSION}/gates", routes.gates),
    ("POST", f"{_SESSION}/turns", routes.start_turn),
    ("POST", f"{_SESSION}/retry", routes.retry),
    ("POST", f"{_SESSION}/answer", routes.answer),
    ("POST", f"{_SESSION}/interrupt", routes.interrupt),
    ("POST", "/chat", chat.send),
    ("GET", "/chat/{session_id:path}/stream", chat.resume),
    ("GET", "/chat/{session_id:path}/messages", chat.messages),
]
# These need more than a session's id: a query, or what a chat's messages or its client give.
_DETAIL_ROUTES: list[tuple[str, str, Handler]] = [
    ("GET", "/search", finding.hits),
    ("GET", "/chat/{session_id:path}/media", media.serve),
    ("POST", "/ag-ui", ag_ui.run),
]
# A released `authorize` may allow every action, so an application has to ask for these.
_RENAME_ROUTE = ("POST", f"{_SESSION}/rename", finding.rename)
_DELETE_ROUTE = ("POST", f"{_SESSION}/delete", finding.delete)
_VIEWER_ROUTES: list[tuple[str, str, Handler]] = [
    ("GET", "/", page.page),
    ("GET", "/approvals", reading.approvals),
    ("GET", f"{_SESSION}/view", reading.view),
]
# These need a place in the session, or the right to inspect it.
_VIEWER_DETAIL_ROUTES: list[tuple[str, str, Handler]] = [
    ("GET", f"{_SESSION}/part", reading.part),
    ("GET", f"{_SESSION}/timeline", reading.timeline),
    ("GET", f"{_SESSION}/note", inspecting.note),
    ("GET", f"{_SESSION}/model-call", inspecting.model_call),
    ("GET", f"{_SESSION}/export", inspecting.export),
    ("POST", f"{_SESSION}/fork", forking.fork),
]


class App:
    """An ASGI app. Get one from `create_app`."""

    def __init__(
        self,
        source: Harness | Opening[Harness],
        access: Access,
        running: Running | None,
        limits: WebLimits,
        with_viewer: bool,
        more_routes: Iterable[tuple[str, str, Handler]] = (),
        inspect: bool = False,
    ) -> None:
        self._source = source
        self._access = access
        self._running = running
        self._limits = limits
        self._inspect = inspect
        self._service: Service | None = None
        self._closing: asyncio.Task[None] | None = None
        self._router = Router(
            [
                Route(path, self._endpoint(handler), methods=[method])
                for method, path, handler in _ROUTES
                + _DETAIL_ROUTES
                + list(more_routes)
                + (_VIEWER_ROUTES + _VIEWER_DETAIL_ROUTES if with_viewer else [])
            ],
            redirect_slashes=False,
            default=_no_such_route,
            lifespan=self.lifespan,
        )

    @property
    def harness(self) -> Harness:
        """The harness in use. One that the app opens itself is there once it has started."""
        if isinstance(self._source, Harness):
            return self._source
        if self._service is None:
            raise RuntimeError(
                "the app has not opened its store: a mounted app gets no lifespan, so give the "
                "host lifespan=app.lifespan, or enter `async with app` in the host's own"
            )
        return self._service.harness

    @asynccontextmanager
    async def lifespan(self, host: object = None) -> AsyncIterator[None]:
        """`async with app`, in the form that FastAPI and Starlette take as `lifespan=`."""
        async with self:
            yield

    async def __aenter__(self) -> Self:
        """Open the store if need be, and resume ready turns. If cancelled, nothing is left open."""
        if self._closing is not None:
            await _tasks.result_of(self._closing)
            self._service = self._closing = None
        if self._service is None:
            source = self._source
            self._start(source if isinstance(source, Harness) else await source)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """End streams, pause or end running turns, and close a store that the app opened.

        Safe to repeat. If cancelled, closing goes on.
        """
        if self._closing is None:
            self._closing = _tasks.start(self._close())
        await _tasks.cleanup(self._closing)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._router({"app": self, **scope}, receive, send)
        except HTTPException as error:  # The router's own: no such route, or another method.
            await problem_of(error).response()(scope, receive, send)

    def _start(self, harness: Harness) -> Service:
        runs = self._running and Runs(harness, self._running)
        self._service = Service(harness, self._access, self._limits, Streams(), runs, self._inspect)
        return self._service

    async def _close(self) -> None:
        if (service := self._service) is None:
            return
        service.streams.close()
        try:
            if service.runs is not None:
                await service.runs.aclose()
        finally:
            if service.harness is not self._source:
                await service.harness.aclose()

    def _endpoint(self, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            try:
                if request.method == "POST":
                    self._access.check_origin(request)
                if self._service is None and self._closing is not None:
                    raise shutting_down()
                # Where the host never started the app, its first request does.
                return await handler(self._service or self._start(self.harness), request)
            except Exception as error:
                problem = problem_of(error)
                return stream_refusal(problem) if handler is routes.events else problem.response()

        return respond


async def _no_such_route(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close"})
    else:
        refusal = Refusal(404, "NotFound", "there is no such route")
        await problem_of(refusal).response()(scope, receive, send)


def create_app(
    harness: Harness | Opening[Harness],
    *,
    authorize: Authorize,
    agent: Agent | None = None,
    origins: Iterable[str] = (),
    identify: Identify | None = None,
    resumes: Takes | None = None,
    viewer: bool = False,
    limits: WebLimits | None = None,
    resumable: bool = False,
    when_busy: Literal["refuse", "queue"] = "refuse",
    context: Context | None = None,
    agent_name: str | None = None,
    drain_seconds: float | None = None,
    max_attempts: int = MAX_ATTEMPTS,
    owner: Identify | None = None,
    renaming: bool = False,
    deleting: bool = False,
    inspect: bool = False,
) -> App:
    """Serve an open harness, or an unawaited `connect(...)` that the app opens and closes.

    `await authorize(request, session_id, action)` guards every route. `await agent(turn)` runs
    the turns that clients start, and the paused ones that become ready, unless `resumes(turn)`
    says no. Browsers may post from `origins` only. `await identify(request)` names who acts.

    With `resumable`, a crash or a shutdown only pauses a turn. With `when_busy="queue"`, a prompt
    waits for the turn before it. `await context(request)` gives a new turn its `context`. The app
    is a `Worker` whose name is `agent_name`; `drain_seconds` is 30 if it is resumable, and else 0.
    With `when_busy="queue"` and no `agent`, it leaves every prompt to workers of that name.

    `await owner(request)` says whose sessions a request lists and searches, or None for everyone's.
    A session's first message gives it a title, and that owner, or else its sender. `renaming` and
    `deleting` add the routes for those, under the actions "rename" and "delete".

    `viewer` serves the viewer at the root. With `inspect`, it shows internal records, such as
    requests and errors, to those whom `authorize` allows the action "inspect".
    """
    if not isinstance(harness, (Harness, Opening)):
        raise TypeError(f"pass a Harness or connect(...), not {type(harness).__name__}")
    if agent is not None and not callable(agent):
        raise TypeError("agent must be an async function of one turn")
    if resumes is not None and (not callable(resumes) or iscoroutinefunction(resumes)):
        raise TypeError("resumes must be a plain function of one ResumableTurn, not an async one")
    check_type(limits, WebLimits, "limits")
    access = Access(authorize, identify, origins, owner)
    check_type(renaming, bool, "renaming")
    check_type(deleting, bool, "deleting")
    check_type(resumable, bool, "resumable")
    check_type(inspect, bool, "inspect")
    if when_busy not in ("refuse", "queue"):
        raise ValueError("when_busy must be 'refuse' or 'queue'")
    if context is not None and not callable(context):
        raise TypeError("context must be an async function of one request")
    if drain_seconds is None:
        drain_seconds = DRAIN_SECONDS if resumable else 0
    limits, settings, running = limits or WebLimits(), None, None
    if agent is not None:
        settings = checked_settings(
            agent,
            agent_name=agent_name,
            takes=resumes,
            resumable=bool(resumable),
            drain_seconds=drain_seconds,
            max_attempts=max_attempts,
            max_running_turns=limits.running_turns,
            poll_seconds=limits.resume_seconds,
        )
    if agent is not None or when_busy == "queue":
        running = Running(settings, checked_agent(agent_name), when_busy == "queue", context)
    changes = [route for route, on in ((_RENAME_ROUTE, renaming), (_DELETE_ROUTE, deleting)) if on]
    return App(harness, access, running, limits, viewer, changes, bool(inspect))

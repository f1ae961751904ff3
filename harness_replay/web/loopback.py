"""The viewer's own server: loopback only, behind a token."""

import hmac
import socket
from collections.abc import Callable, Iterable
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from harness_replay.errors import MissingExtraError
from harness_replay.harness import Harness
from harness_replay.web.access import Action, checked_origin
from harness_replay.web.app import App, create_app
from harness_replay.web.problems import Refusal, problem_of
from harness_replay.web.viewer.page import refusal_for

try:
    import uvicorn
except ImportError as error:
    raise MissingExtraError.naming("web") from error

_SHUTDOWN_SECONDS = 2


class _Server(uvicorn.Server):
    """Ends the streams first: uvicorn would wait for them."""

    def __init__(self, config: uvicorn.Config, app: App, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._app = app
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._app.aclose()
        await super().shutdown(sockets)


def _host_name(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None


async def serve(
    harness: Harness,
    listener: socket.socket,
    token: str,
    more_origins: Iterable[str],
    on_ready: Callable[[], None],
    inspect: bool = False,
) -> None:
    """Until SIGINT or SIGTERM, which uvicorn raises again once it has stopped."""
    port = listener.getsockname()[1]
    origins = [f"http://127.0.0.1:{port}", f"http://localhost:{port}"]
    origins += map(checked_origin, more_origins)
    host_names = {urlsplit(origin).hostname for origin in origins}

    def check(request: Request) -> None:
        # Another site can point its own name at 127.0.0.1. Its pages then send that name.
        if _host_name(request.headers.get("host", "")) not in host_names:
            message = (
                "this server answers to 127.0.0.1 and localhost; for another name see --origin"
            )
            raise Refusal(403, "ForbiddenHost", message)
        # Never a cookie: a browser sends those to every port of a host.
        header = request.headers.get("authorization", "").removeprefix("Bearer ")
        given = (header, request.query_params.get("token", ""))
        if not any(hmac.compare_digest(text.encode(), token.encode()) for text in given):
            message = (
                "the token is missing or wrong; open the link that `harness-replay serve` printed"
            )
            raise Refusal(403, "Forbidden", message)

    async def anything(request: Request, session_id: str | None, action: Action) -> bool:
        return True  # `guarded` has seen the token, before any body was read.

    async def identify(request: Request) -> str:
        return "viewer"

    app = create_app(
        harness,
        authorize=anything,
        origins=origins,
        identify=identify,
        viewer=True,
        inspect=inspect,
    )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check(Request(scope))
        except Refusal as refusal:
            await refusal_for(Request(scope), problem_of(refusal))(scope, receive, send)
        else:
            await app(scope, receive, send)

    config = uvicorn.Config(
        guarded,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,  # It would print the token.
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    async with app:
        await _Server(config, app, on_ready).serve([listener])

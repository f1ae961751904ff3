"""Who may do what, and from which origin."""

import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Literal

from starlette.exceptions import HTTPException
from starlette.requests import Request

from harness_replay.web.problems import Refusal

Action = Literal[
    "list", "read", "send", "answer", "interrupt", "rename", "delete", "inspect", "fork"
]
# The session id is None for "list" alone.
Authorize = Callable[[Request, Any, Action], Awaitable[bool]]
Identify = Callable[[Request], Awaitable[str | None]]

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/?#*@\s]+")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


def checked_origin(origin: str) -> str:
    """An origin as a browser spells it."""
    text = origin.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(text):
        raise ValueError(
            f"{origin!r} is no origin; give a scheme and a host, as in 'https://app.example.com'"
        )
    return _DEFAULT_PORT.sub(r"\1\2", text)


class Access:
    def __init__(
        self,
        authorize: Authorize,
        identify: Identify | None,
        origins: Iterable[str],
        owner: Identify | None,
    ) -> None:
        if not callable(authorize):
            raise TypeError("authorize must be an async function of (request, session_id, action)")
        if identify is not None and not callable(identify):
            raise TypeError("identify must be an async function of one request")
        if owner is not None and not callable(owner):
            raise TypeError("owner must be an async function of one request")
        if isinstance(origins, str):
            raise TypeError(f"origins takes a collection, such as [{origins!r}]")
        self._authorize = authorize
        self._identify = identify
        self._owner = owner
        self._origins = frozenset(map(checked_origin, origins))

    def check_origin(self, request: Request) -> None:
        """Browsers name an origin in every POST. Other clients carry no ambient credentials."""
        for origin in request.headers.getlist("origin"):
            if origin not in self._origins:
                message = (
                    f"posts from {origin[:200]!r} are refused; the server must list that origin, "
                    "as in create_app(origins=[...])"
                )
                raise Refusal(403, "ForbiddenOrigin", message)

    async def allows(self, request: Request, session_id: str | None, action: Action) -> bool:
        """For a choice within a request. A refusal that `authorize` raises is a no."""
        try:
            return await self._ask(request, session_id, action)
        except HTTPException as refusal:
            if refusal.status_code not in (401, 403, 404):
                raise
            return False

    async def require(self, request: Request, session_id: str | None, action: Action) -> None:
        if not await self._ask(request, session_id, action):
            raise Refusal(403, "Forbidden", f"the action {action!r} is not allowed here")

    async def who(self, request: Request) -> str | None:
        return None if self._identify is None else await self._identify(request)

    async def owner(self, request: Request) -> str | None:
        """Whose sessions a request lists, and makes. None for everyone's."""
        owner: object = None if self._owner is None else await self._owner(request)
        if owner is not None and not isinstance(owner, str):
            raise TypeError(f"owner must return text or None, not {type(owner).__name__}")
        return owner

    async def _ask(self, request: Request, session_id: str | None, action: Action) -> bool:
        verdict: object = await self._authorize(request, session_id, action)
        # A check that was not awaited is truthy, and so is a response that refuses.
        if verdict and verdict is not True:
            raise TypeError(f"authorize must return True or False, not {type(verdict).__name__}")
        return verdict is True

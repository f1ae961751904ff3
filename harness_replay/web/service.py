"""What the routes of one app share."""

from dataclasses import dataclass

from starlette.requests import Request

from harness_replay.harness import Harness
from harness_replay.web import inputs
from harness_replay.web.access import Access, Action
from harness_replay.web.limits import WebLimits
from harness_replay.web.problems import Refusal
from harness_replay.web.runs import Runs
from harness_replay.web.streams import Streams


@dataclass(frozen=True)
class Service:
    harness: Harness
    access: Access
    limits: WebLimits
    streams: Streams
    runs: Runs | None
    # An `authorize` may say yes to any action, so that alone must not open internal records.
    inspect: bool = False

    @property
    def offers_retries(self) -> bool:
        """With no agent of its own, an app for inspecting queues them for workers elsewhere."""
        return self.runs is not None or self.inspect

    async def session_for(self, request: Request, action: Action) -> str:
        """The id in the path, once the action is known to be allowed on it."""
        session_id = inputs.valid_id(request.path_params["session_id"], "a session id")
        await self.access.require(request, session_id, action)
        return session_id

    async def may_inspect(self, request: Request, session_id: str) -> bool:
        return self.inspect and await self.access.allows(request, session_id, "inspect")

    async def session_to_inspect(self, request: Request) -> str:
        """The id in the path, once its internal records are known to be open to this request."""
        session_id = await self.session_for(request, "read")
        if not self.inspect:
            message = "inspecting is off; pass inspect=True to create_app, or --inspect to serve"
            raise Refusal(403, "Forbidden", message)
        await self.access.require(request, session_id, "inspect")
        return session_id

    def required_runs(self) -> Runs:
        if self.runs is None:
            message = (
                "this server starts no turns; pass agent= to create_app, or when_busy='queue' "
                "if workers in other processes run them"
            )
            raise Refusal(501, "NoAgent", message)
        return self.runs

    def wake(self, session_id: str) -> None:
        if self.runs is not None:
            self.runs.wake(session_id)

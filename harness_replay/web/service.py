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

    async def session_for(self, request: Request, action: Action) -> str:
        """The id in the path, once the action is known to be allowed on it."""
        session_id = inputs.valid_id(request.path_params["session_id"], "a session id")
        await self.access.require(request, session_id, action)
        return session_id

    def required_runs(self) -> Runs:
        if self.runs is None:
            message = "this server starts no turns; pass agent= to create_app"
            raise Refusal(501, "NoAgent", message)
        return self.runs

    def wake(self, session_id: str) -> None:
        if self.runs is not None:
            self.runs.wake(session_id)

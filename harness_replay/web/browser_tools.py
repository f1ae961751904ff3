"""Tools that run in the user's browser."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from harness_replay.errors import ToolFailedError
from harness_replay.events import types as ev
from harness_replay.session.turn import Turn
from harness_replay.web.conversation.values import output_of


async def run_in_browser(
    turn: Turn,
    key: str,
    name: str,
    arguments: Mapping[str, Any] | None = None,
    *,
    tool_call_id: str | None = None,
    deadline: datetime | timedelta | None = None,
) -> Any:
    """Have the chat's page run the tool `name`, and give its output as a JSON value.

    The call is a gate: it outlives a reload and a restart, the first output counts, and with a
    known key the stored one is given. `arguments` are public, and the output is the client's word.
    Raises `ToolFailedError` if the page reports an error, or sends nothing by the `deadline`.
    """
    answer = await turn.ask(
        key,
        name,
        actions=ev.TOOL_OUTCOMES,
        arguments=arguments or {},
        tool_call_id=tool_call_id,
        deadline=deadline,
    )
    if answer.action == ev.TOOL_OUTPUT:
        return output_of(answer.text)
    cause = answer.text if answer.action else f"no page sent an output ({answer.reason})"
    raise ToolFailedError(
        f"the tool {name!r} failed in the browser: {cause}", session_id=turn.session_id
    )

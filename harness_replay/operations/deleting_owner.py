"""Deleting all of one owner's sessions."""

from collections.abc import Callable
from contextlib import aclosing

import msgspec

from harness_replay._ids import Id, id_text
from harness_replay.errors import HarnessError, LeaseHeldError
from harness_replay.harness import Harness, finder_of, journals_of
from harness_replay.operations.arguments import check_callbacks, check_wait, tell
from harness_replay.operations.deleting import delete_session, sweep
from harness_replay.session.filters import Filters


class DeleteReport(msgspec.Struct, kw_only=True):
    """The ids of the sessions that were `deleted`, and the errors of those that `failed`, by id."""

    deleted: list[str] = []
    failed: dict[str, HarnessError] = {}


async def delete_sessions(
    harness: Harness,
    *,
    owner: Id,
    wait: float = 30.0,
    on_session: Callable[[str], object] | None = None,
) -> DeleteReport:
    """Delete every session of an owner for good, interrupting running turns first.

    A session whose writer has not let go after `wait` seconds is reported, and the rest go on; an
    outage is raised. `on_session` gets the id of each deleted session. If this is cancelled or
    killed, each session is whole or deleted; run it again.
    """
    owner = id_text(owner, "owner")  # As a filter, no owner would mean every session.
    check_wait(wait)
    check_callbacks(None, on_session)
    filters, report = Filters.checked(owner=owner), DeleteReport()
    await sweep(journals_of(harness).backend)  # An earlier run may have been killed.
    # Again and again, since the owner may begin a session meanwhile.
    while True:
        async with aclosing(finder_of(harness).walk(filters)) as listed:
            found = [one.info.id async for one in listed]
        if not (session_ids := [id_ for id_ in found if id_ not in report.failed]):
            return report
        for session_id in session_ids:
            try:
                await delete_session(harness, session_id, interrupt=True, wait=wait)
            except LeaseHeldError as error:
                report.failed[session_id] = error.with_traceback(None)
            else:
                report.deleted.append(session_id)
                await tell(on_session, session_id)

"""`rerun`: an agent's code against many stored sessions."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from harness_replay.cli.common import (
    error_fields,
    json_option,
    print_json,
    progress_bar,
    require_session,
    run_async,
    say,
)
from harness_replay.cli.importing import Imported, agent_option, events_option
from harness_replay.errors import HarnessError, SessionDeletedError, SessionNotFoundError
from harness_replay.events.base import Event
from harness_replay.harness import connect, journals_of
from harness_replay.journal import catalog

if TYPE_CHECKING:
    from harness_replay.testing import Difference, RerunResult

_SHOWN_PLACES = 5


@click.command()
@click.argument("store")
@click.argument("sessions", nargs=-1, metavar="[SESSION]...")
@agent_option
@click.option("--agent-name", metavar="NAME", help="Only the turns that were sent to it.")
@events_option
@click.option("--ignore", multiple=True, metavar="PATH", help="Leave this path out. * is any text.")
@click.option("--mask", multiple=True, metavar="REGEX", help="Text that matches is no difference.")
@click.option(
    "--normalize",
    type=Imported(must_be_callable=True),
    help="A function of a path and a value. Values that it makes equal are no difference.",
)
@click.option("--run-tool", "run_tools", multiple=True, metavar="NAME", help="Run it for real.")
@json_option
@run_async
async def rerun(
    store: str,
    sessions: tuple[str, ...],
    agent: Callable[..., Awaitable[object]],
    events: Iterable[type[Event]] | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Run an agent against stored sessions, and report what it now does otherwise.

    No model is called, no tool runs and the store is not changed. The status is 1 if there is a
    difference. Without SESSION, every session that has recorded requests is checked.
    """
    # Imported late: the other commands start without the testing kit.
    from harness_replay.testing import DivergenceError, NoRecordedRequestsError, Recording

    report = _Report(as_json=as_json)
    async with connect(store, events=events or (), unknown="keep", read_only=True) as harness:
        for session_id in sessions:
            await require_session(harness, session_id)
        pages = catalog.size_pages(journals_of(harness).reader, sessions or None)
        sizes = {session_id: size async for page in pages for session_id, size in page.items()}
        with progress_bar("Re-running", sum(sizes.values())) as advance:
            for session_id, size in sizes.items():
                try:
                    recording = await Recording.capture(harness, session_id)
                    result = await recording.rerun(agent, all_differences=True, **options)
                    report.add_same(session_id, result)
                except DivergenceError as error:
                    report.add_different(session_id, error.differences)
                except HarnessError as error:
                    empty = (NoRecordedRequestsError, SessionNotFoundError, SessionDeletedError)
                    if isinstance(error, empty) and not sessions:
                        report.skipped += 1
                    else:
                        report.add_error(session_id, error)
                advance(size)
    report.finish()


class _Report:
    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        # The first of each kind of difference, and by session the first seq that shows it.
        self._groups: dict[object, tuple[Difference, dict[str, int]]] = {}
        self._same = self._different = self._errors = self._unchecked = self.skipped = 0

    def add_same(self, session_id: str, result: "RerunResult") -> None:
        self._same += 1
        self._unchecked += result.unchecked
        if self._as_json:
            print_json({"session_id": session_id, "ok": True, "differences": [], **asdict(result)})

    def add_different(self, session_id: str, differences: "list[Difference]") -> None:
        from harness_replay.testing.differences import likeness

        self._different += 1
        if self._as_json:
            listed = [asdict(difference) for difference in differences]
            print_json({"session_id": session_id, "ok": False, "differences": listed})
            return
        for difference in differences:
            _, places = self._groups.setdefault(likeness(difference), (difference, {}))
            places.setdefault(session_id, difference.seq)

    def add_error(self, session_id: str, error: HarnessError) -> None:
        self._errors += 1
        fields = error_fields(error)
        if self._as_json:
            print_json({"session_id": session_id, "ok": False, **fields})
        else:
            say(f"{session_id}: {fields['error']}: {fields['message']}", err=True)

    def finish(self) -> None:
        if not self._as_json:
            self._print_groups()
        checked = self._same + self._different
        counts = {
            f"{self._different:,} of {checked:,} session(s) differ": self._different,
            f"{checked:,} session(s) run as recorded": checked and not self._different,
            "no session was re-run": not checked,
            f"{self._errors:,} could not be re-run": self._errors,
            f"{self.skipped:,} have no recorded requests": self.skipped,
            f"{self._unchecked:,} call(s) were not compared (see --run-tool)": self._unchecked,
        }
        summary = "; ".join(text for text, applies in counts.items() if applies)
        if self._different or self._errors or not checked:
            raise click.ClickException(summary)
        if not self._as_json:
            say(summary)

    def _print_groups(self) -> None:
        from harness_replay.testing.differences import description

        for difference, places in sorted(self._groups.values(), key=lambda group: -len(group[1])):
            for line in description(difference).split("\n"):
                say(line)
            shown = [f"{name} (seq {seq})" for name, seq in [*places.items()][:_SHOWN_PLACES]]
            more = ", …" if len(places) > _SHOWN_PLACES else ""
            say(f"  in {len(places):,} session(s): {', '.join(shown)}{more}")
            say("")

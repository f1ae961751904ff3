"""`fork`, `copy`, `export`, `import`, `redact`, `rm`, `prune` and `salvage`."""

import codecs
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import aiofiles.os
import click

from harness_replay import operations
from harness_replay._ids import session_id_text
from harness_replay.cli import histories
from harness_replay.cli.common import (
    error_fields,
    json_option,
    open_store,
    print_json,
    progress_bar,
    run_async,
    say,
    without_passwords,
)
from harness_replay.cli.lines import moment
from harness_replay.errors import (
    HarnessError,
    InvalidExportError,
    LeaseHeldError,
    SessionExistsError,
    SessionNotFoundError,
    StoreError,
)
from harness_replay.harness import Harness, journals_of
from harness_replay.limits import MAX_SEQ
from harness_replay.operations.importing import check_header
from harness_replay.operations.progress import Progress
from harness_replay.operations.redaction.session import MAX_TEXT_CHARS, check_text
from harness_replay.operations.source import native_backend

_BAR_STEPS = 1000
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_LIKE_A_STORE = re.compile(r"\w:/|password=|^\.{0,2}/|^(memory|looprig):")


@contextmanager
def _progress(description: str) -> Iterator[Progress]:
    with progress_bar(description, _BAR_STEPS) as advance:
        shown = 0

        def show(share: float) -> None:
            nonlocal shown
            steps = int(share * _BAR_STEPS) - shown
            shown += steps
            advance(steps)

        yield show


def _age(ctx: click.Context, param: click.Parameter, text: str) -> timedelta:
    found = re.fullmatch(r"([0-9]{1,8}(?:\.[0-9]+)?) ?([smhdw])", text)
    if found is None:
        raise click.BadParameter("write a number and one of s, m (minutes), h, d or w, as in 30d.")
    return timedelta(seconds=float(found[1]) * _SECONDS_IN[found[2]])


def _lasting(ctx: click.Context, param: click.Parameter, store: str | None) -> str | None:
    if store == "memory:":
        raise click.BadParameter("'memory:' would be gone when the command ends.")
    return store


def _report_failures(failed: dict[str, HarnessError], verb: str, *, as_json: bool) -> None:
    for session_id, error in failed.items():
        name, fields = without_passwords(session_id), error_fields(error)  # A misplaced URL.
        if as_json:
            print_json({"session_id": name, "outcome": "failed", **fields})
        elif len(failed) > 1:
            say(f"failed     {name}  {fields['message']}", err=True)
    if failed:
        first = next(iter(failed.values()))
        if as_json or len(failed) == 1:
            raise first
        raise click.ClickException(f"{len(failed):,} sessions could not be {verb}")


def _refuse_a_store_as_id(new_session: str | None, to: str | None) -> None:
    if to is None and new_session is not None and _LIKE_A_STORE.search(new_session):
        raise click.UsageError("NEW_SESSION looks like a store; name another store with --to.")


_wait_option = click.option(
    "--wait",
    type=click.FloatRange(0),
    default=30.0,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for a session's writer to let go of it.",
)
_to_option = click.option(
    "--to", metavar="STORE", callback=_lasting, help="Write to this store, and only read the first."
)


@click.command()
@click.argument("store")
@click.argument("session")
@click.argument("new_session")
@click.option(
    "--at",
    "at_seq",
    type=click.IntRange(0, MAX_SEQ),
    metavar="SEQ",
    help="The last record to keep, as `show` numbers them. By default, all are kept.",
)
@_to_option
@json_option
@run_async
async def fork(
    store: str, session: str, new_session: str, at_seq: int | None, to: str | None, as_json: bool
) -> None:
    """Make a new session of another's records up to SEQ, to try another way from there.

    The original is never touched. An approval that had not been used by SEQ is asked again.
    """
    _refuse_a_store_as_id(new_session, to)
    session_id_text(new_session)
    async with open_store(store, session) as origin:
        native_backend(journals_of(origin))
        async with open_store(to or store, create=True) as destination:
            with _progress("Forking") as progress:
                result = await operations.fork_session(
                    origin,
                    session,
                    new_session,
                    at_seq=at_seq,
                    target=destination,
                    progress=progress,
                )
    if as_json:
        print_json(result)
        return
    say(f"forked {session} at seq {result.seq} as session {result.session_id}")
    for turn_id in result.paused_turns:
        say(f"paused  turn {turn_id}: resume it, or send another prompt")
    for gate_id in result.open_gates:
        say(f"open    gate {gate_id}")


@click.command()
@click.argument("source")
@click.argument("target", callback=_lasting)
@click.argument("sessions", nargs=-1, metavar="[SESSION]...")
@json_option
@run_async
async def copy(source: str, target: str, sessions: tuple[str, ...], as_json: bool) -> None:
    """Copy sessions to another store, keeping their seqs. By default, all of them.

    Every record is read back and compared. Run it again after a kill, or to add what the source
    has gained since.
    """

    def show(result: operations.CopyResult) -> None:
        if as_json:
            print_json(result)
        else:
            say(f"{result.outcome:<9}  {result.session_id}  {result.records:,} record(s) written")

    for session_id in sessions:
        session_id_text(session_id)
    async with open_store(source) as origin:
        native_backend(journals_of(origin))  # Refuse before the target is made.
        async with open_store(target, create=True) as destination:
            with _progress("Copying") as progress:
                report = await operations.copy_store(
                    origin, destination, only=sessions or None, on_session=show, progress=progress
                )
    if not as_json:
        say(f"{report.sessions:,} session(s) verified, {report.records:,} record(s) written")
    _report_failures(report.failed, "copied", as_json=as_json)


@click.command()
@click.argument("store")
@click.argument("session")
@click.argument("file", default="-")
@json_option
@run_async
async def export(store: str, session: str, file: str, as_json: bool) -> None:
    """Write a session to one JSON Lines file. By default, to standard output.

    The file holds every record and blob, PRIVATE PAYLOADS INCLUDED. Only its owner can read it.
    """
    if file == "-" and sys.stdout.isatty():
        raise click.UsageError("Name a FILE, or redirect standard output.")
    async with open_store(store, session) as harness:
        with _progress("Exporting") as progress:
            path = sys.stdout.buffer if file == "-" else file
            try:
                records = await operations.export_session(harness, session, path, progress=progress)
            except StoreError as error:
                if file == "-" and isinstance(error.__cause__, BrokenPipeError):
                    raise error.__cause__ from None  # As by `head`: nothing to report.
                raise
    if as_json:
        print_json({"session_id": session, "records": records}, err=file == "-")
    else:
        say(f"exported {records:,} record(s); the file holds private payloads", err=file == "-")


@click.command("import")
@click.argument("store", callback=_lasting)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option("--as", "new_id", metavar="SESSION", help="Another id than the one in the file.")
@click.option(
    "--session",
    "chosen",
    multiple=True,
    metavar="ID",
    help="Of a SQLiteSession database, only this session. May be repeated.",
)
@click.option("--table", metavar="NAME", help="That database's table, if not agent_messages.")
@json_option
@run_async
async def import_(
    store: str,
    file: str,
    new_id: str | None,
    chosen: tuple[str, ...],
    table: str | None,
    as_json: bool,
) -> None:
    """Make new sessions of a file, each whole or not at all.

    FILE is an export, an OpenAI Agents SQLiteSession database, or Pydantic AI's message JSON.
    '-' reads an export from standard input.
    """
    # What can be refused at once is refused before the store is made.
    if new_id is not None:
        session_id_text(new_id)
    is_file = file != "-" and await aiofiles.os.path.isfile(file)
    kind = await histories.kind_of(file) if is_file else "export"
    if (chosen or table) and kind != "sqlite":
        raise click.UsageError("--session and --table are for a SQLiteSession database")
    if kind != "export":
        imports = await histories.imports_of(kind, file, new_id, chosen, table)
        await _import_each(store, imports, as_json=as_json)
        return
    if is_file:
        async with open_store("memory:", create=True) as scratch:
            await check_header(scratch, file)
    async with open_store(store, create=True) as harness:
        with _progress("Importing") as progress:
            # Unbuffered, so that Ctrl-C need not wait for more input.
            path = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer) if file == "-" else file
            session_id = await operations.import_session(
                harness, path, session_id=new_id, progress=progress
            )
        await _report_import(harness, session_id, as_json=as_json)


async def _import_each(store: str, imports: dict[str, histories.Import], *, as_json: bool) -> None:
    failed: dict[str, HarnessError] = {}
    async with open_store(store, create=True) as harness:
        with progress_bar("Importing", len(imports)) as advance:
            for name, make_session in imports.items():
                try:
                    await _report_import(harness, await make_session(harness), as_json=as_json)
                except (InvalidExportError, SessionExistsError) as error:
                    failed[name] = error
                advance(1)
    _report_failures(failed, "imported", as_json=as_json)


async def _report_import(harness: Harness, session_id: str, *, as_json: bool) -> None:
    records = await harness.store.tip(session_id)
    if as_json:
        print_json({"session_id": session_id, "records": records})
    else:
        say(f"imported {records:,} record(s) as session {session_id}")


def _text_to_redact(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    if ctx.resilient_parsing:
        return None
    if text in (None, "-") and sys.stdin.isatty():
        text = str(click.prompt("Text to redact", hide_input=True, err=True))
    elif text in (None, "-"):
        data = sys.stdin.buffer.read(4 * MAX_TEXT_CHARS + 16)
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = data.decode("utf-16" if is_wide else "utf-8-sig").strip("\r\n")
        except UnicodeDecodeError:
            raise click.BadParameter("standard input is not UTF-8, or is too long.") from None
    try:
        check_text(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None
    return text


@click.command()
@click.argument("store", callback=_lasting)
@click.argument("session")
@click.argument("text", required=False, callback=_text_to_redact)
@_wait_option
@json_option
@run_async
async def redact(store: str, session: str, text: str, wait: float, as_json: bool) -> None:
    """Replace a text with [redacted] in all that is stored for a session, for good.

    Leave TEXT out to read it from standard input, which keeps it out of your shell's history.
    Exits with status 1 if the text is also part of an id, which has to stay.
    """
    async with open_store(store, session, write=True) as harness:
        with _progress("Redacting") as progress:
            report = await operations.redact_session(
                harness, session, text, wait=wait, progress=progress
            )
    if as_json:
        print_json(report)
    elif report.changed:
        say(f"redacted {len(report.changed):,} record(s) of session {session}")
    else:
        say(f"nothing to replace in session {session}")
    if report.kept:
        raise click.ClickException(
            f"{len(report.kept):,} record(s), from seq {report.kept[0]} on, keep the text as part "
            "of an id or of the format; only `harness-replay rm` removes those"
        )


@click.command()
@click.argument("store")
@click.argument("sessions", nargs=-1, metavar="SESSION...")
@click.option("--owner", help="In place of SESSION: all of this owner's, ending running turns.")
@json_option
@run_async
async def rm(store: str, sessions: tuple[str, ...], owner: str | None, as_json: bool) -> None:
    """Delete sessions and their blobs, for good. Their ids are never used again."""

    def show(session_id: str, outcome: str = "deleted") -> None:
        if as_json:
            print_json({"session_id": session_id, "outcome": outcome})
        else:
            say(f"{outcome.replace('_', ' ')}  {session_id}")

    if bool(sessions) == (owner is not None):
        raise click.UsageError("Name either a SESSION or an --owner.")
    for session_id in sessions:
        session_id_text(session_id)
    failed: dict[str, HarnessError] = {}
    async with open_store(store, write=True) as harness:
        if owner is not None:
            report = await operations.delete_sessions(harness, owner=owner, on_session=show)
            failed = report.failed
            if not as_json:
                say(f"deleted {len(report.deleted):,} session(s)")
        with progress_bar("Deleting", len(sessions)) as advance:
            for session_id in sessions:
                try:
                    deleted = await operations.delete_session(harness, session_id)
                except (LeaseHeldError, SessionNotFoundError) as error:
                    failed[session_id] = error
                else:
                    show(session_id, "deleted" if deleted else "already_deleted")
                advance(1)
    _report_failures(failed, "deleted", as_json=as_json)


@click.command()
@click.argument("store")
@click.option(
    "--older-than",
    required=True,
    metavar="AGE",
    callback=_age,
    help="The age of a session's newest event, such as 90m, 12h, 30d or 8w.",
)
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
@click.option("--unfinished", is_flag=True, help="Also sessions with an open turn or gate.")
@json_option
@run_async
async def prune(
    store: str, older_than: timedelta, dry_run: bool, unfinished: bool, as_json: bool
) -> None:
    """Delete old sessions and their blobs, for good. One that is in use is kept."""
    deleted = "would delete" if dry_run else "deleted"

    def show(result: operations.PruneResult) -> None:
        if as_json:
            print_json(result)
        else:
            reason = result.outcome.replace("_", " ")
            verdict = deleted if result.outcome == "deleted" else f"kept ({reason})"
            say(f"{verdict:<17}  {result.session_id}  {moment(result.last_activity)}")

    async with open_store(store, write=not dry_run) as harness:
        with _progress("Pruning") as progress:
            report = await operations.prune_sessions(
                harness,
                older_than=older_than,
                dry_run=dry_run,
                unfinished=unfinished,
                on_session=show,
                progress=progress,
            )
    if not as_json:
        say(f"{deleted} {report.deleted:,} session(s); {report.kept:,} old or damaged kept")


@click.command()
@click.argument("store")
@click.argument("session")
@click.argument("new_session", required=False)
@_to_option
@json_option
@run_async
async def salvage(
    store: str, session: str, new_session: str | None, to: str | None, as_json: bool
) -> None:
    """Write what is intact of a damaged session to a new one, and say what is missing.

    The original is never touched. NEW_SESSION is SESSION-salvaged by default.
    """
    _refuse_a_store_as_id(new_session, to)
    new_id = session_id_text(f"{session}-salvaged" if new_session is None else new_session)
    async with open_store(store, session) as origin:
        native_backend(journals_of(origin))
        async with open_store(to or store, create=True) as destination:
            with _progress("Salvaging") as progress:
                report = await operations.salvage_session(
                    origin, session, new_id, target=destination, progress=progress
                )
    if as_json:
        print_json(report)
        return
    say(f"wrote {report.records:,} intact record(s) to session {report.session_id}")
    for hole in report.missing:
        end = {None: " to the end", hole.first: ""}.get(hole.last, f" to {hole.last}")
        batch = "; the batch before it is incomplete" if hole.splits_batch else ""
        say(f"missing      seq {hole.first}{end}: {hole.reason}{batch}")
    if not report.missing:
        say("nothing is missing")
    for turn_id in report.doubtful_turns:
        say(f"doubtful     turn {turn_id}: check what its tools did before you retry it")
    for turn_id in report.closed_turns:
        say(f"interrupted  turn {turn_id}")
    for gate_id in report.closed_gates:
        say(f"abandoned    gate {gate_id}")

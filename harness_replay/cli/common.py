"""What every command needs: a store, output that a terminal cannot misread, and error reports.

A command looks like this, and leaves its errors to the group:

    @click.command()
    @click.argument("store")
    @json_option
    @run_async
    async def example(store: str, as_json: bool) -> None:
        async with open_store(store) as harness: ...
"""

import asyncio
import functools
import io
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NoReturn, ParamSpec, TypeVar

import click
import msgspec

from harness_replay._ids import session_id_text
from harness_replay._tasks import log
from harness_replay.errors import HarnessError, SessionDeletedError, SessionNotFoundError
from harness_replay.harness import Harness, connect, journals_of
from harness_replay.journal.encoding import to_json
from harness_replay.limits import MAX_SEQ

P = ParamSpec("P")
T = TypeVar("T")

# As a shell reports SIGPIPE, which Windows does not define.
_BROKEN_PIPE_STATUS = 141

# Controls, line separators, characters that reorder text, and what UTF-8 cannot hold.
_ACTIVE = r"\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_ACTIVE_IN_TEXT = re.compile(rf"[\x00-\x1f{_ACTIVE}]")
_ACTIVE_IN_JSON = re.compile(f"[{_ACTIVE}]")
# One slash too: a URL that was taken for a path comes back normalised.
_PASSWORD = re.compile(r"(://?[^:/\s]*:).*(?=@)|(password=)[^&\s]*", re.IGNORECASE)


def inert(text: object) -> str:
    """Text on one line, with escapes in place of whatever a terminal would act on."""
    return _ACTIVE_IN_TEXT.sub(lambda found: ascii(found[0])[1:-1], str(text))


def without_passwords(text: str) -> str:
    return _PASSWORD.sub(lambda found: f"{found[1] or found[2]}***", text)


def say(text: str, *, err: bool = False) -> None:
    """Print one line of inert text."""
    click.echo(inert(text), err=err)


def json_line(value: object) -> bytes:
    """One line of JSON, with its newline. A `msgspec.Raw` in the value goes in as it is."""
    line = to_json(value)
    if not line.isascii() or b"\x7f" in line:
        # JSON allows these only inside strings, where an escape means the same.
        line = _ACTIVE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", line.decode()).encode()
    return line + b"\n"


def print_json(value: object, *, err: bool = False) -> None:
    click.echo(json_line(value), nl=False, err=err)


def error_fields(error: BaseException) -> dict[str, object]:
    """An error as `--json` reports it."""
    message = error.format_message() if isinstance(error, click.ClickException) else str(error)
    return {
        "error": type(error).__name__,
        "seq": getattr(error, "seq", None),
        "message": without_passwords(message),
    }


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
loop_option = click.option(
    "--loop", metavar="ID", help="Only this loop's events, and the session-scoped ones."
)
SEQ = click.IntRange(0, MAX_SEQ)
by_option = click.option("--by", metavar="NAME", help="Who does this, for the journal.")


def json_object(_: click.Context, __: click.Parameter, text: str | None) -> dict[str, Any] | None:
    try:
        return None if text is None else msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise click.BadParameter(f"""{error}; give an object, as in '{{"amount": 25}}'""") from None


def run_async(command: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """Make a coroutine function a plain one that Ctrl-C cancels, as a click command needs."""

    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with asyncio.Runner() as runner:
            if hasattr(signal, "SIGCONT") and threading.current_thread() is threading.main_thread():
                # A loop with no signal handler sleeps through a Ctrl-C that lands on another
                # thread, or just before it waits. With any handler, every signal wakes it.
                # On Windows, which has no such handlers, the loop is always woken.
                runner.get_loop().add_signal_handler(signal.SIGCONT, lambda: None)
            return runner.run(command(*args, **kwargs))

    return run


@asynccontextmanager
async def open_store(
    target: str, session_id: str | None = None, *, write: bool = False, create: bool = False
) -> AsyncIterator[Harness]:
    """Open a store, keeping unknown event types. Only `create` makes one that is not there.

    A session that is named must exist, which is checked before anything can be written.
    """
    if not create:
        async with connect(target, unknown="keep", read_only=True) as harness:
            if session_id is not None:
                await require_session(harness, session_id)
            if not write:
                yield harness
                return
    async with connect(target, unknown="keep") as harness:
        yield harness


async def require_session(harness: Harness, session_id: str) -> None:
    """The library reads an unknown session as empty. At a prompt it is a typing mistake."""
    head = (await journals_of(harness).reader.heads([session_id_text(session_id)])).get(session_id)
    if head is None:
        raise SessionNotFoundError(
            f"the store has no session {session_id!r}; 'harness-replay ls' lists its sessions",
            session_id=session_id,
        )
    if head.deleted:
        raise SessionDeletedError.naming(session_id)


@contextmanager
def progress_bar(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A bar on standard error, if that is a terminal. Gives a function that advances it."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich.console import Console  # Imported late: most commands start without rich.
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    with bar:
        yield functools.partial(bar.advance, bar.add_task(inert(description), total=total))


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"{record.levelname.lower()}: {without_passwords(self.format(record))}", err=True)


class CommandGroup(click.Group):
    """Ends every failure with one line on standard error and a fitting exit status."""

    def invoke(self, ctx: click.Context) -> None:
        as_json = "--json" in ctx.args
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        warnings = _Warnings(logging.WARNING)
        log.addHandler(warnings)
        ctx.call_on_close(lambda: log.removeHandler(warnings))
        try:
            try:
                super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            _leave(ctx, _BROKEN_PIPE_STATUS)
        except KeyboardInterrupt:
            _leave(ctx, 128 + signal.SIGINT)
        except (HarnessError, ValueError, OSError, click.ClickException) as error:
            _report(error, as_json=as_json)
            _leave(ctx, error.exit_code if isinstance(error, click.ClickException) else 1)


def _report(error: Exception, *, as_json: bool) -> None:
    fields = error_fields(error)
    if as_json:
        print_json(fields, err=True)
    elif isinstance(error, click.UsageError) and error.ctx is not None:
        say(f"error: {fields['message']} See '{error.ctx.command_path} --help'.", err=True)
    else:
        say(f"error: {fields['message']}", err=True)


def _leave(ctx: click.Context, status: int) -> NoReturn:
    try:
        sys.stdout.flush()
    except OSError:
        # Or Python would try again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    ctx.exit(status)

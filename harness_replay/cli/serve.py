"""`serve`: the viewer, on loopback."""

import hmac
import os
import re
import secrets
import signal
import socket
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import click

from harness_replay.cli.common import open_store, run_async, say

DEFAULT_PORT = 8377
_CLOSE_SECONDS = 2


def _secret() -> bytes:
    """Made once for each user, and readable by nobody else."""
    folder = Path(click.get_app_dir("harness-replay"))
    path = folder / "viewer-secret"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as new:
            new.write(secrets.token_bytes(32))
            os.fsync(new.fileno())
            with suppress(FileExistsError):  # A link appears whole, and never replaces a rival's.
                os.link(new.name, path)
    if len(secret := path.read_bytes()) < 32:
        raise OSError(f"{path} is too short; delete it")
    return secret


def _lasting_token(store: str, port: int) -> str:
    """The same after a restart, so an open page goes on. Of no use for another store or port."""
    try:
        secret = _secret()
    except OSError as error:
        say(f"warning: the link will change at the next start, or pass --token ({error})", err=True)
        secret = secrets.token_bytes(32)
    place = os.path.abspath(store) if os.path.exists(store) else store
    return hmac.digest(secret, os.fsencode(f"{port} {place}"), "sha256")[:16].hex()


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port), backlog=2048)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise click.ClickException(f"cannot listen on port {port} ({cause}); try --port") from None


@click.command()
@click.argument("store")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=DEFAULT_PORT,
    show_default=True,
    help="0 picks a free one.",
)
@click.option(
    "--token",
    envvar="HARNESS_REPLAY_TOKEN",
    show_envvar=True,
    help="The link's token.  [default: derived from a secret in your configuration folder]",
)
@click.option("--read-only", is_flag=True, help="No answers, no interrupts and no recovery.")
@click.option(
    "--inspect",
    is_flag=True,
    help="Show internal records: requests, tools' arguments and results, and errors. "
    "Also offer to retry, fork and download.",
)
@click.option(
    "--origin",
    "origins",
    metavar="URL",
    multiple=True,
    help="Another address under which a browser reaches it, as through a tunnel.",
)
@run_async
async def serve(
    store: str,
    port: int,
    token: str | None,
    read_only: bool,
    inspect: bool,
    origins: tuple[str, ...],
) -> None:
    """Show the store's sessions in a browser, live, and answer their gates."""
    from harness_replay.web import loopback  # Imported late: it needs the extra.

    if token is not None and not re.fullmatch("[!-~]+", token):
        raise click.BadParameter("it must be ASCII, without spaces.", param_hint="--token")
    # uvicorn stops serving and then raises the signal again. Close the store too, if that is quick.
    if hasattr(signal, "alarm"):  # Windows ends a process without a signal.
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_CLOSE_SECONDS))
    async with open_store(store, write=not read_only) as harness:
        with _listen(port) as listener:
            port = listener.getsockname()[1]
            token = token or _lasting_token(store, port)
            link = f"http://127.0.0.1:{port}/?token={quote(token, safe='')}"
            await loopback.serve(harness, listener, token, origins, lambda: say(link), inspect)

"""Keeping passwords and records out of messages.

The driver's exceptions quote URLs and arguments, so they are described here and never chained.
"""

import re
from urllib.parse import parse_qsl, unquote, urlsplit

import asyncpg

from harness_replay.errors import StoreError

URL_ADVICE = (
    "write it as postgresql://user:password@host:port/database, "
    "and percent-encode any of @ / ? # [ ] & in the user and password"
)


def passwords_in(url: str) -> list[str]:
    """Refuses a URL in which part of a password could be taken for a host or a database."""
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = None
    if (
        parts is None
        or parts.scheme not in ("postgres", "postgresql")
        or "#" in url
        or parts.netloc.count("@") > 1
        or "@" in parts.path
        or ("@" in parts.query and parts.netloc and not parts.path)
        or "password=" in parts.netloc.rpartition("@")[2] + parts.path
    ):
        raise StoreError(f"the PostgreSQL URL is malformed; {URL_ADVICE}")
    found = [value for name, value in parse_qsl(parts.query) if "password" in name.lower()]
    if parts.password:
        found += [parts.password, unquote(parts.password)]
    return sorted(found, key=len, reverse=True)


def describe(error: BaseException, passwords: list[str]) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, (ValueError, OverflowError)):
        return f"the URL or an argument is not valid: {type(error).__name__}; {URL_ADVICE}"
    if isinstance(error, asyncpg.DataError):
        return f"a value was refused: {type(error).__name__}"
    # The server's DETAIL line, which str() would add, can quote a row.
    text = str(error.args[0] if isinstance(error, asyncpg.PostgresError) else error)
    for password in passwords:
        text = text.replace(password, "***")
    return re.sub(r"(?i)(password=).*", r"\1***", text) or type(error).__name__

"""Reading a PostgreSQL URL as hosts and ORMs hand it out.

asyncpg sends every parameter that it does not know to the server, which refuses it. So those
meant for other clients are translated here, or dropped, or refused if dropping would be unsafe.
No message quotes a value: it may be part of a password.
"""

import dataclasses
import math
import os
import re
from urllib.parse import unquote_plus

from harness_replay.backends.postgres.redaction import passwords_in
from harness_replay.backends.postgres.tls import Tls, take_tls
from harness_replay.errors import StoreError

_SCHEME = re.compile(r"\Apostgres(ql)?(\+\w+)?://", re.IGNORECASE)
_PARTS = re.compile(r"(postgresql://(?:[^/?@]*@)?)([^/?]*)([^?]*)\??(.*)", re.DOTALL)

# They tune another client's pool, caches or sockets, or only label the URL.
_IGNORED = re.compile(
    r"""supa | workaround                                                      # Supabase
    | pool_timeout | socket_timeout | max_(idle_)?connection_lifetime          # Prisma
    | (prepared_)?statement_cache_size | async_fallback | command_timeout      # SQLAlchemy
    | pool | reconnect | encoding | prepared_statements                        # Rails
    | pool_(min|max|health)_\w+ | default_query_exec_mode                      # pgx
    | charset | serverVersion                                                  # Doctrine
    | min_size | max_size                                                      # databases
    | uselibpqcompat                                                           # node-postgres
    | keepalives(_\w+)? | load_balance_hosts | fallback_application_name       # libpq
    """,
    re.VERBOSE,
)
_TRUE = ("true", "1", "yes", "on")
_FALSE = ("false", "0", "no", "off")


@dataclasses.dataclass(frozen=True, repr=False)
class Address:
    """What a URL asks for. It has no repr, because it holds passwords."""

    # For asyncpg: one for each host, in the order given.
    urls: list[str]
    passwords: list[str]
    tls: Tls
    # False where the hosts come from the environment or a service file.
    names_hosts: bool
    wants_standby: bool
    behind_pooler: bool
    connect_seconds: float | None
    max_connections: int | None


def read_address(url: str) -> Address:
    """Raises StoreError for a URL that is malformed or asks for what cannot be done.

    It may read certificates from disk, so call it in a thread.
    """
    url = _SCHEME.sub("postgresql://", url)
    passwords = passwords_in(url)
    parts = _PARTS.fullmatch(url)
    if parts is None:
        raise StoreError("the PostgreSQL URL is malformed; begin it with postgresql://")
    front, hosts, path, query = parts.groups()
    fields = [field.partition("=") for field in query.split("&") if field]
    # Values stay encoded as they were written.
    options = {name: value for name, _, value in fields if not _IGNORED.fullmatch(name)}
    if any(not equals for _, equals, _ in fields):
        raise StoreError(
            "the PostgreSQL URL is malformed; write each parameter as name=value, and "
            "percent-encode any & in a password"
        )
    # SQLAlchemy names several hosts by repeating the parameter.
    for repeated in {"host", "port"} & options.keys():
        options[repeated] = ",".join(value for name, _, value in fields if name == repeated)

    tls = take_tls(options)
    behind_pooler = _take_flag(options, "pgbouncer")
    seconds = [_take_number(options, name) for name in ("connect_timeout", "timeout")]
    max_connections = _take_number(options, "connection_limit")
    wanted = options.get("target_session_attrs") or os.environ.get("PGTARGETSESSIONATTRS")
    wants_standby = wanted in ("standby", "prefer-standby", "read-only")
    each_host = [(hosts, options)] if wants_standby else _split_hosts(hosts, options)
    return Address(
        urls=[f"{front}{host}{path}?{_query(own)}" for host, own in each_host],
        passwords=passwords,
        tls=tls,
        names_hosts=bool(hosts or options.get("host")),
        wants_standby=wants_standby,
        behind_pooler=behind_pooler,
        connect_seconds=seconds[0] or seconds[1],
        max_connections=None if max_connections is None else math.ceil(max_connections),
    )


def _query(options: dict[str, str]) -> str:
    return "&".join(f"{name}={value}" for name, value in options.items())


def _split_hosts(hosts: str, options: dict[str, str]) -> list[tuple[str, dict[str, str]]]:
    """asyncpg gives all hosts one time limit, so a silent one would hide those after it."""
    if hosts or not options.get("host"):
        return [(host, options) for host in hosts.split(",")]
    names, ports = (re.split("(?i),|%2C", options.get(key, "")) for key in ("host", "port"))
    if len(ports) not in (1, len(names)):
        raise StoreError("the PostgreSQL URL must give one port, or one for each host")
    return [
        ("", {**options, "host": name, "port": ports[index % len(ports)]})
        for index, name in enumerate(names)
    ]


def _take_flag(options: dict[str, str], name: str) -> bool:
    value = options.pop(name, "false").lower()
    if value not in _TRUE + _FALSE:
        raise StoreError(f"{name} in the PostgreSQL URL must be true or false")
    return value in _TRUE


def _take_number(options: dict[str, str], name: str) -> float | None:
    """None if it is absent, or is zero or less, by which clients mean no limit of their own."""
    value = unquote_plus(options.pop(name, "")).strip() or "0"
    if not re.fullmatch(r"-?[0-9]{1,9}(\.[0-9]{1,9})?", value):
        raise StoreError(f"{name} in the PostgreSQL URL must be a number of at most nine digits")
    return float(value) if float(value) > 0 else None

"""The security settings of a URL. Each is honoured, made stricter or refused; none is dropped."""

import os
import re
import ssl
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote_plus

from harness_replay._tasks import log
from harness_replay.errors import StoreError

# From the weakest to the strictest.
_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_LIBPQ_MODES = {mode: mode for mode in _MODES} | {"no-verify": "require"}
# How other clients spell a mode. An empty one asks for nothing.
_SPELLINGS = {
    "sslmode": _LIBPQ_MODES | {"verify_ca": "verify-ca", "verify_full": "verify-full"},
    "ssl": _LIBPQ_MODES | {"true": "require", "1": "require", "false": "disable", "0": "disable"},
    "requiressl": {"1": "require", "0": ""},
    "sslaccept": {"strict": "verify-full", "accept_invalid_certs": ""},
}

_VERIFY = (
    "sslmode=verify-full&sslrootcert=system (or sslrootcert=FILE, if the server's certificate "
    "is from a private authority)"
)
_PROVE_THE_SERVER = f"replace it with {_VERIFY}, which also keeps out a false server"
# What asyncpg cannot do: the values that do not insist on it, and what to write instead.
_UNSUPPORTED = {
    "channel_binding": (("prefer", "disable"), _PROVE_THE_SERVER),
    "gssencmode": (("prefer", "disable"), f"encrypt with {_VERIFY} instead"),
    "require_auth": ((), _PROVE_THE_SERVER),
    "requirepeer": ((), "remove it, and keep the socket in a directory that only the server owns"),
    "sslcertmode": (("allow",), "remove it, and name a certificate with sslcert=FILE&sslkey=FILE"),
    "sslcompression": (("0", "1"), "remove it"),
    "sslcrldir": ((), "join the revocation lists into one file, and write sslcrl=FILE"),
    "sslidentity": ((), "convert the file to PEM, and write sslcert=FILE&sslkey=FILE"),
    "sslsni": (("1",), "remove it, if the host's name may be sent unencrypted"),
}
_FILES = ("sslrootcert", "sslcrl", "sslcert", "sslkey")
_VERSIONS = ("ssl_min_protocol_version", "ssl_max_protocol_version")
_PASSED_ON = (*_FILES, *_VERSIONS, "sslpassword", "sslnegotiation", "ssl_renegotiation_limit")


class Tls(NamedTuple):
    # Set where asyncpg cannot make the context from the URL.
    context: ssl.SSLContext | None
    # The certificates, keys and revocation lists, by the parameter that names each.
    files: dict[str, str]


class CertificateFileError(OSError):
    """The ssl module does not say which file it could not open."""


def take_tls(options: dict[str, str]) -> Tls:
    """Leave in a URL's parameters only the security settings that asyncpg reads."""
    _refuse_unsupported(options)
    vague = options.get("ssl", "").lower() in ("true", "1")
    strict = options.get("sslaccept", "").lower() == "strict"
    mode = _take_mode(options)
    for name in options:
        # The server would refuse it too, but only after the password had been sent.
        if re.fullmatch(r"(?i)(ssl|tls)\w{0,30}", name) and name not in _PASSED_ON:
            raise StoreError(f"{name} in the PostgreSQL URL is unknown; for TLS, write {_VERIFY}")
    files = {name: path for name in _FILES if (path := _setting(options, name))}
    if files.get("sslrootcert") == "system" or (strict and "sslrootcert" not in files):
        if mode == "disable":
            raise StoreError(
                "the PostgreSQL URL turns TLS off, yet sslrootcert=system asks for the server's "
                "certificate to be checked; write sslmode=verify-full"
            )
        files.pop("sslrootcert", None)
        return Tls(_system_context(options, files), files)
    if vague and mode == "require" and "sslrootcert" not in files:
        log.warning(
            "ssl=true in a PostgreSQL URL encrypts without checking the server's certificate, as "
            "in psql; write sslmode=require to accept that, or %s",
            _VERIFY,
        )
    if mode:
        options["sslmode"] = mode
    return Tls(None, files)


def unreadable_file(files: dict[str, str]) -> CertificateFileError | None:
    for name, path in files.items():
        if os.path.isdir(path) or not os.access(path, os.R_OK):
            return CertificateFileError(
                f"the certificate or key file that {name} names cannot be read; check its path "
                "and its permissions"
            )
    return None


def tls_problem(error: BaseException) -> str | None:
    """The cause and the next step, if the driver's error is about TLS."""
    if isinstance(error, CertificateFileError):
        return str(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"the server's certificate was refused: {error.verify_message}; connect by a name "
            "that is on the certificate, and give its authority's as sslrootcert=FILE"
        )
    if isinstance(error, ssl.SSLError):
        return (
            f"TLS failed: {error.reason or 'a file is not valid PEM'}; check the certificate and "
            "key files that the URL names, sslpassword, and the TLS versions that it allows"
        )
    if isinstance(error, ConnectionError) and "rejected SSL upgrade" in str(error):
        return "the URL requires TLS, which the server does not offer; turn SSL on at the server"
    if isinstance(error, ValueError) and str(error).startswith("root certificate file"):
        return (
            "there is no root certificate to check the server's against; add sslrootcert=system "
            "to the URL, or sslrootcert=FILE for a private authority"
        )
    return None


def _variable(name: str) -> str:
    """The environment variable that libpq reads for a parameter."""
    return "PG" + name.replace("_", "").upper()


def _setting(options: dict[str, str], name: str) -> str:
    return unquote_plus(options.get(name, "")) or os.environ.get(_variable(name), "")


def _refuse_unsupported(options: dict[str, str]) -> None:
    for name, (harmless, advice) in _UNSUPPORTED.items():
        value, in_url = _setting(options, name), options.pop(name, "")
        if not value or value in harmless:
            continue
        problem = "cannot be honoured by asyncpg, the PostgreSQL driver"
        if in_url:
            raise StoreError(f"{name} in the URL {problem}; {advice}")
        # It may be meant for the other programs of that environment.
        log.warning("%s %s, and has no effect here; %s", _variable(name), problem, advice)


def _take_mode(options: dict[str, str]) -> str:
    """The strictest mode that any parameter asks for, or "" if none does."""
    modes = []
    for name, spellings in _SPELLINGS.items():
        if value := options.pop(name, "").lower():
            if value not in spellings:
                raise StoreError(
                    f"{name} in the PostgreSQL URL must be one of {', '.join(spellings)}"
                )
            modes.append(spellings[value])
    return max(filter(None, modes), key=_MODES.index, default="")


def _system_context(options: dict[str, str], files: dict[str, str]) -> ssl.SSLContext:
    """Always checks the host's name: anybody can get some certificate from a public authority."""
    home = Path(os.path.expanduser("~/.postgresql"))
    usual = {"sslcrl": "root.crl", "sslcert": "postgresql.crt", "sslkey": "postgresql.key"}
    files = {name: str(home / f) for name, f in usual.items() if os.path.exists(home / f)} | files
    context = ssl.create_default_context()
    context.set_alpn_protocols(["postgresql"])
    try:
        if "sslcrl" in files:
            context.load_verify_locations(files["sslcrl"])
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
        if "sslcert" in files:
            password = _setting(options, "sslpassword")
            context.load_cert_chain(files["sslcert"], files.get("sslkey"), lambda: password)
    except OSError as error:
        problem = tls_problem(unreadable_file(files) or error) or type(error).__name__
        raise StoreError(f"cannot connect to PostgreSQL ({problem})") from None
    for name, attribute in zip(_VERSIONS, ("minimum_version", "maximum_version"), strict=True):
        if version := _setting(options, name).replace(".", "_"):
            if version not in ssl.TLSVersion.__members__:
                raise StoreError(f"{name} in the PostgreSQL URL must be TLSv1.2 or TLSv1.3")
            setattr(context, attribute, ssl.TLSVersion[version])
    return context

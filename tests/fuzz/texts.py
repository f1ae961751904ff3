"""Parsers of one text each."""

import contextlib
import re
import ssl
from unittest import mock

import msgspec

import harness_replay as hr
from harness_replay.backends.postgres.address import read_address
from harness_replay.backends.postgres.schema import DEFAULT_SCHEMA, split_schema
from harness_replay.web.viewer.markdown import tree_of
from tests.fuzz.targets import Target

_TAG = re.compile(
    "p|h[1-6r]|[uo]l|li|blockquote|pre|code|span|t(able|head|body|[rhd])|em|strong|s|a|abbr"
)
_MARKDOWN = [
    "# Title\n\nSome *em*, **strong**, ~~gone~~ and `code`.  \nMore &amp; <b>raw</b>\n\n---\n",
    "3. one\n   - two\n     > three\n\n| a | b |\n|:--|--:|\n| 1 | 2 |\n",
    '[a](https://example.com "t") ![b](x.png) <mailto:a@example.com> [c][d]\n\n[d]: other:1\n',
    "```python\n@d\ndef f(x):\n    return 'a' + 1  # c\n```\n\n    indented\n",
    '~~~json\n{"a": [1, null]}\n~~~\n```diff\n+a\n-b\n```\n```html\n<a b="c">\n```\n',
]


class Markdown(Target):
    async def setup(self):
        return [b"\0" + text.encode() for text in _MARKDOWN]

    async def read(self, options, data):
        tree = tree_of.__wrapped__(data.decode(errors="replace"))
        msgspec.json.encode(tree)
        self._check(tree, depth=0)
        self.outcomes["read whole" if data.isascii() else "read with other bytes"] += 1

    def _check(self, nodes, depth):
        assert depth < 50
        for tag, attribute, *children in (node for node in nodes if not isinstance(node, str)):
            assert _TAG.fullmatch(tag)
            assert tag != "a" or attribute.lower().startswith(("http://", "https://", "mailto:"))
            self._check(children, depth + 1)


_PASSWORD = "s3-cret"
_URLS = [
    f"postgres://ada:{_PASSWORD}@one.invalid:5432,two.invalid/shop?sslmode=require&schema=chat",
    f"postgresql+asyncpg:///shop?host=a&host=b&port=1&port=2&password={_PASSWORD}&ssl=true",
    "postgresql://[::1]:1/shop?pgbouncer=true&connection_limit=5&connect_timeout=1.5&pool=5",
    "postgresql://h/shop?sslrootcert=system&ssl_min_protocol_version=TLSv1.2&sslkey=k&sslsni=1",
    "postgresql://h/shop?sslaccept=strict&ssl_max_protocol_version=TLSv1.3&sslpassword=x",
    "postgresql://a,b/shop?target_session_attrs=standby&sslcert=c&sslcrl=r&channel_binding=prefer",
]
_FILE_NAME = re.compile(r"ssl(?:cert|key|crl|rootcert)=(?!system(?:&|\Z))")


class Address(Target):
    """A PostgreSQL URL is only read. Nothing connects, and no file that it names exists."""

    async def setup(self):
        return [b"\0" + url.encode() for url in _URLS]

    async def read(self, options, data):
        # Python reads a command line and the environment in this way.
        url = data.decode(errors="surrogateescape")
        url = _FILE_NAME.sub(lambda name: f"{name[0]}{self.directory}/absent/", url)
        with contextlib.suppress(ValueError):  # As documented, for two schemas that differ.
            url, _ = split_schema(url, DEFAULT_SCHEMA)
        try:
            # Loading the system's authorities would take most of the time.
            with mock.patch("ssl.create_default_context", _context_with_no_authorities):
                address = read_address(url)
        except hr.StoreError as error:
            assert _PASSWORD not in str(error)
            self.outcomes["StoreError"] += 1
        else:
            assert address.urls and all(url.startswith("postgresql://") for url in address.urls)
            self.outcomes["read whole"] += 1


def _context_with_no_authorities():
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

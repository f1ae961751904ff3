"""Keeping keys and authorization headers out of recorded requests and errors."""

import re

HIDDEN = "[hidden]"

_NAMES = (
    rb"(?:proxy-)?authorization(?:_token)?|[\w-]*(?:api|subscription)[-_]?key|(?:set-)?cookie"
    rb"|(?:auth|access|session|bearer|azure_ad)_token|[\w-]*secret(?:_access)?(?:_key)?"
)
_HINTS = (b'key":"', b'authorization":"', b'_token":"', b'cookie":"', b'secret":"')
_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
# A quote inside a string is escaped, so these can match only the members of an object.
_CREDENTIAL = re.compile(rb'([{,]"(?:%b)":)%b' % (_NAMES, _STRING), re.IGNORECASE)
_FLAT_OBJECT = rb'\{(?:%b|[^"{}])*+\}' % _STRING
_PAIRS = rb"\[(?:\[%b,%b\],?)*+\]" % (_STRING, _STRING)
_HEADERS = re.compile(
    rb'[{,]"(?:\w*headers|(?:extra|default)_query)":(?:%b|%b)' % (_FLAT_OBJECT, _PAIRS),
    re.IGNORECASE,
)
# Gateways name their headers as they like.
_SECRET_HEADER = re.compile(
    rb'([{,\[]"[\w-]*(?:auth|key|token|secret|cookie|password|credential|signature)[\w-]*"[:,])%b'
    % _STRING,
    re.IGNORECASE,
)
_HIDE = rb'\1"%b"' % HIDDEN.encode()
_KEY_IN_TEXT = re.compile(r"(?<=Bearer )[\w.~+/=-]{8,}|\bsk-[\w-]{20,}|\bAIza[\w-]{35}")


def without_credentials(body: bytes) -> bytes:
    """Compact JSON, with "[hidden]" for the text of each member that is named as a credential."""
    lowered = body.lower()  # Looking for these is far quicker than the patterns are.
    if any(hint in lowered for hint in _HINTS):
        body = _CREDENTIAL.sub(_HIDE, body)
    if b'headers":' in lowered or b'_query":' in lowered:
        body = _HEADERS.sub(lambda headers: _SECRET_HEADER.sub(_HIDE, headers[0]), body)
    return body


def without_keys(text: str) -> str:
    """An HTTP client's error may quote the header that it could not send, or the refused key."""
    return _KEY_IN_TEXT.sub(HIDDEN, text)

"""Sessions over HTTP: an ASGI app, and its event stream as a response. Needs the extra `web`."""

from harness_replay.errors import MissingExtraError

try:
    import starlette  # noqa: F401
except ImportError as error:
    raise MissingExtraError.naming("web") from error

from harness_replay.web.access import Action
from harness_replay.web.app import App, create_app
from harness_replay.web.browser_tools import run_in_browser
from harness_replay.web.limits import WebLimits
from harness_replay.web.streams import EventStreamResponse

__all__ = ["Action", "App", "EventStreamResponse", "WebLimits", "create_app", "run_in_browser"]

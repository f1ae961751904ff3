import os

from tests.support.preloaded import NO_TELEMETRY

# Set on import, so that the processes which these tests start have them too.
os.environ.update(NO_TELEMETRY)

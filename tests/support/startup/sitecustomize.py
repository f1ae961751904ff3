"""Every Python process that a test starts runs this first: conftest.py puts it on PYTHONPATH."""

import gc

# Most of them do little but import, and collections would take up to a third of that time.
gc.set_threshold(50_000)

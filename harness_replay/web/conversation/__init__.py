"""A session as a chat shows it. `web/chat` and `web/ag_ui` each encode this in one protocol.

A page of stored messages and a live stream come from the same fold, in `exchanges.py`. A stream
only sends the difference between that fold and what its client holds.
"""

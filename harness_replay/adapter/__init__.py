"""Streams that repair their own gaps, and the adapter that a user interface holds."""

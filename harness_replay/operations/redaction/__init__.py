"""Replacing a text in all that is stored for a session."""

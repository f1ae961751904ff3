"""Fuzzing of the parsers that we wrote. See docs/guarantees.md."""

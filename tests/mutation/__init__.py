"""Mutation testing of the state machine, keyed work and the worker. See docs/guarantees.md."""

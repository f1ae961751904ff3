"""The controller of a session: turns, gates, tools and recovery."""

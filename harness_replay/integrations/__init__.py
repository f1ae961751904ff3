"""Journals for agent frameworks. Each subpackage needs the extra of its name."""

"""The index of a directory or of a store in memory, kept in SQLite."""

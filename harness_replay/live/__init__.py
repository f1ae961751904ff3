"""The hub, drafts of open steps, and following a session that others write."""

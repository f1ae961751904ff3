"""Paging for backends that can only list everything."""

import heapq
from collections.abc import Mapping


def page_of_ids(
    written_at: Mapping[str, int], *, after: str | None, limit: int, recent: bool
) -> list[str]:
    """`written_at` matters only with `recent`. There, a vanished `after` starts from the top."""
    keys = [(-time if recent else 0, session_id) for session_id, time in written_at.items()]
    if after is not None and (not recent or after in written_at):
        start = (-written_at[after] if recent else 0, after)
        keys = [key for key in keys if key > start]
    return [session_id for _, session_id in heapq.nsmallest(limit, keys)]

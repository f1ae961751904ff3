"""Storing a list of texts as its difference from the one before, so that storage stays linear."""

# New text, or the range [start, stop) of the list before.
ListDiff = list[str | tuple[int, int]]


def diff_lists(old: list[str], new: list[str]) -> ListDiff:
    """The new list as its own texts, and as ranges of the old list. `apply_diff` rebuilds it."""
    places = {text: place for place, text in reversed(list(enumerate(old)))}
    pieces: ListDiff = []
    for text in new:
        last = pieces[-1] if pieces else None
        if isinstance(last, tuple) and last[1] < len(old) and old[last[1]] == text:
            pieces[-1] = (last[0], last[1] + 1)
        elif (place := places.get(text)) is not None:
            pieces.append((place, place + 1))
        else:
            pieces.append(text)
    return pieces


def apply_diff(texts: list[str], pieces: ListDiff) -> None:
    """Turn the old list into the new one. An append costs only what it adds."""
    kept, added = 0, []
    for piece in pieces:
        if isinstance(piece, str):
            added.append(piece)
        elif not 0 <= piece[0] < piece[1] <= len(texts):
            raise ValueError("it refers to text that no earlier note holds")
        elif piece[0] == kept and not added:
            kept = piece[1]
        else:
            added += texts[piece[0] : piece[1]]
    texts[kept:] = added

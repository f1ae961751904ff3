"""Where readers have met damage, so that listings, which read no old records, can show it.

A note needs no stamp: it only says where to look, and a listing reads that record again. Blocking.
"""

import contextlib

from harness_replay.backends.files import cache, disk
from harness_replay.backends.files.layout import SessionFiles

_MAX_SEQS_PER_SESSION = 16


class DamageNotes:
    """They are kept under cache/, or in memory if the store is read-only or cannot take them."""

    def __init__(self) -> None:
        self._unsaved: dict[str, tuple[int, ...]] = {}

    def seqs(self, files: SessionFiles) -> tuple[int, ...]:
        saved = cache.load(files.damage_note, tuple[int, ...]) or ()
        return tuple(sorted({*saved, *self._unsaved.get(files.session_id, ())}))

    def set(self, files: SessionFiles, seq: int, damaged: bool, save: bool) -> None:
        with contextlib.suppress(OSError):
            known = self.seqs(files)
            wanted = {*known, seq} if damaged else {*known} - {seq}
            seqs = tuple(sorted(wanted)[:_MAX_SEQS_PER_SESSION])
            is_saved = seqs == known and files.session_id not in self._unsaved
            if is_saved or not disk.exists(files.journal):
                return
            self._unsaved[files.session_id] = seqs
            if not save:
                return
            if not seqs:
                disk.remove(files.damage_note)
            if not seqs or cache.store(files.layout, files.damage_note, seqs):
                self._unsaved.pop(files.session_id, None)

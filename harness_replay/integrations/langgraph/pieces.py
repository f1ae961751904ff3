"""Values that share their equal parts, so that a checkpoint costs only what is new in it.

A large part is stored once as a numbered piece, and `{"at": n}` stands for it. A long container is
cut into pieces too: `{"all": n}` stands for the parts in piece n. The cuts depend on the content,
so an insertion or a removal changes only the pieces around it.
"""

import hashlib
import zlib
from typing import Any

import msgspec

from harness_replay.integrations.langgraph import values

_INLINE_BYTES = 40
_MEAN_RUN = 8
_LONG = 24
_KEPT_BYTES = 4096

_encode, _decode = msgspec.json.encode, msgspec.json.decode


class Pieces:
    def __init__(self) -> None:
        # As JSON, which takes a fraction of the memory and none of the collector's time.
        self._trees: list[bytes] = []
        self._numbers: dict[bytes, int] = {}
        # By the digest of a packed value. It spares going through what has not changed.
        self._seen: dict[bytes, Any] = {}
        self._packed: dict[int, bytes] = {}

    def __len__(self) -> int:
        return len(self._trees)

    def since(self, first: int) -> list[Any]:
        return [_decode(tree) for tree in self._trees[first:]]

    def extend(self, first: int, trees: list[Any]) -> None:
        if first != len(self._trees):
            raise ValueError("it builds on notes that the session does not hold")
        for tree in map(_encode, trees):
            self._numbers[tree] = len(self._trees)
            self._trees.append(tree)

    def store(self, kind: str, data: bytes) -> Any:
        """The tree for what a serializer gave. New pieces are added."""
        if kind != values.MSGPACK:
            return self._piece(values.opaque(kind, data))
        return self._tree(data)

    def fetch(self, tree: Any) -> tuple[str, bytes]:
        return values.typed(self._followed(tree)) or (values.MSGPACK, self._pack(tree))

    def _tree(self, data: bytes) -> Any:
        digest = _digest(data)
        if digest not in self._seen:
            if (parts := values.split(data)) is None:
                tree = values.scalar(data)
            else:
                trees = [self._tree(part) for part in parts[1]]
                tree = values.container(parts[0], self._shortened(trees))
            self._seen[digest] = self._piece(tree)
        return self._seen[digest]

    def _shortened(self, trees: list[Any]) -> list[Any]:
        while len(trees) > _LONG:
            runs: list[list[Any]] = [[]]
            for tree in trees:
                if len(run := runs[-1]) >= _LONG or (len(run) > 1 and _ends_a_run(run[-1])):
                    runs.append([])
                runs[-1].append(tree)
            trees = [{"all": self._number(run)} for run in runs]
        return trees

    def _piece(self, tree: Any) -> Any:
        is_small = len(_encode(tree)) <= _INLINE_BYTES
        return tree if is_small else {"at": self._number(tree)}

    def _number(self, tree: Any) -> int:
        if (text := _encode(tree)) not in self._numbers:
            self.extend(len(self._trees), [tree])
        return self._numbers[text]

    def _at(self, number: int) -> Any:
        return _decode(self._trees[number])

    def _followed(self, tree: Any) -> Any:
        return self._at(tree["at"]) if isinstance(tree, dict) and "at" in tree else tree

    def _pack(self, tree: Any) -> bytes:
        if not (isinstance(tree, dict) and "at" in tree):
            return self._join(tree)
        if (data := self._packed.get(tree["at"])) is None:
            data = self._join(self._at(tree["at"]))
            self._seen[_digest(data)] = tree
            if len(data) <= _KEPT_BYTES:
                self._packed[tree["at"]] = data
        return data

    def _join(self, found: Any) -> bytes:
        if isinstance(found, list):
            return values.join("list", self._parts(found))
        if isinstance(found, dict) and (kind := next(iter(found))) in ("map", "ext"):
            return values.join(kind, self._parts(found[kind]))
        return values.pack(found)

    def _parts(self, trees: list[Any]) -> list[bytes]:
        parts = []
        for tree in trees:
            if isinstance(tree, dict) and "all" in tree:
                parts += self._parts(self._at(tree["all"]))
            else:
                parts.append(self._pack(tree))
        return parts


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def _ends_a_run(tree: Any) -> bool:
    return zlib.crc32(_encode(tree)) % _MEAN_RUN == 0

"""Sorted keys that each have a count, for finding a place in a long line."""

from bisect import bisect_left
from dataclasses import dataclass

Key = tuple[int, int, int]

_CHUNK_KEYS = 512


@dataclass(slots=True)
class _Chunk:
    keys: list[Key]
    counts: list[int]


class CountedKeys:
    """They are kept in chunks, so that no call moves or adds up more than a few hundred."""

    __slots__ = ("_chunks", "_totals", "total")

    def __init__(self) -> None:
        self.total = 0
        self._chunks: list[_Chunk] = []
        self._totals: list[int] = []

    @property
    def first(self) -> Key:
        return self._chunks[0].keys[0]

    @property
    def last(self) -> Key:
        return self._chunks[-1].keys[-1]

    def put(self, key: Key, count: int) -> None:
        """Add a key, or change its count. A count of 0 removes it."""
        if not self._chunks:
            self._chunks, self._totals = [_Chunk([], [])], [0]
        place, index = self._find(key)
        chunk = self._chunks[place]
        if index == len(chunk.keys) or chunk.keys[index] != key:
            chunk.keys.insert(index, key)
            chunk.counts.insert(index, 0)
        change, chunk.counts[index] = count - chunk.counts[index], count
        if not count:
            del chunk.keys[index], chunk.counts[index]
        self._totals[place] += change
        self.total += change
        if not chunk.keys:
            del self._chunks[place], self._totals[place]
        elif len(chunk.keys) > _CHUNK_KEYS:
            parts = slice(_CHUNK_KEYS // 2), slice(_CHUNK_KEYS // 2, None)
            halves = [_Chunk(chunk.keys[part], chunk.counts[part]) for part in parts]
            self._chunks[place : place + 1] = halves
            self._totals[place : place + 1] = [sum(half.counts) for half in halves]

    def before(self, key: Key) -> int:
        """The sum of the counts of all lower keys."""
        place, index = self._find(key)
        return sum(self._totals[:place]) + sum(self._chunks[place].counts[:index])

    def first_from(self, key: Key) -> Key:
        """The lowest key that is not below this one. There must be one."""
        place, index = self._find(key)
        return self._chunks[place].keys[index]

    def _find(self, key: Key) -> tuple[int, int]:
        """The chunk in which the key belongs, and its index there."""
        place = bisect_left(self._chunks, key, hi=len(self._chunks) - 1, key=_last_key)
        return place, bisect_left(self._chunks[place].keys, key)


def _last_key(chunk: _Chunk) -> Key:
    return chunk.keys[-1]

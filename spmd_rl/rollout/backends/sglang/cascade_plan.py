"""Divides a decode batch's attention into pieces of about equal work, for the kernels of cascade.py.

A piece is a range of the KV cache with the requests that read it. Requests with a common prefix read that together.
"""

from collections import defaultdict
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

_SHORTEST_PIECE = 64  # in tokens, but for the last of a span
_LONGEST_PIECE = 1024


class Plan(NamedTuple):
    """A part is what one piece adds to one request's result. Rows are the requests' places in the batch."""

    pieces: Any  # (piece, 5): its first part, its number of parts, the row of the first, and its range of tokens
    rows: Any  # by part
    parts: Any  # sorted by row
    bounds: Any  # of each row's stretch of `parts`


class Span(NamedTuple):
    start: int
    end: int
    rows: list[int]


class Planner(NamedTuple):
    rows_per_piece: int
    wanted_pieces: int  # as many as keep the GPU busy

    def empty_plan(self, batch: int) -> Plan:
        """Has room for the plan of any batch of at most that size."""
        pieces, parts = self.room(batch)
        return Plan(*(np.zeros(shape, np.int32) for shape in ((pieces, 5), parts, parts, batch + 1)))

    def room(self, batch: int) -> tuple[int, int]:
        """The most pieces and parts. A CUDA graph needs these before it sees a batch."""
        return 2 * batch + self.wanted_pieces, 8 * batch + self.wanted_pieces * self.rows_per_piece

    def plan(self, nodes: list[Any], lengths: list[int]) -> Plan:
        """`nodes` has the node of SGLang's radix tree at which each request's prefix ends, or None."""
        most_pieces, most_parts = self.room(len(nodes))
        coarseness = 1
        while True:
            plan = self._divide(_spans(nodes, lengths, _SHORTEST_PIECE * coarseness), coarseness)
            if len(plan.pieces) <= most_pieces and len(plan.parts) <= most_parts:
                return plan
            coarseness *= 2

    def _divide(self, spans: list[Span], coarseness: int) -> Plan:
        most = self.rows_per_piece
        tiles = [(*span[:2], span.rows[n : n + most]) for span in spans for n in range(0, len(span.rows), most)]
        starts, ends, counts = np.array([(start, end, len(rows)) for start, end, rows in tiles]).T
        even = -(-(ends - starts).sum() // (self.wanted_pieces * _SHORTEST_PIECE)) * _SHORTEST_PIECE
        size = min(even, _LONGEST_PIECE) * coarseness
        tile, place = _repeat(-(-(ends - starts) // size))
        first = starts[tile] + place * size
        last = np.minimum(first + size, ends[tile])
        longest_first = np.argsort(first - last, kind="stable")  # or the GPU would wait for one at the end
        tile, first, last = tile[longest_first], first[longest_first], last[longest_first]

        piece, member = _repeat(counts[tile])
        rows = np.array([row for _, _, rows in tiles for row in rows])[_starts(counts)[tile[piece]] + member]
        first_parts = _starts(counts[tile])
        pieces = np.stack([first_parts, counts[tile], rows[first_parts], first, last], 1)
        return Plan(pieces, rows, np.argsort(rows, kind="stable"), np.append(0, np.bincount(rows).cumsum()))


def _spans(nodes: list[Any], lengths: list[int], shortest: int) -> list[Span]:
    """The prefixes that several requests share, cut where those part, and then the rest of each request."""
    ending: dict[Any, list[int]] = defaultdict(list)
    passing: dict[Any, list[int]] = defaultdict(list)
    for row, node in enumerate(nodes):
        ending[node].append(row)
    paths = {node: _path(node) for node in ending}
    for last, path in paths.items():
        for node in path:
            passing[node] += ending[last]

    shared, own = {}, []
    for last, path in paths.items():
        start = end = 0
        for node, child in zip_longest(path, path[1:]):
            end += len(node.key)
            if len(passing[node]) > max(1, len(passing[child])) and end - start >= shortest:
                shared[node], start = Span(start, end, passing[node]), end
        own += [Span(start, lengths[row], [row]) for row in ending[last]]
    return [*shared.values(), *own]


def _path(node: Any) -> list[Any]:
    """From the root, which holds no tokens and is left out."""
    path = []
    while node is not None and node.parent is not None:
        path.append(node)
        node = node.parent
    return path[::-1]


def _starts(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum() - counts


def _repeat(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each index as often as its count, and beside it 0, 1, ... for its repeats."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - _starts(counts)[indices]

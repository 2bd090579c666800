"""The fold of a running cell: the newest lines come last, whichever rank printed them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from nbdist.output.folding import Folded, Gap, fold_bounded
from nbdist.output.transcript import Output

_TOGETHER_SECONDS = 1.0  # lines that come this close together are put in rank order


class LiveFold:
    def __init__(self) -> None:
        self.rows: list[Folded] = []
        self._outputs: dict[int, Output] = {}
        self._now = -math.inf  # moves on in steps
        # When each line was first there, by its rank, clears and position.
        self._arrivals: dict[tuple[int, int, int], float] = {}

    def update(self, outputs: Mapping[int, Output], now: float) -> None:
        if outputs == self._outputs:
            return
        self._outputs = dict(outputs)
        if now > self._now + _TOGETHER_SECONDS:
            self._now = now
        finished = fold_bounded({r: replace(each, unfinished=()) for r, each in outputs.items()})
        bars = fold_bounded({r: Output(unfinished=each.unfinished) for r, each in outputs.items()})
        self.rows = [*self._by_arrival(finished), *bars]

    def _by_arrival(self, rows: list[Folded]) -> list[Folded]:
        arrivals = {}
        positions: Counter[int] = Counter()
        latest: dict[int, tuple[float, int]] = {}
        keys = []
        for row in rows:
            arrived = self._now
            for rank in row.ranks:
                place = rank, self._outputs[rank].clears, positions[rank]
                arrivals[place] = self._arrivals.get(place, self._now)
                arrived = min(arrived, arrivals[place])
                positions[rank] += row.item.lines if isinstance(row.item, Gap) else 1
            # Never before an earlier line of the same rank. Within one step, ranks take turns.
            when, turn = max(latest.get(rank, (-math.inf, 0)) for rank in row.ranks)
            keys.append(max((arrived, 0), (when, turn + 1)))
            latest.update(dict.fromkeys(row.ranks, keys[-1]))
        self._arrivals = arrivals
        return [rows[index] for index in sorted(range(len(rows)), key=keys.__getitem__)]

"""The fold of a running cell: the newest lines come last, whichever rank printed them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from nbdist.display.folding import Folded, Gap, fold_bounded
from nbdist.transcript import Output


class LiveFold:
    def __init__(self) -> None:
        self.rows: list[Folded] = []
        self._outputs: dict[int, Output] = {}
        self._looks = 0
        # The look at which each line was first there, by its rank, clears and position.
        self._arrivals: dict[tuple[int, int, int], int] = {}

    def update(self, outputs: Mapping[int, Output]) -> None:
        if outputs == self._outputs:
            return
        self._outputs = dict(outputs)
        self._looks += 1
        finished = fold_bounded({r: replace(each, unfinished=()) for r, each in outputs.items()})
        bars = fold_bounded({r: Output(unfinished=each.unfinished) for r, each in outputs.items()})
        self.rows = [*self._by_arrival(finished), *bars]

    def _by_arrival(self, rows: list[Folded]) -> list[Folded]:
        arrivals = {}
        positions: Counter[int] = Counter()
        latest: dict[int, tuple[int, int]] = {}
        keys = []
        for row in rows:
            arrived = self._looks
            for rank in row.ranks:
                place = rank, self._outputs[rank].clears, positions[rank]
                arrivals[place] = self._arrivals.get(place, self._looks)
                arrived = min(arrived, arrivals[place])
                positions[rank] += row.item.lines if isinstance(row.item, Gap) else 1
            # Never before an earlier line of the same rank. Within one look, ranks take turns.
            look, turn = max(latest.get(rank, (0, 0)) for rank in row.ranks)
            keys.append(max((arrived, 0), (look, turn + 1)))
            latest.update(dict.fromkeys(row.ranks, keys[-1]))
        self._arrivals = arrivals
        return [rows[index] for index in sorted(range(len(rows)), key=keys.__getitem__)]

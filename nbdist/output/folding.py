"""Lays the ranks' outputs over each other, so that what they share is shown once."""

import bisect
import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nbdist.output import fingerprint
from nbdist.output.ansi import clip
from nbdist.output.transcript import Line, Output, Shown
from nbdist.text.ranges import label
from nbdist.text.units import count

_NEARBY = 4  # a line's nth occurrence is matched only with occurrences this close to n
# Jupyter's server drops output beyond 3 MB or 3,000 messages in three seconds.
_MOST_BYTES, _MOST_DISPLAYS = 1_200_000, 600
_MOST_ITEMS = 10_000
_TOGETHER_SECONDS = 1.0  # lines that come this close together are put in rank order


class Gap(NamedTuple):
    """Lines that were left out of a flood."""

    lines: int


Item = Line | Shown | Gap


@dataclass
class Folded:
    item: Item
    ranks: list[int]

    @property
    def stream(self) -> str:
        return self.item.stream if isinstance(self.item, Line) else "stdout"

    @property
    def rich(self) -> bool:
        return isinstance(self.item, Shown) and self.item.rich


def items_of(output: Output, most: int | None = None) -> list[Item]:
    """A rank's finished and unfinished items, with at most `most` from each end."""
    head, left_out, tail = output.head, output.left_out, (*output.tail, *output.unfinished)
    if most is not None and len(head) + len(tail) > 2 * most:
        count = len(head) + left_out + len(tail)
        head, tail = head[:most], (tail if left_out else head + tail)[-most:]
        left_out = count - len(head) - len(tail)
    return [*head, *([Gap(left_out)] if left_out else []), *tail]


def fold_bounded(outputs: Mapping[int, Output]) -> list[Folded]:
    """The fold, with as much left out of the middle of each rank's output as a notebook needs."""
    most = max((len(output.entries) for output in outputs.values()), default=0)
    while True:
        folded = fold({rank: items_of(output, most) for rank, output in outputs.items()})
        texts = [each.item.text for each in folded if not isinstance(each.item, Gap)]
        size = len(json.dumps(texts, ensure_ascii=False).encode(errors="replace"))
        size += sum(text.count("\n") + 1 for text in texts) * len("[ranks 10-11] ")
        displays = sum(each.rich for each in folded)
        if size <= _MOST_BYTES and displays <= _MOST_DISPLAYS and len(folded) <= _MOST_ITEMS:
            return folded
        if most <= 1:
            return [_clipped(each, _MOST_BYTES // 4 // len(folded)) for each in folded]
        most //= 2


def _clipped(folded: Folded, length: int) -> Folded:
    if isinstance(folded.item, Gap) or folded.rich or len(folded.item.text) <= length:
        return folded
    return Folded(Line(folded.stream, clip(folded.item.text, length)), folded.ranks)


def fold(by_rank: Mapping[int, Sequence[Item]]) -> list[Folded]:
    """Keeps each rank's own order. Between shared items, lower ranks come first."""
    numbers: dict[object, int] = {}  # equal items get one number, which is quicker to compare
    alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank in sorted(by_rank):
        looks = (item.looks if isinstance(item, Shown) else item for item in by_rank[rank])
        alike[tuple(numbers.setdefault(each, len(numbers)) for each in looks)].append(rank)
    merged: list[tuple[int, Folded]] = []
    present: set[int] = set()
    for keys, ranks in alike.items():
        own = [
            (key, Folded(item, list(ranks)))
            for key, item in zip(keys, by_rank[ranks[0]], strict=True)
        ]
        if shared := present.intersection(keys):
            woven = []
            old = new = 0
            for old_match, new_match in _matches([key for key, _ in merged], keys, shared):
                merged[old_match][1].ranks += ranks
                woven += [*merged[old:old_match], *own[new:new_match], merged[old_match]]
                old, new = old_match + 1, new_match + 1
            merged = [*woven, *merged[old:], *own[new:]]
        else:
            merged += own
        present.update(keys)
    rows = [Folded(folded.item, sorted(folded.ranks)) for _, folded in merged]
    return list(_by_value(rows, by_rank))


def _by_value(rows: Sequence[Folded], by_rank: Mapping[int, Sequence[Item]]) -> Iterator[Folded]:
    """Takes apart the rows whose values only look alike."""
    shown = {rank: (e for e in items if isinstance(e, Shown)) for rank, items in by_rank.items()}
    for row in rows:
        if not isinstance(row.item, Shown):
            yield row
            continue
        own = {rank: next(shown[rank]) for rank in row.ranks}
        camps, line = fingerprint.camps({rank: each.fingerprint for rank, each in own.items()})
        yield from (Folded(own[ranks[0]], ranks) for ranks in camps)
        if line and len(own) > 1:
            yield Folded(Line("stdout", line), row.ranks)


def _matches(old: Sequence[int], new: Sequence[int], shared: set[int]) -> list[tuple[int, int]]:
    """A long common subsequence, as pairs of positions, in n log n time (Hunt and Szymanski)."""
    positions = defaultdict(list)
    for position, key in enumerate(old):
        if key in shared:
            positions[key].append(position)
    seen: Counter[int] = Counter()
    ends: list[int] = []  # the lowest old position at which a match of each length ends
    chains: list[tuple] = [()]  # type: ignore[type-arg]
    for new_position, key in enumerate(new):
        nth = seen[key]
        seen[key] += 1
        for position in reversed(positions[key][max(0, nth - _NEARBY) : nth + _NEARBY + 1]):
            length = bisect.bisect_left(ends, position)
            if ends[length : length + 1] != [position]:
                ends[length : length + 1] = [position]
                chains[length + 1 : length + 2] = [(position, new_position, chains[length])]
    pairs = []
    chain = chains[-1]
    while chain:
        pairs.append((chain[0], chain[1]))
        chain = chain[2]
    return pairs[::-1]


def text_of(folded: Folded, logs: str) -> str:
    """`logs` is the folder of the whole logs."""
    if not isinstance(folded.item, Gap):
        return folded.item.text
    rank = folded.ranks[0] if len(folded.ranks) == 1 else "*"
    where = os.path.join(logs, f"rank-{rank}.log")
    return f"… {count(folded.item.lines, 'line')} left out. The whole output is in {where}"


def labelled(folded: Folded, logs: str) -> str:
    """Each line with its ranks in front, and a line end."""
    ranks = label(folded.ranks)
    lines = text_of(folded, logs).split("\n")
    return "".join(f"{ranks} {line}\n" if line else f"{ranks}\n" for line in lines)


class LiveFold:
    """The fold of a running cell: the newest lines come last, whichever rank printed them."""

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

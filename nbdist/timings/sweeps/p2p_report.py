"""What `p2p` found, in words and tables."""

import statistics
from collections.abc import Iterator, Sequence

from nbdist.text import units
from nbdist.text.ranges import format_ranges
from nbdist.text.table import group_by
from nbdist.timings.document import MOST_RANKS_IN_A_MATRIX, Document, Table, matrix
from nbdist.timings.links import LOOPBACK, NETWORK, SHARED_GPU, sharing_caveat
from nbdist.timings.sweeps.measurements import P2PMeasurements, PairRow, SlowLink, middle

OSU_WINDOW = 64

_MOST_NAMED = 4
_WORTH_A_WARNING = 1.2  # how far the mean of the first ten sends is off


def document(result: P2PMeasurements) -> Document:
    return Document(
        f"Point to point: {units.count(len(result.pairs), 'pair')} of {len(result.machine)} ranks "
        f"on {result.where}, in {units.duration(result.seconds)}",
        _findings(result),
        [_summary(result)],
        _notes(result),
        list(_matrices(result)),
    )


def _findings(result: P2PMeasurements) -> list[str]:
    warm_ups = (_warm_up(*each) for each in group_by(result.rows, lambda row: row.backend).items())
    sharing = sharing_caveat([result.machine[rank] for rank in result.ranks], result.backends)
    return [*sharing, *warm_ups, *_faster_backend(result), *_slow_links(result), *_caveats(result)]


def _notes(result: P2PMeasurements) -> list[str]:
    said = [
        "† The first call on a fresh group. The others are the first at their size. Latency is "
        "half of a ping-pong, and spread is its interquartile range. Payloads were checked."
    ]
    if (fewest := min(row.rounds for row in result.rows)) < 100:
        said.append(
            f"Some figures rest on as few as {fewest} rounds, and below 100 p99 is the slowest "
            "round. A larger --budget gives more."
        )
    if other := {row.window for row in result.rows} - {OSU_WINDOW}:
        windows = " to ".join(map(str, sorted({min(other), max(other)})))
        said.append(
            f"Some bandwidths are of {windows} messages in flight, where OSU's are of {OSU_WINDOW}."
        )
    if any(row.shared_core for row in result.rows):
        said.append("* The two ranks share a core.")
    slow = {(each.backend, each.src, each.dst) for each in result.slow_links}
    if cleared := {row.key[:3] for row in result.rows if row.remeasured} - slow:
        said.append(
            f"{units.count(len(cleared), 'link')} seemed slow at first and not when timed again. "
            "The later figure is shown."
        )
    return said


def _warm_up(backend: str, rows: Sequence[PairRow]) -> str:
    fresh = [row for row in rows if row.fresh]
    first, steady = middle(fresh, "warmup_s"), middle(fresh, "median_s")
    text = (
        f"Over {backend}, the first send of {units.size(fresh[0].bytes)} on a fresh group takes "
        f"{units.duration(first)} and later ones {units.duration(steady)}"
    )
    if (naive := (first + 9 * steady) / 10 / steady) >= _WORTH_A_WARNING:
        text += f", so the mean of the first ten would be {units.times(naive)} too high"
    text += "."
    largest = max(row.bytes for row in rows)
    if staged := [row for row in rows if row.bytes == largest and row.copy_s is not None]:
        share = middle(staged, "copy_s") / middle(staged, "median_s")
        text += f" Copies through the CPU are {share:.0%} of the time at {units.size(largest)}."
    return text


def _faster_backend(result: P2PMeasurements) -> Iterator[str]:
    if len(result.backends) != 2:
        return
    claims, named = [], ""
    for size in dict.fromkeys((result.sizes[0], result.sizes[-1])):
        (fast, winner), (slow, loser) = sorted(
            (middle([r for r in result.rows if (r.backend, r.bytes) == (b, size)], "median_s"), b)
            for b in result.backends
        )
        lead = f"{units.times(slow / fast)} as fast"
        claim = lead if winner == named else f"{winner} is {lead} as {loser}"
        claims.append(f"{claim} at {units.size(size)}")
        named = winner
    yield f"Once warm, {', and '.join(claims)}."


def _ends(result: P2PMeasurements, pair: PairRow | SlowLink) -> tuple[int, int]:
    """All the pairs between two nodes cross one link, which is then the one to name."""
    if pair.link == NETWORK:
        return result.machine[pair.src].node, result.machine[pair.dst].node
    return pair.src, pair.dst


def _slow_links(result: P2PMeasurements) -> Iterator[str]:
    groups = group_by(result.slow_links, lambda s: (s.backend, s.link, s.measure, _ends(result, s)))
    for group in list(groups.values())[:_MOST_NAMED]:
        yield _slow_link(result, group)
    if len(groups) > _MOST_NAMED:
        yield f"Slow too: {units.count(len(groups) - _MOST_NAMED, 'more link')}; see slow_links."
    if result.unsettled:
        yield (
            f"There was no time to check {units.count(result.unsettled, 'uneven figure')} again. "
            "A larger --budget would tell a slow link from a busy machine."
        )
    elif not groups and _has_links_to_compare(result):
        yield "No link stands out from the others of its kind."


def _has_links_to_compare(result: P2PMeasurements) -> bool:
    """The two directions of one link may well be equally slow."""
    kinds = (k for k in result.by_kind().values() if k[0].link not in (SHARED_GPU, LOOPBACK))
    return any(len({frozenset(_ends(result, row)) for row in kind}) > 1 for kind in kinds)


def _slow_link(result: P2PMeasurements, group: Sequence[SlowLink]) -> str:
    slow = max(group, key=lambda each: each.factor)
    source, target = result.machine[slow.src], result.machine[slow.dst]
    pairs = ", ".join(f"{each.src} → {each.dst}" for each in group[:_MOST_NAMED])
    pairs = f"ranks {pairs}{', …' * (len(group) > _MOST_NAMED)}"
    if slow.link == NETWORK:
        name = f"{source.host} → {target.host} ({pairs})"
    else:
        name = f"{pairs} on {source.host}"
    spell = units.duration if slow.measure == "median_s" else units.rate
    return (
        f"Slow link: {name} is {units.times(slow.factor)} slower than others of its kind "
        f"({slow.link}, {slow.backend}): {spell(slow.value)} against {spell(slow.typical)} at "
        f"{units.size(slow.bytes)}, each time that it was tried again."
    )


def _caveats(result: P2PMeasurements) -> Iterator[str]:
    if shared := {(row.src, row.dst) for row in result.rows if row.shared_core}:
        ranks = format_ranges(rank for pair in shared for rank in pair)
        yield (
            f"In {len(shared)} of {units.count(len(result.pairs), 'pair')} the two ranks share a "
            f"core (among ranks {ranks}), so those figures are the core's and not the link's."
        )
    apart = [row for row in result.rows if not row.shared_core]
    if 2 * sum(row.iqr_s > row.median_s for row in apart) >= len(apart) > 0:
        yield (
            "The times scatter by more than their median: the ranks compete for their cores, with "
            "other programs or with the backend's own threads."
        )
    if result.sampled:
        every = len(result.machine) * (len(result.machine) - 1)
        yield (
            f"This is a sample: {len(result.pairs):,} of {every:,} pairs, which cover every node "
            "and kind of link. --pairs all times them all."
        )


def _summary(result: P2PMeasurements) -> Table:
    staged = any(row.copy_s is not None for row in result.rows)
    heading = ["backend", "link", "size", "first call", "median", "p99", "spread"]
    heading += ["of it, copies"] * staged + ["one way", "both ways"]
    lines = [
        [backend, link, units.size(size), *_figures(rows, staged)]
        for (backend, link), kind in result.by_kind().items()
        for size in result.sizes
        if (rows := [row for row in kind if row.bytes == size])
    ]
    return Table("The median over the pairs of each kind", heading, lines, labels=2)


def _figures(rows: Sequence[PairRow], staged: bool) -> list[str]:
    copies = [row.copy_s for row in rows if row.copy_s is not None]
    return [
        units.duration(middle(rows, "warmup_s")) + ("†" if rows[0].fresh else " "),
        *(units.duration(middle(rows, name)) for name in ("median_s", "p99_s", "iqr_s")),
        *[units.duration(statistics.median(copies)) if copies else "-"] * staged,
        *(units.rate(middle(rows, name)) for name in ("gb_per_s", "both_ways_gb_per_s")),
    ]


def _matrices(result: P2PMeasurements) -> Iterator[Table]:
    if not 2 < len(result.ranks) <= MOST_RANKS_IN_A_MATRIX:
        return
    for backend in result.backends:
        for size, measure, scale, name in (
            (result.sizes[0], "median_s", 1e6, "Latency in µs"),
            (result.sizes[-1], "gb_per_s", 1, "Bandwidth in GB/s"),
        ):
            cells = {
                (r.src, r.dst): units.figure(getattr(r, measure) * scale)
                + ("*" if r.shared_core else " ")
                for r in result.rows
                if (r.backend, r.bytes) == (backend, size)
            }
            yield matrix(f"{name} at {units.size(size)} over {backend}", result.ranks, cells, " ")

"""The part of show that is about a model or an optimizer. Pure."""

from collections.abc import Iterable, Mapping, Sequence

from nbdist.text import units
from nbdist.text.table import group_by
from nbdist.timings.document import Table
from nbdist.values.look import Look, ParameterRow
from nbdist.values.names import MOST_UNFOLDED, brief_ranks, fold_names, merge
from nbdist.values.show_rows import MOST_ROWS, bounded, devices, plain, spell_shape
from nbdist.values.summary import Summary

_ROLES = {"parameter": "parameters", "gradient": "gradients", "buffer": "buffers", "state": "state"}
_MOST_PARAMETER_ROWS = 48


def spell_mesh(value: Summary, names: Sequence[str]) -> str:
    """As in `(dp=2, tp=4)`."""
    named = [f"{plain(name, 30)}={size}" for name, size in zip(names, value.mesh, strict=False)]
    return f"({', '.join(named)})" if named else str(value.mesh)


def findings(looks: Mapping[int, Look]) -> list[str]:
    """Ranks that hold the same parameters whole may be meant to be replicas."""
    whole = [(r, e.value, h) for r, e in looks.items() if e.value and (h := e.holdings)]
    compared = (e for e in whole if not e[2].is_sharded and e[1].checksum is not None)
    alike = group_by(compared, lambda each: each[2].parameters)
    for group in alike.values():
        if len(equal := group_by(group, lambda each: each[1].checksum)) > 1:
            sides = [brief_ranks(rank for rank, *_ in each) for each in equal.values()]
            listed = "; ".join(sides[:4]) + f"; and {len(sides) - 4:,} more" * (len(sides) > 4)
            return [f"The values differ between ranks ({listed}). %nbdist diff says where."]
    return []


def tables(looks: Mapping[int, Look]) -> list[Table]:
    if not looks:
        return []
    return [each for each in (_parameters(looks), _bytes(looks)) if each.rows]


def _parameters(looks: Mapping[int, Look]) -> Table:
    held = {rank: look.holdings for rank, look in looks.items() if look.holdings}
    ranks_of: dict[ParameterRow, list[int]] = {}
    for rank, holdings in held.items():
        for row in holdings.parameters:
            ranks_of.setdefault(row, []).append(rank)
    names_of = {row: row.names for row in ranks_of}
    if len(set(names_of.values())) > MOST_UNFOLDED:  # as with many small stages
        names_of |= {r: fold_names(r.names.words)[0] for r in ranks_of if not r.names.numbers}
    groups = group_by(ranks_of, lambda r: (names_of[r].words, r.shape, r.dtype, r.placement))
    folded = [
        (names, rows) for rows in groups.values() for names in merge(names_of[r] for r in rows)
    ]

    body = []
    for names, alike in folded[:_MOST_PARAMETER_ROWS]:
        rows = [row for row in alike if names.overlaps(names_of[row])]
        shapes = sorted({row.local_shape or () for row in rows})
        body.append(
            [
                plain(str(names), 80),
                spell_shape(rows[0].shape),
                rows[0].dtype,
                rows[0].placement,
                brief_ranks(rank for row in rows for rank in ranks_of[row]),
                _span(map(spell_shape, shapes)) if rows[0].shape is not None else "-",
                _span(map(units.size, sorted({row.nbytes for row in rows}))),
            ]
        )
    heading = ["parameter", "shape", "dtype", "placement", "ranks", "on a rank", "bytes each"]
    if all(row[4] == brief_ranks(held) for row in body):
        heading, *body = (row[:4] + row[5:] for row in (heading, *body))
    more = sum(names.size for names, _ in folded[_MOST_PARAMETER_ROWS:])
    if more := more + max(each.unlisted for each in held.values()):
        body.append([f"… and at least {more:,} more", *[""] * (len(heading) - 1)])
    return Table("Parameters", heading, body, labels=len(heading) - 1)


def _span(ascending: Iterable[str]) -> str:
    texts = list(dict.fromkeys(ascending))
    return texts[0] if len(texts) == 1 else f"{texts[0]} to {texts[-1]}"


def _bytes(looks: Mapping[int, Look]) -> Table:
    held = {r: (e.value, e.holdings) for r, e in looks.items() if e.value and e.holdings}
    has_stages = len({holdings.layers for _, holdings in held.values()}) > 1
    has_buffers = any(holdings.nbytes.get("buffer") for _, holdings in held.values())
    roles = [role for role in _ROLES if role != "buffer" or has_buffers]

    def key(rank: int) -> object:
        value, holdings = held[rank]
        kinds = {name.partition(":")[0] for name in holdings.devices}
        sizes = sorted(holdings.nbytes.items())
        return value.type, value.nans, value.unread, holdings.layers, *sizes, *sorted(kinds)

    groups = list(group_by(held, key).values())
    shown, rest = bounded(groups, [held[each[0]][0].nans > 0 for each in groups], MOST_ROWS)
    body = []
    for ranks in shown:
        value, holdings = held[ranks[0]]
        where = devices(name for rank in ranks for name in held[rank][1].devices)
        layers = plain(", ".join(map(str, holdings.layers)), 50)
        sizes = [units.size(holdings.nbytes[e]) if e in holdings.nbytes else "-" for e in roles]
        row = [brief_ranks(ranks), plain(value.type, 40), where, *[layers] * has_stages, *sizes]
        body.append([*row, units.size(value.nbytes), "-" if value.unread else f"{value.nans:,}"])
    heading = ["ranks", "type", "device", *["holds"] * has_stages]
    labels = len(heading)
    heading += [*(_ROLES[role] for role in roles), "total", "NaN"]
    if rest:
        others = brief_ranks(rank for ranks in rest for rank in ranks)
        body.append([f"… and {others}", *[""] * (len(heading) - 1)])
    return Table("Bytes on each rank", heading, body, labels)

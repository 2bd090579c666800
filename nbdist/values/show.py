"""Folds what the ranks tell of a value into what show and peek display. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from nbdist.text import units
from nbdist.text.svg import MARGIN, Canvas
from nbdist.text.table import group_by
from nbdist.timings.document import Document, Presentable, Table
from nbdist.values import show_models, slices
from nbdist.values.look import Look
from nbdist.values.names import brief_ranges, brief_ranks, merge
from nbdist.values.show_rows import MOST_ROWS, bounded, devices, plain, spell_shape
from nbdist.values.summary import OPAQUE, Summary

_MOST_SENTENCES = 8
_MOST_PICTURES = 3
_ARRAYS = ("type", "shape", "dtype", "device", "bytes", "min", "mean", "max", "norm", "NaN", "inf")


@dataclass(frozen=True, repr=False)
class Overview(Presentable):
    """What `show` and `peek` give. `summaries` and `errors` are by rank."""

    _document: Document
    _svg: str = ""
    summaries: Mapping[int, Summary] = field(default_factory=dict)
    errors: Mapping[int, str] = field(default_factory=dict)

    def document(self) -> Document:
        return self._document

    def svg(self) -> str:
        return self._svg


def present(expression: str, looks: Mapping[int, Look], notes: Sequence[str] = ()) -> Overview:
    looks = dict(sorted(looks.items()))
    values = {rank: each.value for rank, each in looks.items() if each.value}
    errors = {rank: each.error for rank, each in looks.items() if each.error}
    models = {rank: each for rank, each in looks.items() if each.holdings}
    others = {rank: looks[rank] for rank in values if rank not in models}
    layouts, svg = _layouts(others)
    findings = [*describe_errors(looks), *layouts, *show_models.findings(models), *_flaws(looks)]
    tables = [*_value_tables(others), *_entry_tables(others), *show_models.tables(models)]
    said = _by_ranks((rank, note) for rank, each in looks.items() for note in each.notes)
    own = [
        note if len(ranks) == len(looks) else f"[{brief_ranks(ranks)}] {note}"
        for note, ranks in said.items()
    ]
    title = plain(expression, 200)
    document = Document(title, findings, tables, [*_few(own), *_caveats(others), *notes])
    return Overview(document, svg, values, errors)


def describe_errors(looks: Mapping[int, Look]) -> list[str]:
    errors = _by_ranks((rank, each.error) for rank, each in looks.items() if each.error)
    lines = [f"[{brief_ranks(ranks)}] {plain(error, 500)}" for error, ranks in errors.items()]
    rest = [rank for ranks in list(errors.values())[_MOST_SENTENCES:] for rank in ranks]
    return lines[:_MOST_SENTENCES] + [f"[{brief_ranks(rest)}] Other errors."] * bool(rest)


def _by_ranks(pairs: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    groups = group_by(pairs, lambda pair: pair[1])
    return {text: [rank for rank, _ in group] for text, group in groups.items()}


def _few(sentences: Sequence[str]) -> list[str]:
    more = len(sentences) - _MOST_SENTENCES
    return [*sentences[:_MOST_SENTENCES], *[f"… and {more:,} more like these."] * (more > 0)]


def _flaws(looks: Mapping[int, Look]) -> list[str]:
    """Where the values are that are not finite."""
    sentences = []
    for field_name, word in (("nans", "NaN"), ("infinities", "Infinity")):
        having = {r: e for r, e in looks.items() if e.value and getattr(e.value, field_name)}
        where = (
            (rank, _listed([plain(str(each), 120) for each in merge(names)]))
            for rank, look in having.items()
            for names in [(each.names for each in look.flaws if getattr(each, field_name))]
        )
        places = _by_ranks(where)
        if len(places) > _MOST_SENTENCES:
            sentences.append(f"{word} on {brief_ranks(having)}.")
        sentences += _few([f"{word} on {brief_ranks(r)}{at}." for at, r in places.items()])
    return sentences


def _listed(names: Sequence[str]) -> str:
    return f", in {', '.join(names[:6])}{' and more' * (len(names) > 6)}" if names else ""


def _layouts(looks: Mapping[int, Look]) -> tuple[list[str], str]:
    """A sentence and a picture for each DTensor. The stages of a pipeline have different ones."""
    pieces = {r: (e.value, e.piece) for r, e in looks.items() if e.value and e.piece}

    def describe(rank: int) -> str:
        value, piece = pieces[rank]
        mesh = show_models.spell_mesh(value, piece.mesh_names)
        return (
            f"DTensor of global shape {spell_shape(value.shape)}, with placements "
            f"{', '.join(value.placements)} on mesh {mesh}."
        )

    alike = group_by(pieces, describe)
    sentences, canvas, y = [], Canvas(), MARGIN - 10.0
    for index, (text, ranks) in enumerate(alike.items()):
        sentences.append(text if len(ranks) == len(looks) else f"[{brief_ranks(ranks)}] {text}")
        boxes = {r: box for r in ranks if (box := pieces[r][1].box) and all(a < b for a, b in box)}
        if boxes and index < _MOST_PICTURES:
            flawed = {r for r in boxes if pieces[r][0].nans or pieces[r][0].infinities}
            y = slices.draw(canvas, y, pieces[ranks[0]][0].shape or (), boxes, flawed)
    return _few(sentences), canvas.svg(y, plain(" ".join(sentences))) if canvas.shapes else ""


def _value_tables(looks: Mapping[int, Look]) -> list[Table]:
    rows = [(rank, _slice(look), look.value) for rank, look in looks.items() if look.value]
    return _tables(rows, "slice", "On each rank")


def _entry_tables(looks: Mapping[int, Look]) -> list[Table]:
    rows = [(rank, *entry) for rank, look in looks.items() for entry in look.entries]
    by_path = group_by(rows, lambda row: row[1])
    return _tables([row for each in by_path.values() for row in each], "entry", "Inside")


def _slice(look: Look) -> str:
    if not (piece := look.piece):
        return ""
    if piece.box is None:
        return piece.unplaced
    return slices.spell_box(piece.box) + " empty" * any(a == b for a, b in piece.box)


def _tables(rows: Sequence[tuple[int, str, Summary]], part: str, title: str) -> list[Table]:
    """One for arrays and one for the rest. Ranks share a row if their values are equal."""
    alike = group_by(rows, lambda r: (r[1], r[2]._replace(device=r[2].device.partition(":")[0])))
    tables = []
    for is_array, groups in group_by(alike.values(), lambda g: bool(g[0][2].dtype)).items():
        heading = ["ranks", part, *(_ARRAYS if is_array else ("type", "bytes", "NaN")), "value"]
        flawed = [bool(group[0][2].nans or group[0][2].infinities) for group in groups]
        shown, rest = bounded(groups, flawed, MOST_ROWS)
        body = [[brief_ranks(r for r, *_ in g), plain(g[0][1], 80), *_cells(g)] for g in shown]
        usual = ("ranks", "min", "mean", "max", "norm", *["NaN", "bytes"] * is_array)
        kept = [
            i
            for i, name in enumerate(heading)
            if name in usual
            or any(row[i] not in ("", "0 B", "0") for row in body)
            or (name == "value" and any(row[i] for row in body))
        ]
        if rest:
            ranks = (rank for group in rest for rank, *_ in group)
            body.append([f"… {len(rest):,} more rows, of ranks {brief_ranges(ranks)}"])
            body[-1] += [""] * len(heading)
        labels = sum(i < heading.index("bytes") for i in kept) if is_array else len(kept)
        heading, *body = ([row[i] for i in kept] for row in (heading, *body))
        tables.append(Table(title, heading, body, labels))
    return tables


def _cells(group: Sequence[tuple[int, str, Summary]]) -> list[str]:
    value = group[0][2]
    kind, text, size = plain(value.type, 40), plain(value.text, 200), units.size(value.nbytes)
    if not value.dtype:
        return [kind, size, f"{value.nans:,}" if value.nbytes else "", text]
    numbers = [_number(each) for each in (value.minimum, value.mean, value.maximum, value.norm)]
    counts = ["-", ""] if value.unread else [f"{value.nans:,}", f"{value.infinities:,}"]
    where = devices(each.device for *_, each in group)
    text = f"not read: {value.unread}" if value.unread else text
    return [
        kind,
        spell_shape(value.local_shape),
        plain(value.dtype, 40),
        where,
        size,
        *numbers,
        *counts,
        text,
    ]


def _number(value: float | None) -> str:
    return "-" if value is None else str(int(value)) if isinstance(value, int) else f"{value:.5g}"


def _caveats(looks: Mapping[int, Look]) -> list[str]:
    values = [each.value for each in looks.values() if each.value]
    notes = []
    if any("Partial" in placement for each in values for placement in each.placements):
        notes.append(
            "Under Partial, a rank holds a term that has yet to be reduced with the others."
        )
    if any(each.dtype and (each.nans or each.infinities) for each in values):
        notes.append("min, mean, max and norm are of the finite values.")
    if len(values) > 1 and any(e.checksum is None and e.unread in ("", OPAQUE) for e in values):
        notes.append(
            "Not all of it can be compared by value. That part is folded by what it shows."
        )
    whole = [e.value for e in looks.values() if e.value and not e.piece]
    hidden = group_by(whole, lambda each: each._replace(checksum=0, device=""))
    if any(len({each.checksum for each in group}) > 1 for group in hidden.values()):
        notes.append(
            "Rows that read alike stand apart since their values differ: see %nbdist diff."
        )
    return notes

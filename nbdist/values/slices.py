"""The picture of which rank holds which slice of a DTensor."""

import math
from collections.abc import Collection, Mapping, Sequence

from nbdist.text.svg import ALARM, COLOURS, LETTER, MARGIN, WIDTH, Canvas
from nbdist.text.table import group_by
from nbdist.values.look import Box
from nbdist.values.names import brief_ranges, brief_ranks

_IN_A_LINE = 8  # slices of one dimension. More are wrapped.
_WIDEST, _TALLEST, _LINE = 190, 48, 13  # a cell, and a line of text


def spell_box(box: Box) -> str:
    return f"[{', '.join(f'{start}:{end}' for start, end in box)}]"


def draw(
    canvas: Canvas,
    y: float,
    shape: Sequence[int],
    boxes: Mapping[int, Box],
    flawed: Collection[int],
) -> float:
    """Of ranks that hold something. Cells are equal in size, to have room for labels."""
    spans = [sorted({box[dim] for box in boxes.values()}) for dim in range(len(shape))]
    cut = [dim for dim, each in enumerate(spans) if len(each) > 1]
    holders = dict(sorted(group_by(boxes, boxes.__getitem__).items()))
    count, left, room = len(holders), float(MARGIN), WIDTH - 2.0 * MARGIN
    # The first dimension runs down, and the last one across, as when a tensor is printed.
    is_grid = len(cut) == 2 and count == math.prod(len(spans[dim]) for dim in cut)
    if is_grid:
        columns, axes = len(spans[cut[1]]), f"dim {cut[0]} runs down, and dim {cut[1]} across"
    elif len(cut) == 1 and count <= _IN_A_LINE:
        is_down = cut[0] < len(shape) - 1
        columns = 1 if is_down else count
        axes = f"dim {cut[0]} runs {'down' if is_down else 'across'}"
    else:
        columns = min(count, max(_IN_A_LINE, math.ceil(math.sqrt(count))))
        axes = f"cut in dim {', '.join(map(str, cut))}, in reading order" if cut else "not cut"
    rows = math.ceil(count / columns)
    y = canvas.note(y, f"Shape {tuple(shape)}: {axes}.") + 8
    width = min(room / columns, _WIDEST * (2 if columns == 1 else 1))
    places = _fitting([_spellings(box, cut) for box in holders], width)
    height = 20 if rows > 16 or not places else _TALLEST if rows <= 4 else 36
    if is_grid and not places:  # they go on the edges instead
        down, across = ([f"{start}:{end}" for start, end in spans[dim]] for dim in cut)
        left += max(map(len, down)) * LETTER + 8
        width, y = (room + MARGIN - left) / columns, y + 16
        for row, text in enumerate(down):
            canvas.text(left - 6, y + row * height + 14, text, "quiet", "end")
        for column, text in enumerate(_fitting([[each] for each in across], width)):
            canvas.text(left + (column + 0.5) * width, y - 5, text, "quiet", "middle")
    names = _fitting([_labels(ranks) for ranks in holders.values()], width)
    for index, ranks in enumerate(holders.values()):
        row, column = divmod(index, columns)
        x, top = left + column * width, y + row * height
        colour = COLOURS[(index if rows == 1 or columns == 1 else row + 3 * column) % len(COLOURS)]
        area = (x + 1, top + 1, width - 2, height - 2)
        canvas.box(*area, colour, rx=3, opacity=0.3)
        if any(rank in flawed for rank in ranks):
            canvas.box(*area, "none", rx=3, stroke=ALARM, stroke_width=2)
        lines = [each[index] for each in (names, places * (height > 2 * _LINE)) if each]
        for i, line in enumerate(lines):
            middle = top + height / 2 + 4 + _LINE * (i - (len(lines) - 1) / 2)
            canvas.text(x + width / 2, middle, line, "ink" if i else "ink bold", "middle")
    y += rows * height
    return canvas.note(y, "A red frame marks NaN or infinity.") if flawed else y


def _spellings(box: Box, cut: Sequence[int]) -> list[str]:
    spans = [f"{start}:{end}" if dim in cut else ":" for dim, (start, end) in enumerate(box)]
    short = ", ".join(each for each in spans if each != ":")
    return [spell_box(box), f"[{', '.join(spans)}]", short if len(cut) == 1 else spell_box(box)]


def _labels(ranks: Sequence[int]) -> list[str]:
    ends = f"{ranks[0]},{ranks[1]},…,{ranks[-1]}" if len(ranks) > 3 else brief_ranges(ranks)
    first = f"{ranks[0]}{',…' * (len(ranks) > 1)}"
    return [brief_ranks(ranks), brief_ranges(ranks), ends, first]


def _fitting(by_cell: Sequence[Sequence[str]], width: float) -> list[str]:
    """The first way of writing that fits in every cell, if any does."""
    ways = (list(each) for each in zip(*by_cell, strict=True))
    return next((way for way in ways if max(map(len, way)) * LETTER <= width - 4), [])

"""Results as files and as data frames."""

import csv
import io
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbdist.errors import Error, OptionError
from nbdist.options import values

FORMAT = 1

PathLike = str | os.PathLike[str]


def save(
    path: PathLike, to_json: Callable[[], Any], to_csv: Callable[[], str], svg: Callable[[], str]
) -> None:
    """Write JSON, unless the name ends in .csv or .svg."""
    other = {".csv": to_csv, ".svg": svg}.get(Path(values.text(path, "save")).suffix.lower())
    write(path, other() if other else json.dumps(to_json()) + "\n")


def csv_text(records: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]) if records else [], lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def data_frame(records: list[dict[str, Any]] | dict[str, Any]) -> Any:
    try:
        import pandas
    except ImportError:
        raise Error("pandas is not installed.\nInstall it: pip install pandas") from None
    return pandas.DataFrame(records)


def write(path: PathLike, text: str) -> None:
    try:
        Path(values.path(path, "save")).write_text(text, encoding="utf-8")
    except OSError as error:
        raise OptionError(f"Cannot write {path}: {error.strerror}.\nChoose another file.") from None

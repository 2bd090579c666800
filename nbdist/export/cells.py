"""A saved notebook's cells, and their code as IPython reads it."""

import ast
import tokenize
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from IPython.core.inputtransformer2 import TransformerManager

from nbdist.errors import Error
from nbdist.options import json_file
from nbdist.options.values import brief

_MOST_MIB = 512
_NOT_MEANT_TO_PASS = {"raises-exception", "nbval-raises-exception", "skip-execution"}


@dataclass(frozen=True)
class Cell:
    number: int  # from 1 at the top, with Markdown cells counted
    kind: str
    source: str
    excusing_tag: str = ""  # one that says that the cell fails, or is not to be run


class Magic(NamedTuple):
    name: str  # with its sign: "%time", "%%time" or "!"
    line: str
    body: str = ""


def read_cells(path: Path) -> list[Cell]:
    try:
        notebook = json_file.read_object(path, _MOST_MIB)
        if (version := notebook["nbformat"]) != 4:
            raise Error(
                f"{path} has notebook format {brief(version)}, not 4.\nSave it again in Jupyter."
            )
        return [_cell(number, each) for number, each in enumerate(notebook["cells"], 1)]
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.\nName a saved notebook.") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise Error(f"{path} is not a Jupyter notebook: {cause}.\nName an .ipynb file.") from None


def _cell(number: int, saved: Any) -> Cell:
    source = "".join(saved["source"]).replace("\r\n", "\n").replace("\r", "\n")
    tags = _NOT_MEANT_TO_PASS.intersection(saved.get("metadata", {}).get("tags", ()))
    return Cell(number, saved["cell_type"], source, min(tags, default=""))


def parse(source: str) -> tuple[str, ast.Module]:
    """The Python that IPython makes of a cell, and its tree. Raises SyntaxError."""
    if "\0" in source:
        raise SyntaxError("it has a null character")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            source.encode()
            python: str = TransformerManager().transform_cell(source)
            return python, ast.parse(python)
        except (ValueError, RuntimeError, MemoryError, IndexError, tokenize.TokenError) as error:
            raise SyntaxError(str(error) or "too deeply nested") from None


def magic_of(node: ast.AST | None) -> Magic | None:
    """The magic or shell command that this call, or a statement of only this call, stands for."""
    match node:
        case ast.Expr(value) | ast.Assign(value=value) if isinstance(value, ast.Call):
            return magic_of(value)
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments):
            words = [each.value for each in arguments if isinstance(each, ast.Constant)]
            match method, words:
                case "run_line_magic", [str(name), str(line)]:
                    return Magic(f"%{name}", line)
                case "run_cell_magic", [str(name), str(line), str(body)]:
                    return Magic(f"%%{name}", line, body)
                case "system" | "getoutput", [str(command)]:
                    return Magic("!", command)
    return None


def spell(magic: Magic) -> str:
    """About as it was typed."""
    return f"!{magic.line}" if magic.name == "!" else f"{magic.name} {magic.line}".strip()

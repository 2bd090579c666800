"""Showing and comparing what is on the ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.commands.registry import Invocation, command
from nbdist.options.expression import DIFF_OPTIONS, SHOW_OPTIONS

if TYPE_CHECKING:
    from nbdist.values.diff import Diff
    from nbdist.values.show import Overview


@command("show", SHOW_OPTIONS, expression=True)
def show(call: Invocation) -> Overview:
    """Summarise a value on each rank, or the layout of a DTensor or a model: show EXPR"""
    return call.cluster.show(*call.words, **call.given)


@command("diff", DIFF_OPTIONS, expression=True)
def diff(call: Invocation) -> Diff:
    """Say where the ranks' values differ, and by how much: diff EXPR"""
    return call.cluster.diff(*call.words, **call.given)


@command("peek", SHOW_OPTIONS, expression=True)
def peek(call: Invocation) -> Overview:
    """Like show, while a background cell runs. It sees local variables too: peek EXPR"""
    return call.cluster.peek(*call.words, **call.given)

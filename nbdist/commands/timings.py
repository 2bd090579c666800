"""Timing the links between ranks, and a cell's communication."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from nbdist.commands.registry import Invocation, Where, command
from nbdist.errors import ClusterError, OptionError
from nbdist.options import values
from nbdist.options.cluster import CLUSTER_OPTIONS
from nbdist.options.parser import JSON, Option, options_of
from nbdist.timings.options import (
    COLLECTIVE_OPTIONS,
    P2P_OPTIONS,
    CollectiveOptions,
    P2POptions,
    SweepOptions,
)

if TYPE_CHECKING:
    from nbdist.timings.sweeps.results import Timings
    from nbdist.timings.tracing.trace import Trace

_Sweep = TypeVar("_Sweep", bound=SweepOptions)


def _file_to_write(value: Any, flag: str) -> str:
    """Checked before the timing, which would otherwise be lost."""
    path = values.path(value, flag)
    folder = os.path.dirname(path) or "."
    if os.path.isdir(path) or not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise OptionError(
            f"{flag} cannot write {path}.\nName a file in a folder of yours that exists."
        )
    return path


_SHARED_OPTIONS = (
    Option("save", _file_to_write, "Save the result as JSON, or as .csv or .svg.", "FILE"),
    Option("compare", values.text, "Compare with a result that was saved as JSON.", "FILE"),
    # Here --backend names what to time, and the cluster's own backend plays no part.
    *(each for each in CLUSTER_OPTIONS if each.name != "backend"),
)
_SAVE_TRACE = Option("save", _file_to_write, "Write JSON for Perfetto, or .csv or .svg.", "FILE")


@command("p2p", (*P2P_OPTIONS, *_SHARED_OPTIONS))
@command("p2p", (JSON, *P2P_OPTIONS, *_SHARED_OPTIONS), where=Where.TERMINAL)
def p2p(call: Invocation) -> Timings | None:
    """Time sends between pairs of ranks: the first call, latency and bandwidth."""
    from nbdist.head.api import on_head

    return _time(call, "p2p", P2POptions, on_head.timings.sweeps.p2p)


@command("collectives", (*COLLECTIVE_OPTIONS, *_SHARED_OPTIONS))
@command("collectives", (JSON, *COLLECTIVE_OPTIONS, *_SHARED_OPTIONS), where=Where.TERMINAL)
def collectives(call: Invocation) -> Timings | None:
    """Time all_reduce and the other collectives over sizes, with algbw and busbw."""
    from nbdist.head.api import on_head

    return _time(call, "collectives", CollectiveOptions, on_head.timings.sweeps.collectives)


@command("trace", [_SAVE_TRACE])
def trace(call: Invocation) -> Trace | None:
    """Give the trace of the latest cell run with --trace or --profile, or save it for Perfetto."""
    latest = call.cluster.trace
    if latest is None:
        raise ClusterError(
            "No cell has been traced.\nRun one with %%distributed --trace, or with --profile."
        )
    if "save" not in call.given:
        return latest
    latest.save(call.given["save"])
    print(f"Saved the trace to {call.given['save']}.")
    return None


def _time(
    call: Invocation,
    kind: str,
    sweep_class: type[_Sweep],
    run: Callable[[Any, Any, _Sweep], Awaitable[Timings]],
) -> Timings | None:
    """In a notebook it gives the result, which displays itself unless it is assigned."""
    from nbdist.cluster import operations, session
    from nbdist.display.current_view import open_view
    from nbdist.protocol.rpc import bind_operation
    from nbdist.timings.sweeps.results import load_sweep

    given = call.given
    own = [each.name for each in options_of(sweep_class) if each.name in given]
    sweep = bind_operation(run, sweep_class(**{name: given.pop(name) for name in own}))
    save, compare, as_json = (given.pop(name, None) for name in ("save", "compare", "json"))
    earlier = load_sweep(compare) if compare else None
    if earlier and earlier.kind != kind:
        raise OptionError(
            f"--compare names a result of {earlier.kind}.\nGive an earlier one of {kind}."
        )
    if call.in_terminal:
        # Whatever the ranks print must not get into the JSON.
        with contextlib.redirect_stdout(sys.stderr), session.ensure(given) as cluster:
            result = operations.perform(cluster.connection, sweep)
    else:
        with open_view() as view:
            result = operations.perform(session.ensure(given, view=view).connection, sweep, view)
    if save:
        result.save(save)
    if call.in_terminal:
        _print_result(result, earlier, bool(as_json))
        return None
    if earlier:
        try:
            call.show(result.compare(earlier))
        except OptionError:
            call.show(result)  # it must not be lost with the comparison
            raise
    return result


def _print_result(result: Timings, earlier: Timings | None, as_json: bool) -> None:
    if as_json:
        data = result.to_json()
        try:
            if earlier:
                data["changes"] = [vars(row) for row in result.compare(earlier).rows]
        finally:  # the result must not be lost with the comparison
            print(json.dumps(data))
    else:
        print(result)
        if earlier:
            print(f"\n{result.compare(earlier)}")

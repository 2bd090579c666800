"""The kernel's side of push and pull. Large values go in chunks, so no relay holds a whole one."""

from __future__ import annotations

import contextlib
import keyword
import math
import secrets
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate

from nbdist.cluster import operations
from nbdist.cluster.connection import HeadConnection
from nbdist.display.current_view import open_view
from nbdist.display.views import View
from nbdist.errors import ClusterError, OptionError, RankError, TransferError
from nbdist.head.api import on_head
from nbdist.options import values
from nbdist.options.cell import CellOptions, check_ranks
from nbdist.protocol.rpc import P, R, bind, bind_operation
from nbdist.rank.api import on_rank
from nbdist.text.ranges import LARGEST, name_ranks
from nbdist.transfer.shared_memory import SharedBuffer

if TYPE_CHECKING:
    from nbdist.transfer.payload import Manifest

read_rank = values.whole_number(0, LARGEST)

_WINDOW_BYTES = 32 * 2**20
_READERS = 4
_RANKS_IN_REACH = bind_operation(on_head.mending.ranks_in_reach)


def push(connection: HeadConnection, variables: Mapping[str, Any]) -> None:
    from nbdist.transfer import payload

    check_names(variables, "push")
    manifest, large = payload.pack(variables)
    with _transfer(connection, "push to") as transfer:
        ranks = transfer.choose_all("Not pushed to {}. Push again when the cluster has recovered.")
        if parts := payload.large_parts(manifest):
            transfer.ask(ranks, on_rank.transfer.make_room, parts)
            window = transfer.window_to(ranks)
            chunks = list(payload.chunks(parts, _WINDOW_BYTES if window else payload.CHUNK))
            for chunk in transfer.counting("Pushing", chunks):
                pieces = payload.pieces(large, chunk)
                if window:
                    window.write(pieces)
                data = None if window else b"".join(pieces)
                transfer.ask(ranks, on_rank.transfer.receive, chunk, data)
        transfer.run(ranks, on_rank.transfer.assign, manifest)


def pull(connection: HeadConnection, names: Sequence[str], rank: int | None) -> list[Any]:
    """For each name, a list by rank or the one rank's value. One out of reach gives None."""
    check_names(names, "pull")
    return _pull(connection, names, rank, is_expression=False)


def evaluate(connection: HeadConnection, expression: str, rank: int | None) -> Any:
    """As `pull`. With `rank`, the others evaluate it only if it turns out to need them."""
    return _pull(connection, [expression], rank, is_expression=True)[0]


def _pull(
    connection: HeadConnection, names: Sequence[str], rank: int | None, is_expression: bool
) -> list[Any]:
    from nbdist.transfer import payload

    chosen = None if rank is None else (read_rank(rank, "--rank"),)
    if chosen:
        check_ranks(chosen, len(connection.request(on_head.status.status).ranks), "--rank")
    with _transfer(connection, "" if is_expression else "pull from") as transfer:
        asked = chosen or transfer.choose_all("The lists have None for {}.")
        if is_expression and chosen and not connection.request(on_head.requests.has_outage):
            step = on_rank.transfer.offer_evaluated
            offers = [transfer.run(None, step, names[0], chosen[0])[chosen[0]]]
        else:
            offers = transfer.run(asked, on_rank.transfer.offer, names, not asked, is_expression)
        if None in offers and (is_expression or connection.request(on_head.requests.has_outage)):
            raise TransferError(
                "The expression needs the other ranks, and the process groups are down.\n"
                "Of a DTensor, take to_local(). See %nbdist status."
                if is_expression
                else "A DTensor cannot be gathered while the process groups are down.\nGive its "
                "to_local() a name in a cell with --ranks, and pull that. See %nbdist status."
            )
        if None in offers:
            if not chosen:  # the outage has just ended
                return pull(connection, names, rank)
            together = transfer.run(None, on_rank.transfer.offer_together, names, giver=chosen[0])
            offers = [together[chosen[0]]]
        manifests = [offer for offer in offers if offer is not None]
        if parts := [part for manifest in manifests for part in payload.large_parts(manifest)]:
            payload.require_memory(parts, 1, "Pull less at a time, or one rank's with --rank.")
        numbered = zip(asked or range(len(manifests)), manifests, strict=True)
        pulled = {number: _fetch(transfer, number, manifest) for number, manifest in numbered}
    if chosen:
        return [pulled[chosen[0]][name] for name in names]
    everyone = range(transfer.world_size or len(pulled))
    return [[pulled.get(number, {}).get(name) for number in everyone] for name in names]


def _fetch(transfer: _Transfer, rank: int, manifest: Manifest) -> dict[str, Any]:
    from nbdist.transfer import payload

    parts = payload.large_parts(manifest)
    large = payload.make_room(parts)
    window = transfer.window_to([rank]) if parts else None
    chunks = list(payload.chunks(parts, _WINDOW_BYTES if window else payload.CHUNK))
    for chunk in transfer.counting(f"Pulling from rank {rank}", chunks):
        (data,) = transfer.ask([rank], on_rank.transfer.fetch, chunk)
        if window:
            window.read_into(payload.pieces(large, chunk), _READERS)
        elif data is not None:
            payload.fill(payload.pieces(large, chunk), data)
    return payload.unpack(manifest, large)


def check_names(names: Collection[object], verb: str) -> None:
    if not names:
        raise OptionError(f"Nothing to {verb}.\nName the variables, as in %nbdist {verb} x y.")
    for name in names:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise OptionError(
                f"{verb} takes names of variables, and {name!r} is not one.\n"
                "Give the value a name first, and separate names by spaces."
            )


class _Transfer:
    def __init__(self, connection: HeadConnection, view: View) -> None:
        self._connection = connection
        self._view = view
        self._id = secrets.token_hex(8)
        self._window: SharedBuffer | None = None
        self.ranks_hold_parts = False
        self.world_size = 0  # known only during an outage
        self._involved: set[int] | None = set()  # None for all ranks

    def choose_all(self, warning: str) -> tuple[int, ...] | None:
        """None for all ranks. During an outage, those in reach, with a warning of the others."""
        if not self._connection.request(on_head.requests.begin_transfer):
            return None
        if not (found := operations.perform(self._connection, _RANKS_IN_REACH, self._view)):
            return None
        self.world_size, reached = found
        if missing := set(range(self.world_size)) - set(reached):
            fact = f"Cannot reach {name_ranks(missing)}: see %nbdist status."
            print(fact, warning.format(name_ranks(missing)), file=sys.stderr)
        return reached

    def _involve(self, ranks: Sequence[int] | None) -> None:
        if ranks is None:
            self._involved = None
        elif self._involved is not None:
            self._involved.update(ranks)

    def run(
        self,
        ranks: tuple[int, ...] | None,
        step: Callable[Concatenate[str, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[R]:
        """A step that runs the user's pickling code, and so can be interrupted."""
        self._involve(ranks)
        call = bind(step, self._id, *args, **kwargs)
        return operations.call_ranks(self._connection, call, self._view, CellOptions(ranks=ranks))

    def ask(
        self,
        ranks: Sequence[int] | None,
        step: Callable[Concatenate[str, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[R]:
        self._involve(ranks)
        self.ranks_hold_parts = True
        return self._connection.ask_ranks(bind(step, self._id, *args, **kwargs), ranks, math.inf)

    def window_to(self, ranks: Sequence[int] | None) -> SharedBuffer | None:
        """Memory shared with these ranks, if all of them are on this machine."""
        self._window = self._window or SharedBuffer.create(f"nbdist-{self._id}")
        if self._window and all(
            self.ask(ranks, on_rank.transfer.open_shared_buffer, self._window.address)
        ):
            return self._window
        return None

    def close(self) -> None:
        if self._window:
            self._window.close()
        if self.ranks_hold_parts:
            ranks = None if self._involved is None else sorted(self._involved)
            with contextlib.suppress(ClusterError):
                self._connection.ask_ranks(bind(on_rank.transfer.discard, self._id), ranks)

    def counting(self, title: str, chunks: Sequence[Any]) -> Iterator[Any]:
        for index, chunk in enumerate(chunks):
            self._view.say(f"{title}: {index / len(chunks):.0%}")
            yield chunk


@contextlib.contextmanager
def _transfer(connection: HeadConnection, verb: str) -> Iterator[_Transfer]:
    """Without a verb, the ranks' errors stay as a cell's are."""
    with open_view() as view:
        transfer = _Transfer(connection, view)
        try:
            yield transfer
        except BaseException as error:
            transfer.ranks_hold_parts = True  # some ranks may hold an offer
            if verb and isinstance(error, RankError) and error.failures:
                said = (f"Cannot {verb} {name_ranks(f.ranks)}. {f.message}" for f in error.failures)
                raise TransferError("\n".join(said)) from None
            raise
        finally:
            transfer.close()

"""The kernel's side of push and pull. Large values go in chunks, so no relay holds a whole one."""

from __future__ import annotations

import contextlib
import keyword
import math
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nbdist.display.views import View, open_view
from nbdist.errors import ClusterError, OptionError, RankError, TransferError
from nbdist.options import values
from nbdist.options.cell import check_ranks
from nbdist.text.ranges import LARGEST, name_ranks
from nbdist.transfer.shared_memory import SharedBuffer

if TYPE_CHECKING:
    from nbdist.cluster.cluster import Cluster
    from nbdist.transfer.payload import Manifest

read_rank = values.whole_number(0, LARGEST)

_WINDOW_BYTES = 32 * 2**20
_READERS = 4


def push(cluster: Cluster, variables: Mapping[str, Any]) -> None:
    from nbdist.transfer import payload

    check_names(variables, "push")
    manifest, large = payload.pack(variables)
    with _transfer(cluster, "push to") as transfer:
        if parts := payload.apart(manifest):
            transfer.ask("make_room", None, parts=parts)
            window = transfer.window_to(None)
            chunks = list(payload.chunks(parts, _WINDOW_BYTES if window else payload.CHUNK))
            for chunk in transfer.counting("Pushing", chunks):
                pieces = payload.pieces(large, chunk)
                if window:
                    window.write(pieces)
                data = None if window else b"".join(pieces)
                transfer.ask("receive", None, chunk=chunk, data=data)
        transfer.run("assign", None, manifest=manifest)


def pull(cluster: Cluster, names: Sequence[str], rank: int | None) -> list[Any]:
    """For each name, a list by rank or the one rank's value."""
    from nbdist.transfer import payload

    check_names(names, "pull")
    chosen = None if rank is None else (read_rank(rank, "--rank"),)
    if chosen:
        check_ranks(chosen, cluster.world_size, "--rank")
    with _transfer(cluster, "pull from") as transfer:
        manifests = transfer.run("offer", chosen, names=names, gather=not chosen)
        if chosen and manifests == [None]:
            together = transfer.run("offer_together", None, names=names, giver=chosen[0])
            manifests = [together[chosen[0]]]
        if parts := [part for manifest in manifests for part in payload.apart(manifest)]:
            payload.require_memory(parts, 1, "Pull less at a time, or one rank's with --rank.")
        numbered = zip(chosen or range(len(manifests)), manifests, strict=True)
        by_rank = [_fetch(transfer, number, manifest) for number, manifest in numbered]
    return [by_rank[0][name] if chosen else [each[name] for each in by_rank] for name in names]


def _fetch(transfer: _Transfer, rank: int, manifest: Manifest) -> dict[str, Any]:
    from nbdist.transfer import payload

    parts = payload.apart(manifest)
    large = payload.make_room(parts)
    window = transfer.window_to([rank]) if parts else None
    chunks = list(payload.chunks(parts, _WINDOW_BYTES if window else payload.CHUNK))
    for chunk in transfer.counting(f"Pulling from rank {rank}", chunks):
        (data,) = transfer.ask("fetch", [rank], chunk=chunk)
        if window:
            window.read_into(payload.pieces(large, chunk), _READERS)
        else:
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
    def __init__(self, cluster: Cluster, view: View) -> None:
        self._cluster = cluster
        self._view = view
        self._id = secrets.token_hex(8)
        self._window: SharedBuffer | None = None
        self.ranks_hold_parts = False

    def run(self, step: str, ranks: Sequence[int] | None, **kwargs: Any) -> list[Any]:
        """A step that runs the user's pickling code, and so can be interrupted."""
        function = f"nbdist.rank.transfer:{step}"
        return self._cluster.call(
            function, {"transfer": self._id, **kwargs}, self._view, ranks=ranks
        )

    def ask(self, step: str, ranks: Sequence[int] | None, **kwargs: Any) -> list[Any]:
        self.ranks_hold_parts = True
        function = f"nbdist.rank.transfer:{step}"
        return self._cluster.ask(function, {"transfer": self._id, **kwargs}, ranks, math.inf)

    def window_to(self, ranks: Sequence[int] | None) -> SharedBuffer | None:
        """Memory shared with these ranks, if all of them are on this machine."""
        self._window = self._window or SharedBuffer.create(f"nbdist-{self._id}")
        if self._window and all(self.ask("open_window", ranks, address=self._window.address)):
            return self._window
        return None

    def close(self) -> None:
        if self._window:
            self._window.close()
        if self.ranks_hold_parts:
            with contextlib.suppress(ClusterError):
                self.ask("discard", None)

    def counting(self, title: str, chunks: Sequence[Any]) -> Iterator[Any]:
        for index, chunk in enumerate(chunks):
            self._view.say(f"{title}: {index / len(chunks):.0%}")
            yield chunk


@contextlib.contextmanager
def _transfer(cluster: Cluster, verb: str) -> Iterator[_Transfer]:
    with open_view() as view:
        transfer = _Transfer(cluster, view)
        try:
            yield transfer
        except BaseException as error:
            transfer.ranks_hold_parts = True  # some ranks may hold an offer
            if isinstance(error, RankError) and error.failures:
                said = (f"Cannot {verb} {name_ranks(f.ranks)}. {f.message}" for f in error.failures)
                raise TransferError("\n".join(said)) from None
            raise
        finally:
            transfer.close()

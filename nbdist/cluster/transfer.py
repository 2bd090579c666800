"""The kernel's side of push and pull. Large values go in chunks, so no relay holds a whole one."""

from __future__ import annotations

import contextlib
import keyword
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nbdist.display.views import View, open_view
from nbdist.errors import ClusterError, OptionError, RankError, TransferError
from nbdist.options import values
from nbdist.options.cell import check_ranks
from nbdist.ranges import LARGEST, name_ranks

if TYPE_CHECKING:
    from nbdist.cluster.cluster import Cluster

read_rank = values.whole_number(0, LARGEST)


def push(cluster: Cluster, variables: Mapping[str, Any]) -> None:
    from nbdist import parcel

    check_names(variables, "push")
    manifest, large = parcel.pack(variables)
    sizes = parcel.sizes(manifest)
    with _transfer(cluster, "push to") as transfer:
        if sizes:
            transfer.ask("make_room", None, sizes=sizes)
        for chunk in transfer.counting("Pushing", list(parcel.chunks(sizes))):
            transfer.ask("receive", None, chunk=chunk, data=parcel.read_chunk(large, chunk))
        transfer.run("assign", None, manifest=manifest)


def pull(cluster: Cluster, names: Sequence[str], rank: int | None) -> list[Any]:
    """For each name, a list by rank or the one rank's value."""
    from nbdist import parcel

    check_names(names, "pull")
    chosen = None if rank is None else (read_rank(rank, "--rank"),)
    if chosen:
        check_ranks(chosen, cluster.world_size, "--rank")
    by_rank = []
    with _transfer(cluster, "pull from") as transfer:
        manifests = transfer.run("offer", chosen, names=names)
        for number, manifest in zip(chosen or range(len(manifests)), manifests, strict=True):
            sizes = parcel.sizes(manifest)
            large = [bytearray(size) for size in sizes]
            title = f"Pulling from rank {number}"
            for chunk in transfer.counting(title, list(parcel.chunks(sizes))):
                parcel.write_chunk(large, chunk, *transfer.ask("fetch", [number], chunk=chunk))
            by_rank.append(parcel.unpack(manifest, large))
    return [by_rank[0][name] if chosen else [each[name] for each in by_rank] for name in names]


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
        self.used_chunks = False

    def run(self, step: str, ranks: Sequence[int] | None, **kwargs: Any) -> list[Any]:
        """A step that runs the user's pickling code, and so can be interrupted."""
        function = f"nbdist.rank.transfer:{step}"
        return self._cluster.call(
            function, {"transfer": self._id, **kwargs}, self._view, ranks=ranks
        )

    def ask(self, step: str, ranks: Sequence[int] | None, **kwargs: Any) -> list[Any]:
        self.used_chunks = True
        answers: list[Any] = self._cluster.request(
            "nbdist.head.requests:ask_ranks",
            function=f"nbdist.rank.transfer:{step}",
            kwargs={"transfer": self._id, **kwargs},
            ranks=ranks,
        )
        return answers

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
            transfer.used_chunks = True  # some ranks may hold an offer
            if isinstance(error, RankError) and error.failures:
                said = (f"Cannot {verb} {name_ranks(f.ranks)}. {f.message}" for f in error.failures)
                raise TransferError("\n".join(said)) from None
            raise
        finally:
            if transfer.used_chunks:
                with contextlib.suppress(ClusterError):
                    transfer.ask("discard", None)

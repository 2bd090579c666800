"""A start or a restart: what could spoil an automatic save is said now, and not at the deadline."""

import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from nbdist.errors import Error, OptionError
from nbdist.head.automatic import autosave, release, writing
from nbdist.head.backups import load_command
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.state import HeadState
from nbdist.head.waiting import outcomes_of, wait_for_ranks
from nbdist.options.cluster import ClusterOptions
from nbdist.protocol.status import KernelOrigin
from nbdist.rank.api import on_rank
from nbdist.saves import folders
from nbdist.text import units

_ANSWER_S = 10.0


async def start(
    head: Head,
    operation: Operation,
    options: ClusterOptions,
    origin: KernelOrigin,
    starting: Callable[[], Awaitable[None]],
) -> None:
    vigil = head.vigil
    beside = os.path.join(origin.folder, f"nbdist-save-{head.id}") if options.release_idle else ""
    if folder := options.autosave or beside:
        flag = "--autosave" if options.autosave else "--release-idle"
        await asyncio.to_thread(_check, Path(folder), flag)
        vigil.saver = vigil.saver or head.tasks.start(autosave.save_when_due(head))
    ranks = head.ranks.all
    try:
        await starting()
    finally:
        if head.ranks.all is not ranks:  # a refusal keeps them
            await vigil.watches.cancel()
            head.news = [n for n in head.news if n.text not in (vigil.outcome, vigil.refusal)]
            vigil.begin_anew()
            vigil.release, vigil.size = None, 0
    vigil.folder = folder
    if options.autosave:
        vigil.watches.start(autosave.watch_time_limit(head))
        vigil.watches.start(autosave.measure(head))
    if options.release_idle:
        vigil.watches.start(release.release_when_idle(head, options.release_idle))
    if folder and head.state is HeadState.READY:
        await _tell(head, operation, folder)


def _check(folder: Path, flag: str) -> None:
    try:
        folders.check_usable(folder)
        with _probe(folder):
            pass
    except OSError as error:
        fix = "Name a folder that you can write to with --autosave."
        raise OptionError(f"{flag} cannot save to {folder}: {error.strerror}.\n{fix}") from None
    except Error as error:
        raise OptionError(f"{flag} cannot save there. {error}") from None


def _probe(folder: Path) -> "tempfile._TemporaryFileWrapper[bytes]":
    """A file in the folder, or where that would be made."""
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    return tempfile.NamedTemporaryFile(prefix=".nbdist-probe-", dir=nearest)


async def _tell(head: Head, operation: Operation, folder: str) -> None:
    ranks = head.ranks.all
    head.ranks.ask(ranks, on_rank.belongings.settle_in)
    with contextlib.suppress(OSError), _probe(Path(folder)) as probe:
        seen = head.ranks.ask(ranks, on_rank.saves.steps.sees, Path(probe.name))
        await wait_for_ranks(seen, _ANSWER_S, None)
        if blind := {rank.node.host for rank, sees in outcomes_of(seen).items() if not sees}:
            operation.note(
                f"No automatic save can be made: {folder} is not shared with "
                f"{', '.join(sorted(blind))}. Restart with --autosave DIR, on a file system that "
                "all nodes and the notebook have.",
                warning=True,
            )
    if not head.options.autosave:
        operation.note(f"--release-idle will save to {folder}. --autosave DIR chooses another.")
    elif found := await writing.look(folder):
        if not head.backups.summary or head.backups.summary.saved_at <= found.saved_at:
            head.backups.save = folder
            await writing.note_save(head, is_whole=False)
        ago = units.age(max(0.0, time.time() - found.saved_at))
        operation.note(
            f"There is a save in {folder}: {units.size(found.size)} from "
            f"{units.count(found.world_size, 'rank')}, written {ago} ago. These ranks are empty. "
            f"To load it: {load_command(folder)}"
        )
        if kept := await writing.set_aside(folder):
            operation.note(f"An earlier one is kept in {kept[-1].folder}.")
    elif await asyncio.to_thread(folders.has_save, Path(folder)):
        why = f"{load_command(folder)} says why"
        operation.note(f"There is a save in {folder}, but it cannot be read: {why}.", warning=True)

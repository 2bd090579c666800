"""An automatic save, which never costs an earlier one that has more, and the head's note of it."""

import asyncio
import contextlib
import glob
import time
from collections.abc import Mapping

from nbdist.errors import Error
from nbdist.head import mending
from nbdist.head.automatic.margin import rate_of
from nbdist.head.backups import load_command
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.recovery import deaths, heal
from nbdist.head.saves import reports, saving
from nbdist.head.snapshots import rollback
from nbdist.head.waiting import gather_ranks
from nbdist.protocol.belongings import Belongings
from nbdist.protocol.status import WAY_BACK_FILE, Note, SaveStatus
from nbdist.rank.api import on_rank
from nbdist.system.tasks import BackgroundTasks
from nbdist.text import units

_ANSWER_S = 30.0
_RELAY_S = 0.1


async def survey(head: Head) -> dict[int, Belongings]:
    ranks = [rank for rank in head.ranks.all if rank.in_reach]
    found = await gather_ranks(head.ranks.ask(ranks, on_rank.belongings.survey), _ANSWER_S, None)
    return {rank.number: each for rank, each in zip(ranks, found, strict=True)}


async def look(folder: str) -> SaveStatus | None:
    return await asyncio.to_thread(saving.find, folder)


async def set_aside(folder: str) -> list[SaveStatus]:
    """The saves in DIR.1, DIR.2 and so on, oldest first. The numbers may have gaps."""
    beside = await asyncio.to_thread(glob.glob, f"{glob.escape(folder)}.*")
    found = [await look(each) for each in beside if each.removeprefix(f"{folder}.").isdigit()]
    return sorted(filter(None, found), key=lambda save: save.saved_at)


async def note_save(head: Head, is_whole: bool) -> None:
    """After a save or a load. `is_whole`: the ranks and that save now have the same variables."""
    vigil, found = head.vigil, await look(head.backups.save)
    head.backups.summary = found
    is_whole &= not head.backups.is_save_named
    if found and is_whole and found.folder == vigil.folder:
        vigil.left_out = frozenset()
        vigil.ancestor, vigil.cells, vigil.generation = found.saved_at, head.cells, head.generation
        vigil.since = time.monotonic()
        vigil.changed, vigil.failed, vigil.cause, vigil.outcome = False, False, "", ""
        with contextlib.suppress(Error):  # the save stands, even if a rank has just died
            vigil.models = _models(await survey(head))
    leave_word(head)


def _models(found: Mapping[int, Belongings]) -> dict[str, str]:
    return {name: cell for each in found.values() for name, cell in each.models.items()}


def leave_word(head: Head) -> None:
    """For the kernel, which cannot ask a head that has ended."""
    word = head.vigil.outcome if head.vigil.failed else ""
    if save := head.backups.save:
        word = f"On new ranks, {load_command(save)} brings back the last save. {word}".rstrip()
    with contextlib.suppress(OSError):
        (head.folder / WAY_BACK_FILE).write_text(word, "utf-8", "surrogateescape")


async def write(head: Head, shown: Operation | None, only_if_whole: bool = False) -> str:
    """Within a turn. Gives a report, or nothing if the ranks have no variables."""
    vigil, relay, turn = head.vigil, BackgroundTasks(), head.running
    # An operation of its own, since that of the stopped cell has been interrupted.
    operation = head.running = head.new_operation(unattended=True)
    if shown:
        relay.start(_relay(operation, shown))
    vigil.is_saving = True
    try:
        healed = ""
        if head.backups.owed_rollback:  # or half of an atomic cell would be saved
            await rollback.rollback(head, operation)
        elif dead := deaths.describe([rank for rank in head.ranks.all if not rank.alive]):
            await mending.make_ready(head, operation)  # the others may have replicas
            healed = f"{dead}\n{await heal.heal(head, operation)}"
        found = await survey(head)
        if not any(each.names for each in found.values()):
            if healed:
                head.keep_for_next_cell(Note(healed, warning=True))
            return ""
        outdated = head.backups.load_hint() if head.backups.save else head.backups.way_back(())
        report = await _write(head, operation, found, only_if_whole)
        return f"{report}\n{healed.replace(outdated, head.backups.load_hint())}".rstrip()
    finally:
        vigil.is_saving, head.running = False, turn
        relay.cancel()


async def _write(
    head: Head, operation: Operation, found: Mapping[int, Belongings], only_if_whole: bool
) -> str:
    vigil, earlier = head.vigil, await look(head.vigil.folder)
    names = {name for each in found.values() for name in each.names}
    had = set(earlier.names if earlier else ())
    # Only then is the earlier save an older state of these very variables.
    goes_on = bool(earlier and earlier.saved_at == vigil.ancestor and had <= names)
    goes_on &= vigil.models.items() <= _models(found).items()  # none was built anew
    # A heal may have left an empty rank, or a tensor half reduced.
    goes_on &= vigil.generation == head.generation and all(rank.alive for rank in head.ranks.all)

    def is_better(left_out: Mapping[str, str]) -> bool:
        return not (goes_on and had.intersection(left_out) <= vigil.left_out)

    saved = await saving.write(
        head, operation, vigil.folder, only_if_whole=only_if_whole, keep_earlier=is_better
    )
    manifest = saved.manifest
    vigil.rate = rate_of(manifest.size, saved.seconds) or vigil.rate
    await note_save(head, is_whole=True)
    vigil.saved_at, vigil.left_out = time.monotonic(), frozenset(manifest.left_out)

    lines = [f"The save has {units.size(manifest.size)}, and took {saved.seconds:.1f} s."]
    lines += reports.describe_unsaved(manifest)
    if refill := reports.describe_lost(manifest):
        lines.append(f"After a load, {refill}")
    if kept := saved.earlier:
        vigil.set_aside = f"The save that was in {vigil.folder} is kept: {load_command(kept)}"
        lines.append(vigil.set_aside)
    return "\n".join(lines)


async def _relay(operation: Operation, shown: Operation) -> None:
    """Jupyter sends one interrupt before it ends a kernel, so it takes two to give a save up."""
    before = shown.interrupts
    while True:
        asked = shown.interrupts - before
        hint = " Interrupt again to give it up." * (asked == 1)
        shown.say(f"{operation.status or 'Saving'}{hint}")
        if asked > 1 + operation.interrupts:
            operation.interrupt(shown=0)
        await asyncio.sleep(_RELAY_S)

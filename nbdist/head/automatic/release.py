"""--release-idle: saving and giving the nodes back, and starting again for the next cell."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace

from nbdist.errors import ClusterError, Error, Interrupted, StartError
from nbdist.head import status
from nbdist.head.automatic import writing
from nbdist.head.backups import load_command
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.recovery.drift import listed
from nbdist.head.saves import loading
from nbdist.head.startup import start
from nbdist.head.state import HeadState, log
from nbdist.head.vigil import Release
from nbdist.head.waiting import gather_ranks, wait_for_ranks
from nbdist.options.cell import CellOptions
from nbdist.protocol.belongings import Belongings
from nbdist.protocol.status import ClusterStatus, Note, SaveStatus
from nbdist.rank.api import on_rank
from nbdist.text import units
from nbdist.text.ranges import name_ranks

_TICK_S = 0.25
_THEN = "Once that is mended or deleted, it releases them after the next idle time."
_ANSWER_S = 10.0


async def release_when_idle(head: Head, idle: float) -> None:
    """For ever."""
    vigil, tried_at = head.vigil, 0.0
    while True:
        await asyncio.sleep(_TICK_S)
        if head.running or not head.has_ranks:
            continue
        if time.monotonic() - max(vigil.used_at, tried_at) < idle:
            continue
        async with head.turn_of(head.new_operation(unattended=True)):
            try:
                await _release(head, idle)
                vigil.refusal = ""
            except (Error, Interrupted) as error:
                _refuse(head, f"--release-idle has not released the idle ranks. {error}\n{_THEN}")
        tried_at = time.monotonic()


def _refuse(head: Head, text: str) -> None:
    if text != head.vigil.refusal:
        log.info("The ranks are idle, and cannot be released")
        head.news = [note for note in head.news if note.text != head.vigil.refusal]
        head.keep_for_next_cell(Note(text, warning=True))
    head.vigil.refusal = text


async def _release(head: Head, idle: float) -> None:
    vigil, used_at = head.vigil, head.vigil.used_at
    if not vigil.release:  # or else a load has failed, and these ranks have nothing to save
        head.require_healthy()
        found = await writing.survey(head)
        if obstacle := _obstacle(head, found):
            raise ClusterError(obstacle)
        vigil.set_aside = ""
        has_saved = await writing.write(head, None, only_if_whole=True)
        if vigil.set_aside:
            head.keep_for_next_cell(Note(vigil.set_aside))
        ambient = () if has_saved or not head.cells else await _read_ambient(head)
        was = await status.status(head)
        if head.queued or vigil.used_at != used_at or head.state is not HeadState.READY:
            return  # the user is back
        vigil.release = Release(
            fact=f"No cell had run for {units.age(idle)}, so {_given_back(was)}.",
            save=head.backups.summary if has_saved else None,
            was=was,
            cells=head.cells,
            surroundings=[found[number].surroundings for number in sorted(found)],
            had_snapshot=bool(was.snapshot and not was.snapshot.is_lost),
            ambient=ambient,
        )
    await _give_back(head, vigil.release)


async def _read_ambient(head: Head) -> list[bytes]:
    """A cell may have set a seed, and no variable."""
    asked = head.ranks.call(head.ranks.all, on_rank.image.ambient.read)
    return await gather_ranks(asked, _ANSWER_S, None)


def _obstacle(head: Head, found: Mapping[int, Belongings]) -> str:
    if dead := [rank.number for rank in head.ranks.all if not rank.alive]:
        return f"A save would lack {name_ranks(dead)}, which died. {head.way_back()}"
    if head.controller:
        return "cluster.client is in use, and would lose its engines. A restart ends that."
    if busy := [number for number, each in found.items() if each.at_work]:
        what = found[busy[0]].at_work[0]
        return f"Your code still runs on {name_ranks(busy)}, as in {what}."
    if only_there := _only_in_snapshot(head, found):
        return (
            f"The snapshot would be lost, and only it has {listed(only_there)}. "
            "Run %nbdist rollback, or %nbdist snapshot --drop."
        )
    if head.backend == "none" and any(each.has_group for each in found.values()):
        return "With --backend none, new ranks would lack the process group that you have made."
    return ""


def _only_in_snapshot(head: Head, found: Mapping[int, Belongings]) -> list[str]:
    """What new ranks have never had. The ranks that took it have deleted what they lack."""
    snapshot = head.backups.snapshot
    if not snapshot or snapshot.is_lost:
        return []
    new = [found[rank.number] for rank in head.ranks.all if rank.slot not in snapshot.filled]
    had = {name for each in found.values() for name in each.names}
    return [name for name in snapshot.names if name not in had] if new else []


def _given_back(was: ClusterStatus) -> str:
    if ours := [job.id for job in was.jobs if job.ours]:
        return f"Slurm job{'s' * (len(ours) > 1)} {', '.join(ours)} and the ranks were released"
    stays = f" (Slurm job {was.jobs[0].id} is your own, and goes on)" if was.jobs else ""
    gpus = " and their GPUs" * any(rank.device != "cpu" for rank in was.ranks)
    return f"the ranks{gpus} were released{stays}"


async def _give_back(head: Head, release: Release) -> None:
    head.drop_ranks()
    head.enter(HeadState.RELEASED, release.describe())
    head.backups.snapshot, head.nodes.failure = None, ""
    head.vigil.outcome, head.vigil.failed = "", False
    await head.nodes.give_back()


async def wake(head: Head, operation: Operation, release: Release) -> None:
    """Raises unless the ranks have all that they had, so that nothing runs on empty ones."""
    lost = " The snapshot was lost with the ranks' memory." * release.had_snapshot
    release.save = release.save and await _follow(release.save)
    loads = f", and loading {release.save.folder}" if release.save else ""
    operation.note(f"{release.fact} Starting again{loads}.{lost}")
    try:
        if not head.has_ranks:
            await _start_again(head, operation, release)
        loaded = await _load(head, operation, release)
    except (Error, Interrupted) as error:
        save = release.save
        is_there = save and await writing.look(save.folder) == save
        stays = f"The save stays in {save.folder}. " if save and is_there else ""
        text = (
            f"{error}\nNothing was run. {stays}The next cell tries again, and %nbdist restart "
            "gives empty ranks."
        )
        kind = next((k for k in (Interrupted, StartError) if isinstance(error, k)), ClusterError)
        raise kind(text) from None
    head.vigil.release = None
    if release.save and loaded:
        if not loaded.exact:
            raise ClusterError(
                f"The new ranks did not get everything back, so nothing was run.\n{loaded.report}\n"
                f"Build what is missing, and then run {load_command(release.save.folder)}"
            )
        await writing.note_save(head, is_whole=True)
        operation.note(loaded.report)


async def _follow(save: SaveStatus) -> SaveStatus:
    """Another cluster with the same --autosave may have moved it to a numbered folder."""
    if await writing.look(save.folder) == save:
        return save
    moved = await writing.set_aside(save.folder)
    return next((each for each in moved if replace(each, folder=save.folder) == save), save)


async def _start_again(head: Head, operation: Operation, release: Release) -> None:
    assert head.nodes.launcher
    origin, path = head.nodes.launcher.origin, head.forkserver_config.import_path
    try:
        await start.start(head, operation, head.options, origin, path, CellOptions())
    except (Error, Interrupted):
        await _give_back(head, release)
        raise
    head.cells = release.cells
    head.vigil.begin_anew()
    await wait_for_ranks(
        head.ranks.ask(head.ranks.all, on_rank.belongings.settle_in), _ANSWER_S, None
    )


async def _load(head: Head, operation: Operation, release: Release) -> loading.Loaded | None:
    around, ranks = release.surroundings, head.ranks.all
    moving = {
        rank: head.ranks.call([rank], on_rank.belongings.move_into, each)[rank]
        for rank in ranks
        for each in [around[rank.number if len(around) == len(ranks) else 0]]
    }
    for trouble in filter(None, await gather_ranks(moving, head.options.start_timeout, operation)):
        operation.note(trouble, warning=True)
    if len(release.ambient) == len(ranks):
        restoring = {
            rank: head.ranks.call([rank], on_rank.image.ambient.restore, state)[rank]
            for rank, state in zip(ranks, release.ambient, strict=True)
        }
        await gather_ranks(restoring, head.options.start_timeout, operation)
    if not release.save:
        return None
    if await writing.look(release.save.folder) not in (None, release.save):
        raise ClusterError(
            f"{release.save.folder} now holds another save than the one that these ranks left."
        )
    path = head.forkserver_config.import_path
    return await loading.read(head, operation, release.save.folder, import_path=path)

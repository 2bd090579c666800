"""`%nbdist save`: the ranks write a new save beside the earlier one, which it then replaces."""

import asyncio
import json
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nbdist.errors import Error, Interrupted
from nbdist.head.backups import load_command
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.recovery.drift import listed
from nbdist.head.saves import merging, reports, steps
from nbdist.head.saves.merging import Offers
from nbdist.head.snapshots.messages import with_line
from nbdist.head.snapshots.steps import before_capture
from nbdist.head.waiting import outcomes_of, wait_for_ranks
from nbdist.protocol.rpc import bind
from nbdist.protocol.standing import TORN
from nbdist.protocol.status import SaveStatus
from nbdist.rank.api import on_rank
from nbdist.saves import folders
from nbdist.saves.files import SaveError, SaveFiles, cannot_write
from nbdist.saves.manifest import SaveManifest
from nbdist.text import units
from nbdist.text.ranges import name_ranks
from nbdist.version import __version__

_ESTIMATE_S = 20.0


@dataclass(frozen=True)
class Saved:
    report: str
    manifest: SaveManifest
    seconds: float
    earlier: str = ""  # where the save that it has replaced is now


def find(folder: str) -> SaveStatus | None:
    """None too if its manifest cannot be read."""
    if not (found := _manifest_in(Path(folder))):
        return None
    return SaveStatus(folder, found.saved_at, found.size, found.world_size, tuple(found.variables))


def _manifest_in(folder: Path) -> SaveManifest | None:
    try:
        return folders.open_save(folder, check=False)[1]
    except (SaveError, OSError):
        return None


async def estimate(head: Head) -> int | None:
    """The bytes that a save would write. None unless all ranks are free to say."""
    if not all(rank.in_reach and not rank.run for rank in head.ranks.all):
        return None
    asked = head.ranks.call(head.ranks.all, on_rank.saves.writing.measure)
    await wait_for_ranks(asked, _ESTIMATE_S, None)
    if len(answers := outcomes_of(asked)) < len(asked):
        return None
    distinct = {pair for sizes, _ in answers.values() for pair in sizes.items()}
    return sum(size for _, size in distinct) + sum(rest for _, rest in answers.values())


async def save(head: Head, operation: Operation, folder: str, names: Sequence[str]) -> str:
    return (await write(head, operation, folder, names)).report


async def write(
    head: Head,
    operation: Operation,
    folder: str,
    names: Sequence[str] = (),
    *,
    only_if_whole: bool = False,
    keep_earlier: bool | Callable[[Mapping[str, str]], bool] = False,
) -> Saved:
    """`keep_earlier` leaves the save that it replaces in a numbered folder beside it.

    A function decides that from what is left out.
    """
    began, interrupts, path = time.monotonic(), operation.interrupts, Path(folder)
    files, had_save, earlier = None, False, ""
    try:
        await asyncio.to_thread(folders.check_usable, path)
        had_save = await asyncio.to_thread(folders.has_save, path)
        await before_capture(head, operation)
        offering = bind(on_rank.saves.writing.offer, names)
        offers = await steps.take(head, operation, "Looking through the variables", offering)
        before = await asyncio.to_thread(_manifest_in, path)
        had = list(before.variables if before else ())
        whole = [name for name in had if before and before.variables[name].is_everywhere]
        lost = _lost(head, offers, whole)
        left_out = _gaps(offers, names)
        left_out |= {name: f"lost on the replaced {name_ranks(e)}" for name, e in lost.items()}
        if before and not keep_earlier:
            _protect(whole, offers, left_out, lost)
        if left_out and only_if_whole:
            raise SaveError(f"A save would leave out {reports.with_reasons(left_out)}.")
        files = await asyncio.to_thread(folders.begin, path)
        manifest = await _write_draft(head, operation, files, offers, left_out, lost, bool(names))
        if operation.interrupts > interrupts:
            raise Interrupted("Interrupted.")
        gone = [each for each in had if each not in manifest.variables]
        keeps = keep_earlier(left_out) if callable(keep_earlier) else keep_earlier
        if (had_save and keeps) or (before and before.models.intersection(gone)):
            earlier = str(await asyncio.to_thread(folders.set_aside, path))
        await asyncio.to_thread(folders.commit, files)
    except (Error, Interrupted, OSError) as error:
        raise await asyncio.to_thread(_give_up, path, files, error, had_save) from None
    finally:
        head.ranks.call((e for e in head.ranks.all if e.in_reach), on_rank.saves.writing.forget)
        operation.say("")
    head.backups.note_save(folder, manifest, earlier)
    seconds = time.monotonic() - began
    lines = [
        f"Saved {units.count(len(manifest.variables), 'variable')} of "
        f"{units.count(len(offers), 'rank')} to {folder}: {units.size(manifest.size)} in "
        f"{units.duration(seconds)}. {load_command(folder)} brings them back.",
        *reports.describe_unsaved(manifest),
    ]
    if earlier or gone:
        also = f" also had {listed(gone)}" if gone else ""
        fate = f"is now in {earlier}" if earlier else "has been replaced"
        lines.append(f"The earlier save{also}{', and' * bool(gone)} {fate}.")
    return Saved("\n".join(lines), manifest, seconds, earlier)


def _gaps(offers: Offers, names: Sequence[str]) -> dict[str, str]:
    """What a load would not give back. Raises if a name has been asked for in vain."""
    left_out = merging.merge_reasons({rank: each.left_out for rank, each in offers.items()})
    kept = {name for offer in offers.values() for name in offer.variables}
    if unknown := [name for name in names if name not in kept and name not in left_out]:
        raise SaveError(f"No rank has a variable named {listed(unknown)}.")
    if refused := {name: left_out[name] for name in names if name not in kept}:
        raise SaveError(f"Cannot save {reports.with_reasons(refused)}.")
    holes = {
        rank: {name: f"it holds {' and '.join(e.holes)}" for name, e in some if e.holes}
        for rank, some in ((rank, each.variables.items()) for rank, each in offers.items())
    }
    return merging.merge_reasons(holes) | left_out


def _lost(head: Head, offers: Offers, earlier: Collection[str]) -> dict[str, list[int]]:
    """What replaced ranks lack, of the models, of the earlier save and of what all others have."""
    replaced = [rank.number for rank in head.ranks.all if rank.replaced]
    others = [offer.variables for rank, offer in offers.items() if rank not in replaced]
    lost = {}
    for name, each in {name: e for some in others for name, e in some.items()}.items():
        lacking = [rank for rank in replaced if name not in offers[rank].variables]
        if lacking and (each.has_models or name in earlier or all(name in e for e in others)):
            lost[name] = lacking
    return lost


def _protect(
    earlier: Collection[str], offers: Offers, left_out: Mapping[str, str], lost: Collection[str]
) -> None:
    """Raises if a failure has made this save worse than the one that it would replace."""
    harm = {n: why for n, why in left_out.items() if TORN in why or (n in lost and n in earlier)}
    if harm or not any(each.variables for each in offers.values()):
        cause = f"it lacks {reports.with_reasons(harm)}" if harm else "the ranks are empty"
        raise SaveError(
            f"This save would replace a better one: {cause}.\n"
            "Load that one, mend the variables, or save to another folder."
        )


async def _write_draft(
    head: Head,
    operation: Operation,
    files: SaveFiles,
    offers: Offers,
    left_out: Mapping[str, str],
    lost: Mapping[str, Sequence[int]],
    is_named: bool,
) -> SaveManifest:
    status = f"Saving to {files.folder}"
    await steps.require_shared(head, operation, files.folder, files.draft)
    writers = await asyncio.to_thread(merging.choose_writers, offers)
    writing = bind(on_rank.saves.writing.write, files, writers)
    written = (await steps.take(head, operation, status, writing)).values()
    records = {digest: record for each in written for digest, record in each.records.items()}
    listed_files = {name: line for each in written for name, line in each.files.items()}

    def write_tables() -> SaveManifest:
        shared = json.dumps({digest: records[digest] for digest in writers}).encode()
        keys = merging.merge_keys(offers, records).to_json()
        for name, content in ((files.shared, shared), (files.keys, keys)):
            listed_files[name] = files.write(name, content)
        return SaveManifest(
            saved_at=time.time(),
            world_size=len(offers),
            cells=head.cells,
            platform=offers[0].platform,
            variables=merging.merge_variables(offers),
            holders=merging.merge_holders(offers),
            left_out=left_out,
            files=listed_files,
            nbdist=__version__,
            is_named=is_named,
            lost=lost,
        )

    manifest = await asyncio.to_thread(write_tables)
    await steps.take(head, operation, status, bind(on_rank.saves.writing.describe, files))
    await asyncio.to_thread(folders.prepare, files, manifest)
    return manifest


def _give_up(
    folder: Path, files: SaveFiles | None, error: Error | Interrupted | OSError, had_save: bool
) -> BaseException:
    is_overtaken = files and not isinstance(error, Interrupted) and folders.is_overtaken(files)
    if files:
        folders.abandon(files)
    if is_overtaken:
        return SaveError(
            f"Another cluster has begun to save to {folder}, so this save was given up.\n"
            "Give each cluster a folder of its own."
        )
    error = cannot_write(folder, error) if isinstance(error, OSError) else error
    return with_line(error, "Nothing was saved." + " The earlier save is as it was." * had_save)

"""Finds the commands that give new ranks their variables, and that make replicas equal again."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from nbdist.errors import ClusterError, Failure
from nbdist.head import mismatches
from nbdist.head.hangs.messages import agree, fold
from nbdist.head.hangs.root_errors import began_on
from nbdist.head.head import Head
from nbdist.head.lineage import Legacy
from nbdist.head.operation import Operation
from nbdist.head.ranks import Rank
from nbdist.head.recovery import drift, kinship
from nbdist.head.recovery.refill_plan import beyond_refill, variable_of
from nbdist.head.waiting import Answers, GivenUp, T, outcomes_of, wait_for_ranks
from nbdist.protocol.recovery import Rescued
from nbdist.protocol.replicas import Difference, Holdings, Marks
from nbdist.rank.api import on_rank
from nbdist.text.ranges import name_ranks
from nbdist.values.outline import Tolerance

_MARK_S = 0.25  # how long the marks may delay the end of a cell
_PATIENCE_S = 1.0  # an interrupt before this is meant for the cell
_SURVEY_S = 600.0
_MOST_MEASURED, _MOST_LABELS = 4, 32


def before_cell(head: Head) -> None:
    """Have the ranks note how their models stand, unless they have since their last run."""
    _mark(head)


async def after_cell(head: Head) -> None:
    """After one that has passed. A rank may die before the next."""
    await wait_for_ranks(_mark(head), _MARK_S, None)


def _mark(head: Head) -> Answers[Marks]:
    lineage = head.lineage
    if lineage.marked == _runs(head):
        return {}

    def keep(rank: Rank, answer: asyncio.Future[Marks]) -> None:
        if not answer.exception():
            lineage.marks[rank] = answer.result()

    lineage.marked = _runs(head)
    answers = head.ranks.call(head.ranks.all, on_rank.recovery.history.mark)
    for rank, answer in answers.items():
        answer.add_done_callback(partial(keep, rank))
    return answers


def _runs(head: Head) -> list[tuple[Rank, int]]:
    return [(rank, rank.runs) for rank in head.ranks.all]


async def on_drift(
    head: Head,
    operation: Operation,
    distrusted: Collection[int] = (),
    communicated: bool = True,
    failures: Mapping[int, Failure] | None = None,
) -> str:
    """What differs that should not, and the lines that mend it. Empty if nothing does.

    A distrusted rank's weights may be wrong, so it is copied from only if all are. After a
    cell that has not communicated, large models are read only if it seems to have changed them.
    """
    lineage, ranks = head.lineage, head.ranks
    ranks.call([ranks.all[number] for number in distrusted], on_rank.recovery.history.distrust)
    try:
        if not (communicated or lineage.troubled):
            worth = ranks.call(ranks.all, on_rank.recovery.history.worth_comparing)
            if not any((await _values(head, operation, worth)).values()):
                return ""
        lineage.troubled = True
        sentences, repairs = drift.find(await survey(head, operation), began_on(failures or {}))
        for repair in repairs[:_MOST_MEASURED]:
            await _measure(head, operation, repair)
    except ClusterError as error:
        head.require_healthy()
        reason = str(error).strip().splitlines()[-1]
        return f"The replicas were not compared, and may differ. {reason}"
    lineage.troubled = bool(sentences or repairs)
    return drift.describe(sentences, repairs, len(ranks.all))


async def survey(head: Head, operation: Operation) -> dict[int, Holdings]:
    ranks = head.ranks
    aliases = await _values(
        head, operation, ranks.call(ranks.all, on_rank.recovery.variables.aliases)
    )
    ranks.call(ranks.all, on_rank.recovery.variables.avoid, kinship.unsteady_names(aliases))
    answers = ranks.call(ranks.all, on_rank.recovery.replicas.survey)
    return await _values(head, operation, answers)


async def _measure(head: Head, operation: Operation, repair: drift.Repair) -> None:
    name, number, labels = repair.example()
    pair = head.ranks.all[repair.source], head.ranks.all[number]
    wait = partial(_values, head, operation)
    try:
        held = head.ranks.call(pair, on_rank.recovery.replicas.hold, name, labels[:_MOST_LABELS])
        layouts = await wait(held)
        theirs, ours = (layouts.get(rank.number, {}) for rank in pair)
        keys = [key for key, layout in ours.items() if theirs.get(key) == layout]
        found = await mismatches.measure(head, wait, *pair, keys, Tolerance())
    finally:
        head.ranks.call(pair, on_rank.summaries.blocks.hold, {})
    if any(each.largest for each in found.values()):
        label = max(found, key=lambda key: found[key].largest)
        complete = all(each.complete for each in found.values())
        repair.gap = Difference(label, found[label].largest, complete)


async def _values(head: Head, operation: Operation, answers: Answers[T]) -> dict[int, T]:
    """By rank. An interrupt ends the wait and costs no rank. One that has died is left out."""
    if await wait_for_ranks(answers, _PATIENCE_S, None):
        seen = operation.interrupts
        operation.say("Comparing the replicas. Interrupt to skip that")
        late = await wait_for_ranks(answers, _SURVEY_S, operation)
        operation.say("")
        if late:
            head.ranks.ask(late, on_rank.recovery.replicas.give_up)
            silent = f"There was no answer from {name_ranks(rank.number for rank in late)}."
            raise GivenUp("It was interrupted." if operation.interrupts > seen else silent)
    for rank, answer in answers.items():
        if rank.alive and (error := answer.exception()):
            raise ClusterError(str(error))
    return {rank.number: value for rank, value in outcomes_of(answers).items()}


async def on_refill(
    head: Head, operation: Operation, new: Sequence[int], rescued: Mapping[int, Rescued]
) -> str:
    """Notes whose replicas the dead ranks were, and gives the line that fills their successors."""
    kept = [rank for rank in head.ranks.all if rank.number not in new]
    way_back = head.backups.way_back(head.ranks.all)
    if not (new and kept):
        return way_back if new else ""
    lost = await _bequeath(head, operation, kept, new)
    lacking = [n for n in new if n not in rescued or rescued[n].lost or not rescued[n].kept]
    saved = {number: rescued[number].kept if number in rescued else () for number in new}
    gone = ((n, tuple(e for e in lost[n] if variable_of(e) not in saved[n])) for n in new)
    lines = [
        f"No refill can give {name_ranks(ranks)} {agree(ranks, 'its', 'their')} part of "
        f"{drift.listed(names)}: build that again on all ranks, or go back to an earlier state."
        for names, ranks in fold(gone).items()
        if names
    ]
    if lines or head.backups.snapshot or head.backups.save:
        lines.append(way_back)
    return "\n".join([*lines, describe_refill(lacking)] if lacking else lines)


def describe_refill(ranks: Sequence[int]) -> str:
    return (
        f"To copy the missing variables into {name_ranks(ranks)}, each from a rank that holds a "
        "replica:\n  %nbdist refill"
    )


async def _bequeath(
    head: Head, operation: Operation, kept: Sequence[Rank], new: Sequence[int]
) -> dict[int, list[str]]:
    """Gives, for each new rank, the models and optimizers that no other can give it."""
    lineage = head.lineage
    then = [rank for rank, _ in lineage.marked]
    try:
        answers = head.ranks.call(kept, on_rank.recovery.history.histories)
        histories = await _values(head, operation, answers)
        holdings = {r: each for r, each in (await survey(head, operation)).items() if r not in new}
    except ClusterError:
        histories, holdings = {}, {}  # with no evidence, no plain module is copied
    # After a restart or a resize, the marks are of other ranks.
    comparable = len(then) == len(head.ranks.all) and any(then[r.number] is r for r in kept)
    elsewhere = {model for r in kept if r in lineage.marks for model in lineage.marks[r].models}
    lost = {}
    for number in new:
        dead = then[number] if comparable else head.ranks.all[number]
        marks = lineage.marks.get(dead, Marks({}, frozenset()))
        earlier = lineage.legacies.get(dead, Legacy())  # it may have died before its own refill
        heirs = {
            model: kinship.heirs(mark, kinship.of(model, histories))
            for model, mark in marks.models.items()
        }
        legacy = Legacy({**earlier.heirs, **heirs}, earlier.groups | marks.groups, died=True)
        lineage.legacies[head.ranks.all[number]] = legacy
        only_its = [model for model in marks.models if model not in elsewhere]
        lost[number] = list(dict.fromkeys([*beyond_refill(number, legacy, holdings), *only_its]))
    return lost

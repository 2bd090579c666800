"""Makes the ranks' models ready for their next step, after a cell has failed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.ranks import Rank
from nbdist.head.recovery import stopping, tears
from nbdist.head.recovery.drift import listed
from nbdist.head.waiting import Answers, first_error
from nbdist.protocol.recovery import Reset, Survey
from nbdist.protocol.standing import ByRank, has_whole_weights, mismatch
from nbdist.rank.api import on_rank

_DROPPED = "The failed step's gradients were dropped, so that no later step runs on them."
_STALE = "The cell's gradients are kept until the next backward pass, which drops them first."


@dataclass(frozen=True)
class Settled:
    text: str = ""
    intact: bool = True
    cut: tuple[int, ...] = ()  # the ranks with a half-applied optimizer step
    in_background: bool = False  # a thread goes on training, and must not be disturbed


async def after_failure(
    head: Head,
    operation: Operation,
    healed: bool = False,
    interrupted: bool = False,
    newcomers: bool = False,
    suspects: Collection[int] = (),
) -> Settled:
    """`suspects` are ranks whose GPU has gone on past an aborted collective."""
    asked = head.ranks.call(_living(head), on_rank.recovery.models.survey, operation.cell, healed)
    surveys = await stopping.values_of(head, operation, asked)
    if any(each.in_background for each in surveys.values()):
        return Settled(in_background=True)
    plan = plan_reset(surveys, healed, interrupted, suspects)
    if newcomers:  # whatever they build or are given has a new reducer, which the others must match
        wrappers = {key for survey in surveys.values() for key in survey.buckets}
        plan = replace(plan, start_over=plan.start_over | wrappers)
    resetting = head.ranks.call(_living(head), on_rank.recovery.models.reset, plan, operation.cell)
    done = await stopping.values_of(head, operation, resetting)

    condemned: dict[str, dict[str, None]] = defaultdict(dict)
    for reason, names in (pair for each in done.values() for pair in each.condemned.items()):
        condemned[reason].update(dict.fromkeys(names))
    lines = [
        f"Build {listed(list(names))} again: {reason}. Until then a forward pass raises."
        for reason, names in condemned.items()
    ]
    torn, unreviewed = await review_torn(head, operation)
    if error := _error_of(asked) or _error_of(resetting) or unreviewed:
        reason = str(error).strip().splitlines()[-1]
        lines.append(f"The models could not be put in order ({reason}). Build them again.")
    intact = not lines
    had = {rank for rank, each in done.items() if each.had_gradients}
    if had - plan.keep_gradients or _loses_accumulation(surveys, plan.ends_accumulation):
        lines.append(_DROPPED)
    elif had:
        lines += [_STALE] * (not torn)
    torn = {  # an earlier one that no variable leads to any more is no news
        key: model
        for key, model in torn.items()
        if key.endswith(f" {operation.cell}") or any(each.names for each in model.values())
    }
    lines.append(tears.describe(torn.values()))
    if not torn and (late := sorted({n for each in surveys.values() for n in each.left_behind})):
        intact = False
        lines.append(
            f"{listed(late)} did not step on the last gradients, though another optimizer did. "
            "To run that step again would apply the other's update twice."
        )
    cut = {r for model in torn.values() for r, e in model.items() if e.cut and not e.rewritten}
    return Settled("\n".join(filter(None, lines)), intact and not torn, tuple(sorted(cut)))


async def review_torn(
    head: Head, operation: Operation
) -> tuple[dict[str, ByRank], BaseException | None]:
    """Let the models be used that are whole again. Gives the others, and any rank's error."""
    asked = head.ranks.call(_living(head), on_rank.recovery.torn.review)
    models = tears.by_model(await stopping.values_of(head, operation, asked))
    torn = {key: model for key, model in models.items() if mismatch(model)}
    error = _error_of(asked)  # without that rank, the rest might seem to fit
    if models and not error:
        holders = {key: tuple(model) for key, model in torn.items()}
        whole = [key for key, model in torn.items() if has_whole_weights(model)]
        head.ranks.call(_living(head), on_rank.recovery.torn.lift, holders, whole)
    return torn, error


def plan_reset(
    surveys: Mapping[int, Survey], healed: bool, interrupted: bool, suspects: Collection[int]
) -> Reset:
    """Pure. All ranks do the same, or their next sums would differ."""
    every = surveys.values()

    def differing(of: Callable[[Survey], Mapping[str, object]]) -> frozenset[str]:
        held = defaultdict(list)
        for key, value in (pair for survey in every for pair in of(survey).items()):
            held[key].append(value)
        return frozenset(k for k, v in held.items() if v[0] is None or v.count(v[0]) < len(v))

    was_cut = bool(suspects) or any(each.backward_failed for each in every)
    out_of_phase = differing(lambda survey: survey.phases)
    mid_step = was_cut or bool(out_of_phase) or any(each.mid_step for each in every)
    abandon_all = mid_step or healed or any(each.backward_ran for each in every)
    ends_accumulation = abandon_all or interrupted or not any(each.accumulating for each in every)
    all_gradients = was_cut or _loses_accumulation(surveys, ends_accumulation)

    sound = {r for r, e in surveys.items() if not (e.backward_failed or e.accumulating)}
    ran = {rank: each.standings for rank, each in surveys.items() if each.standings is not None}
    torn = tuple(tears.find(ran, sound - set(suspects)))
    at_once = all_gradients or mid_step or healed
    return Reset(
        abandon=differing(lambda survey: survey.progress).union(
            *(each.progress for each in every if was_cut)
        ),
        # For DDP that changes the order of the next step's sums, so it is only done if it must be.
        start_over=differing(lambda survey: survey.buckets) | out_of_phase,
        abandon_all=abandon_all,
        ends_accumulation=ends_accumulation,
        touched=frozenset().union(*(each.touched for each in every)),
        all_gradients=all_gradients,
        keep_gradients=frozenset().union(*(e.may_step for e in torn), () if at_once else surveys),
        torn=torn,
    )


def _loses_accumulation(surveys: Mapping[int, Survey], ends_accumulation: bool) -> bool:
    return ends_accumulation and any(each.accumulating for each in surveys.values())


def _error_of(answers: Answers[Any]) -> BaseException | None:
    """A death is for the next cell to report."""
    return first_error({rank: answer for rank, answer in answers.items() if rank.alive})


def _living(head: Head) -> list[Rank]:
    return [rank for rank in head.ranks.all if rank.alive]

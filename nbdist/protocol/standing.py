"""How far the parts of a model have been trained, and whether they fit together. Pure."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from nbdist.text.ranges import name_ranks

TORN = "torn by a failed cell"  # why such a model is left out of a snapshot or a save


@dataclass(frozen=True)
class Standing:
    """How far a rank's part of a model has been trained, since the failed cell began."""

    parts: str  # replicas, shards or stages
    spread: tuple[int, ...]  # the ranks that have one
    steps: int = 0
    epochs: tuple[int, ...] = ()  # the steps of its schedulers, in rising order
    cut: bool = False  # in the middle of an update
    alive: bool = True
    late: int = 0  # the optimizers of a stage that have not taken the last of those steps
    names: tuple[str, ...] = ()  # only its optimizers', until it is torn
    # Once it is torn.
    rewritten: bool = False  # its weights, other than by a step
    renewed: bool = False  # likewise the state of each of its optimizers
    partly_renewed: bool = False
    has_state: bool | None = None  # None if no optimizer of its keeps one
    # A rank that has not stepped may not know which of its optimizers is meant, and gives each's.
    checksums: tuple[frozenset[int], ...] = ()  # of weights and state, if they are replicas
    rates: frozenset[tuple[float, ...]] = frozenset()  # if the schedulers that set them are gone
    may_step: bool = False  # it has the gradients of a step that it has missed

    @property
    def progress(self) -> tuple[int, int]:
        return self.steps, -self.late


ByRank = Mapping[int, Standing]


def has_whole_weights(model: ByRank) -> bool:
    return _is_level(model, [each for each in model.values() if not each.rewritten], 0)


def mismatch(model: ByRank) -> str:
    """What keeps the ranks from taking a step together. Empty if nothing does."""
    if not has_whole_weights(model):
        return "The weights are not from one step."
    latest = max((each.progress for each in model.values()), default=(0, 0))
    missed = (r for r, e in model.items() if not e.steps or (e.late and e.progress < latest))
    unstarted = [rank for rank in missed if model[rank].has_state is False]
    if unstarted and any(each.has_state for each in model.values()):
        return (
            f"The optimizer has no state on {name_ranks(unstarted)}, but has one elsewhere. "
            "torch.distributed.checkpoint loads none into it, except through get_state_dict."
        )
    # Other parts have one optimizer each, and a rank that gives more has only guessed.
    if partly := [r for r, e in model.items() if e.partly_renewed and e.parts == "stages"]:
        return f"Not every optimizer on {name_ranks(partly)} has had its load_state_dict called."
    if not _is_level(model, [each for each in model.values() if not each.renewed], 1):
        return "The optimizer's state is not from one step."
    if _are_schedulers_apart(model):
        return "The schedulers are on different steps."
    rates = [each.rates for each in model.values() if each.rates]
    if rates and not frozenset.intersection(*rates):
        return "The old schedulers have left different learning rates."
    return ""


def _are_schedulers_apart(model: ByRank) -> bool:
    """Stages need not have as many schedulers. Other parts may still have an old one."""
    epochs = {each.epochs for each in model.values()}
    furthest = {e.epochs[-1] for e in model.values() if e.epochs and e.parts == "stages"}
    return len(epochs) > len(set(map(len, epochs))) or len(furthest) > 1


def _is_level(model: ByRank, as_left: Collection[Standing], checksum: int) -> bool:
    """What has been loaded or copied since is taken to be right, unless it can be compared."""
    if any(each.cut for each in as_left):
        return False
    if all(each.checksums and each.spread for each in model.values()):
        # Under `Join`, replicas take different numbers of steps and still end up equal.
        return bool(frozenset.intersection(*(each.checksums[checksum] for each in model.values())))
    return len({each.progress for each in as_left}) < 2

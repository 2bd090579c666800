"""Keeping the ranks' variables in memory or on disk, and bringing them back."""

from nbdist.commands.registry import MANY, Invocation, command
from nbdist.errors import OptionError
from nbdist.options import values
from nbdist.options.parser import Option

_DROP = Option("drop", values.switch, "Take none, and free the memory of the one that there is.")


@command("snapshot", [_DROP], export_ignores=True)
def snapshot(call: Invocation) -> None:
    """Keep every rank's variables and random states in memory, where they outlive the rank."""
    print(call.cluster.snapshot(**call.given))


@command("rollback")
def rollback(call: Invocation) -> None:
    """Take all ranks back to the snapshot. A replaced rank gets its own variables back."""
    print(call.cluster.rollback())


@command("save", words=MANY)
def save(call: Invocation) -> None:
    """Write all variables, or those named, to a folder: save DIR [NAME...]"""
    words = _with_folder(call, "save")
    print(call.cluster.save(*words))


@command("load", words=MANY)
def load(call: Invocation) -> None:
    """Load a save, or the named variables of it, into however many ranks: load DIR [NAME...]

    Loading runs pickled code, so load only saves that you trust.
    """
    words = _with_folder(call, "load")
    print(call.cluster.load(*words))


def _with_folder(call: Invocation, verb: str) -> list[str]:
    if not call.words:
        raise OptionError(f"{verb} needs a folder.\nName one, as in %nbdist {verb} runs/first.")
    return call.words

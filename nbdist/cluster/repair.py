"""The methods of `Cluster` for looking at stuck ranks and mending them. Each gives its report."""

from __future__ import annotations

import re
from collections.abc import Iterable

from nbdist.cluster import transfer
from nbdist.cluster.handle import Handle
from nbdist.errors import OptionError
from nbdist.options import values

# As in trainer.model, models[0] or state['model'].
_PATH = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*|\[[0-9]+\]|\['\w+'\])*")


class Repair(Handle):
    def stacks(self) -> str:
        """Where every rank is now, with equal stacks folded. It answers during a cell too."""
        return str(self.request("nbdist.head.hangs.stacks:of_all"))

    def heal(self) -> str:
        """Rebuild the process groups in place, and replace any dead rank."""
        return str(self.perform("nbdist.head.recovery.heal:heal_on_demand").value)

    def refill(
        self, *names: str, rank: int | None = None, into: int | str | Iterable[int] | None = None
    ) -> str:
        """Copy a survivor's variables, all or those named, into the ranks that were replaced."""
        if names:
            transfer.check_names(names, "refill")
        done = self.perform(
            "nbdist.head.recovery.refill_sync:refill",
            names=names,
            source=None if rank is None else transfer.read_rank(rank, "--rank"),
            targets=None if into is None else values.number_list(into, "--into"),
        )
        return str(done.value)

    def sync(self, *names: str, rank: int = 0) -> str:
        """Make models, optimizers or other variables equal to one rank's, in place."""
        if not names:
            raise OptionError("Nothing to sync.\nName the variables: %nbdist sync model optimizer")
        for name in names:
            if not isinstance(name, str) or not _PATH.fullmatch(name):
                raise values.refuse("sync", "names such as model or trainer.model", name)
        source = transfer.read_rank(rank, "--rank")
        return str(
            self.perform("nbdist.head.recovery.refill_sync:sync", names=names, source=source).value
        )

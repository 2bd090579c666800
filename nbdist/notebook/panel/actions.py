"""The panel's form, and what its buttons do. Each action gives a line that says how it went."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nbdist.cluster import session
from nbdist.cluster.dry_run import describe_start
from nbdist.display.current_view import redirected
from nbdist.display.status import describe_restart, headline
from nbdist.display.views import View
from nbdist.errors import Error, Interrupted, OptionError
from nbdist.notebook.panel.readings import Readings
from nbdist.options import presets
from nbdist.options.cluster import CLUSTER_OPTIONS, ClusterOptions, spell_options
from nbdist.options.launching import SLURM_OPTIONS
from nbdist.options.parser import Option, read_keywords, split_line
from nbdist.output.ansi import without_colours
from nbdist.output.folding import fold_bounded, labelled
from nbdist.protocol.status import Progress
from nbdist.timings.document import Presentable

# In plain view. Slurm's options and all others are behind a heading each.
_FIRST = ("launcher", "nproc", "nnodes", "backend", "gpus", "share_gpus", "bind", "preset")


@dataclass(frozen=True)
class Form:
    """For starting a cluster: made from the cluster options, and checked by their readers."""

    texts: Mapping[str, str]  # as typed, by option
    given: Mapping[str, Any]
    errors: Mapping[str, str]  # by option; under "" if no single one is at fault

    @property
    def magic(self) -> str:
        # IPython would take single braces for an expression.
        options = spell_options(self.given).replace("{", "{{").replace("}", "}}")
        # Beside those or an apostrophe, it loses track of quotes and expands a quoted $name.
        if any(mark in options for mark in ("{", "}", '"\'"')):
            options = options.replace("$", "$''")
        return f"%nbdist start {options}".rstrip()


def form_fields() -> list[dict[str, Any]]:
    order = {name: place for place, name in enumerate(_FIRST)}
    options = sorted(CLUSTER_OPTIONS, key=lambda option: order.get(option.name, len(order)))
    return [_field(option) for option in options]


def _field(option: Option) -> dict[str, Any]:
    words = option.metavar.split("|")
    choices = [word for word in words if word.islower()]
    default = getattr(ClusterOptions, option.name, None)
    section = "Slurm" if option.name in SLURM_OPTIONS else "More options"
    return {
        "name": option.name,
        "flag": option.flag,
        "help": option.help,
        "hint": default if isinstance(default, str) else option.metavar,
        "kind": "switch" if not option.metavar else "choice" if choices == words else "text",
        "choices": choices,
        "section": "" if option.name in _FIRST else section,
    }


def check_form(texts: Mapping[str, str]) -> Form:
    given: dict[str, Any] = {}
    errors: dict[str, str] = {}
    for option in CLUSTER_OPTIONS:
        if text := texts.get(option.name, "").strip():
            try:
                value = True if not option.metavar else split_line(text) if option.repeats else text
                given.update(read_keywords({option.name: value}, [option]))
            except OptionError as error:
                errors[option.name] = str(error)
    if not errors:
        try:
            presets.resolve(given)
        except OptionError as error:
            errors[_at_fault(str(error), given)] = str(error)
    return Form(dict(texts), given, errors)


def _at_fault(message: str, given: Mapping[str, Any]) -> str:
    """The first of the given options that an error names."""
    for word in re.findall(r"(?<=--)[a-z][a-z-]*|\bpreset\b", message):
        if word.replace("-", "_") in given:
            return str(word.replace("-", "_"))
    return ""


def start(given: Mapping[str, Any]) -> str:
    if (options := presets.resolve(given)).dry_run:
        said: list[str] = []
        describe_start(options, said.append)
        return "\n".join(said)
    return f"Started {headline(session.ensure(given).status())}."


def _restart(readings: Readings) -> str:
    readings.cluster.restart()
    return describe_restart(readings.cluster.status())


def _stop(readings: Readings) -> str:
    elsewhere = readings.cluster.is_driven_elsewhere()
    readings.cluster.stop()
    return "Another kernel drives the cluster, so it was left running." if elsewhere else "Stopped."


def _keep_timings(readings: Readings, result: Presentable) -> str:
    readings.timings = result.html()
    return ""


ON_A_CLUSTER: Mapping[str, Callable[[Readings], str]] = {
    "heal": lambda readings: readings.cluster.heal(),
    "resize": lambda readings: readings.cluster.resize(),
    "restart": _restart,
    "stop": _stop,
    "p2p": lambda readings: _keep_timings(readings, readings.cluster.p2p()),
    "collectives": lambda readings: _keep_timings(readings, readings.cluster.collectives()),
}


class PanelTask(View):
    """An action under way. It runs in a thread, so the kernel stays free. It draws nothing."""

    def __init__(self, name: str, work: Callable[[], str], on_end: Callable[[], None]) -> None:
        super().__init__()
        self.name = name
        self.running = True
        self._report = ""
        self._cancels = self._cancels_passed_on = 0
        run = functools.partial(self._run, work, on_end)
        threading.Thread(target=run, name="nbdist-panel-task", daemon=True).start()

    def to_json(self) -> dict[str, Any]:
        # With the notes, since one may be the command with which nodes join.
        progress = "\n".join([*(note.text for note in self.notes), self.status]).strip()
        return {
            "name": self.name,
            "running": self.running,
            "text": progress if self.running else self._report,
            "failed": not isinstance(self.error, Interrupted | None),
            "seconds": int(self.age) if self.running else None,
        }

    def cancel(self) -> None:
        self._cancels += 1

    def update(self, progress: Progress, logs: str) -> None:
        super().update(progress, logs)
        if not progress.done and self._cancels_passed_on < self._cancels:
            self._cancels_passed_on += 1
            with contextlib.suppress(Error):  # the next look reports a head that is gone
                self.interrupt()

    def _run(self, work: Callable[[], str], on_end: Callable[[], None]) -> None:
        try:
            with redirected(self):
                said = [work()]
        except (Exception, KeyboardInterrupt) as error:
            self.error = error
            said = self.error_lines()
        printed = [labelled(each, self.logs)[:-1] for each in fold_bounded(self.outputs)[-20:]]
        lines = [*(note.text for note in self.notes), *printed, *said]
        self._report = without_colours("\n".join(lines)).strip()
        self.running = False
        on_end()

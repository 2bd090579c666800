"""The head's one state, and the moves between states. Pure, but for the log."""

import enum
import logging

log = logging.getLogger("nbdist")


class HeadState(enum.Enum):
    STARTING = enum.auto()  # before and during a start or a restart
    READY = enum.auto()  # cells can run. Dead ranks are replaced without leaving this state.
    DEGRADED = enum.auto()  # an outage: the ranks that live answer, but have no process groups
    HEALING = enum.auto()  # to end an outage
    RESIZING = enum.auto()
    RELEASED = enum.auto()  # the variables are in a save, and the nodes given back
    FAILED = enum.auto()  # no rank is in reach or can come back, until a restart
    STOPPED = enum.auto()


_ALWAYS = {HeadState.STARTING, HeadState.FAILED, HeadState.STOPPED}
_MOVES = {
    HeadState.STARTING: {*_ALWAYS, HeadState.READY},
    HeadState.READY: {*_ALWAYS, HeadState.DEGRADED, HeadState.RESIZING, HeadState.RELEASED},
    HeadState.DEGRADED: {*_ALWAYS, HeadState.DEGRADED, HeadState.HEALING, HeadState.RESIZING},
    HeadState.HEALING: {*_ALWAYS, HeadState.READY, HeadState.DEGRADED},
    HeadState.RESIZING: set(HeadState) - {HeadState.RELEASED},
    HeadState.RELEASED: {HeadState.STARTING, HeadState.STOPPED},
    HeadState.FAILED: {*_ALWAYS, HeadState.RELEASED},
    HeadState.STOPPED: set(),
}


class StateMachine:
    def __init__(self) -> None:
        self._state, self._reason = HeadState.STARTING, "No ranks have been started yet."

    @property
    def state(self) -> HeadState:
        return self._state

    @property
    def reason(self) -> str:
        """What brought the state about, in words for the user."""
        return self._reason

    def enter(self, state: HeadState, reason: str) -> None:
        """A move that is not allowed has been overtaken, as a start's end by a fault."""
        if state in _MOVES[self._state]:
            log.info("%s -> %s: %s", self._state.name, state.name, reason)
            self._state, self._reason = state, reason
        else:
            log.info("Still %s, not %s: %s", self._state.name, state.name, reason)

import logging

import pytest

from nbdist.head.state import HeadState, StateMachine


def after(*states):
    machine = StateMachine()
    for state in states:
        machine.enter(HeadState[state], f"because of {state}")
    return machine


@pytest.mark.parametrize(
    ("moves", "state"),
    [
        ("READY DEGRADED RESIZING DEGRADED RESIZING READY", "READY"),
        ("READY FAILED STARTING READY", "READY"),
        ("FAILED READY", "FAILED"),  # a fault has overtaken the end of a start
        ("READY RESIZING FAILED DEGRADED", "FAILED"),
        ("READY RESIZING DEGRADED READY", "DEGRADED"),  # another node was lost meanwhile
        ("READY STOPPED FAILED STARTING", "STOPPED"),
    ],
)
def test_only_a_restart_ends_a_fault_and_only_a_resize_a_loss(moves, state):
    machine = after(*moves.split())
    assert (machine.state, machine.reason) == (HeadState[state], f"because of {state}")


def test_the_state_changes_only_by_a_move_which_is_logged(caplog):
    with caplog.at_level(logging.INFO, "nbdist"):
        machine = after("READY")
    assert caplog.messages == ["STARTING -> READY: because of READY"]
    with pytest.raises(AttributeError):
        machine.state = HeadState.FAILED

from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from nbdist.protocol.sequence import MessageSequence


@given(st.lists(st.tuples(st.sampled_from(["send", "take", "break", "echo"]), st.integers(0, 1))))
def test_messages_arrive_once_and_in_order_however_the_connection_breaks(moves):
    ends, wires = [MessageSequence(), MessageSequence()], [deque(), deque()]
    sent, taken, stale = [[], []], [[], []], [[], []]

    def deliver(side, header, payload):
        if ends[1 - side].take(header, len(payload)):
            taken[side].append(payload)

    for move, side in moves:
        if move == "send":
            sent[side].append(b"%d" % len(sent[side]))
            wires[side].append(ends[side].number(sent[side][-1]))
        elif move == "take" and wires[side]:
            deliver(side, *wires[side].popleft())
        elif move == "break":
            stale[side] += wires[side]
            wires[side] = deque(ends[side].again())
        elif move == "echo" and stale[side]:  # from an old connection
            deliver(side, *stale[side].pop())
    for side in (0, 1):
        for frames in wires[side]:
            deliver(side, *frames)
    assert taken == sent


def test_a_large_message_is_kept_only_until_its_receipt():
    sender, receiver = MessageSequence(), MessageSequence()
    header, payload = sender.number(bytes(2**20))
    assert receiver.take(header, len(payload)) and receiver.owes_receipt
    assert len(sender.again()) == 1
    assert not sender.take(receiver.receipt()[0], 0)
    assert not (sender.again() or receiver.owes_receipt)

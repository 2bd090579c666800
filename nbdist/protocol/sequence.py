"""Numbers the messages between the head and an agent, so that none is lost or doubled when their
connection is made again. Pure."""

import struct
from collections import deque

from nbdist.protocol.rpc import Message

Frames = list[bytes]

_HEADER = struct.Struct("!QQ")  # the message's number, and how many its sender has taken
_MOST_OWED = 2**18  # bytes that are taken before the sender is told so, if no reply tells it


class MessageSequence:
    """One end of a link. It keeps what it has sent until the other end has taken that."""

    def __init__(self) -> None:
        self._sent = self._taken = self._owed = 0
        self._kept: deque[tuple[int, bytes]] = deque()

    def number(self, payload: bytes) -> Frames:
        self._sent += 1
        self._kept.append((self._sent, payload))
        return self._frames(self._sent, payload)

    def again(self) -> list[Frames]:
        """What to send first on a new connection."""
        return [self._frames(*each) for each in self._kept]

    def take(self, header: Message, size: int) -> bool:
        """Whether this is the next message. Any other has come before, or will come again."""
        number, confirmed = _HEADER.unpack(header)
        while self._kept and self._kept[0][0] <= confirmed:
            self._kept.popleft()
        if number != self._taken + 1:
            return False
        self._taken, self._owed = number, self._owed + size
        return True

    @property
    def owes_receipt(self) -> bool:
        return self._owed > _MOST_OWED

    def receipt(self) -> Frames:
        """A message that only tells how many have been taken."""
        return self._frames(0, b"")

    def _frames(self, number: int, payload: bytes) -> Frames:
        self._owed = 0
        return [_HEADER.pack(number, self._taken), payload]

"""The checkpoint's keys, and where their bytes are.

A record is one chunk of a tensor, or one other value, as `torch.save` writes it. It goes by the
digest of its contents, so it is written once however many ranks and keys have it.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Sizes = tuple[int, ...]

# In place of a dtype. Only the first is listed for scripts, which may lack the other's classes.
BUILTIN, OBJECT = "builtin", "object"
# What a key means if the ranks' values differ. By default, nothing.
FIRST_RANKS = "first"  # the first rank's value stands for all, as DDP has it for buffers
NEVER_SHARED = "own"  # not even if they are equal, as with the terms of a sum


class Chunk(NamedTuple):
    offset: Sizes
    sizes: Sizes
    digest: str


class KeyEntry(NamedTuple):
    holder: str  # the expression of what it is the state of, if of anything
    dtype: str
    shape: Sizes
    chunks: tuple[Chunk, ...]
    rule: str = ""
    place: str = ""  # its own expression, if it has no holder
    is_linked: bool = False  # a tensor of the user's that was in a model's or optimizer's memory

    @property
    def is_tensor(self) -> bool:
        return self.dtype not in (BUILTIN, OBJECT)

    @property
    def is_complete(self) -> bool:
        return sum(math.prod(each.sizes) for each in self.chunks) == math.prod(self.shape)


class Record(NamedTuple):
    rank: int  # in whose file it is
    offset: int
    length: int
    values_at: int  # within it, if a tensor's bytes can be read from there; else 0
    checksum: str  # of all its bytes


@dataclass(frozen=True)
class KeyTable:
    common: Mapping[str, KeyEntry]
    own: Mapping[str, Mapping[int, KeyEntry]]  # by rank, of the keys whose values differ
    records: Mapping[str, Record]

    def to_json(self) -> bytes:
        return json.dumps(vars(self), separators=(",", ":")).encode()

    @classmethod
    def from_json(cls, text: bytes) -> KeyTable:
        def entry(
            holder: str, dtype: str, shape: Sizes, chunks: list[Chunk], *rest: Any
        ) -> KeyEntry:
            made = (Chunk(tuple(offset), tuple(sizes), digest) for offset, sizes, digest in chunks)
            return KeyEntry(holder, dtype, tuple(shape), tuple(made), *rest)

        fields = json.loads(text)
        return cls(
            {key: entry(*each) for key, each in fields["common"].items()},
            {
                key: {int(rank): entry(*each) for rank, each in by_rank.items()}
                for key, by_rank in fields["own"].items()
            },
            {digest: Record(*each) for digest, each in fields["records"].items()},
        )

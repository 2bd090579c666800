"""Holds each tensor of the parallel model against the one that the reference had there."""

from __future__ import annotations

from dataclasses import replace

import torch

from nbdist.rank.compare import gaps, report
from nbdist.rank.compare.findings import (
    Account,
    CallSpan,
    Distance,
    ModuleCall,
    Observation,
    Role,
    Spot,
)
from nbdist.rank.compare.gaps import Allowance
from nbdist.rank.compare.watch import ModuleWatch
from nbdist.rank.saves.tiles import Tile, Tiled, Unkeyable

_SLICED = "The shapes are not the same, so each rank's was matched to a slice of the reference's"
_BOTH_NAN = "Both models give NaN, which hides any difference there"


class Checker:
    def __init__(self, tolerance: Allowance, account: Account, ranks: int) -> None:
        self.tolerance, self.account = tolerance, account
        self.expected: dict[Spot, torch.Tensor] = {}
        self.reference, self.parallel = (
            ModuleWatch(self._record),
            ModuleWatch(self._check_activation),
        )
        self.findings: list[Observation] = []
        self.matched: dict[Spot, list[list[Tile]]] = {}  # the slices that agree, of smaller ones
        self._counts = [each for each in range(2, ranks + 1) if not ranks % each]

    @property
    def spans(self) -> dict[ModuleCall, CallSpan]:
        return self.reference.spans

    def _record(self, place: Spot, tensor: torch.Tensor) -> None:
        if tensor.layout == torch.strided and not tensor.is_nested:
            self.expected[place] = tensor.detach().clone()

    def _check_activation(self, place: Spot, tensor: torch.Tensor) -> None:
        self.tolerance.meet(tensor.dtype)
        try:
            ours = gaps.tiled(tensor)  # first, since all ranks must make its collective
        except Unkeyable:
            return
        if (expected := self.expected.pop(place, None)) is not None:
            agrees = self.check(place, ours, [expected], gaps.scale_of(expected)) is not None
            if agrees and place.role is Role.OUTPUT and expected.isnan().any():
                self.account.note(_BOTH_NAN, report.name_of(place.call))

    def check_missing_gradients(self) -> None:
        """After the backward pass, so that the module which cuts the graph is the one named."""
        for place, expected in self.expected.items():
            if place in self.parallel.awaited:
                zeros = gaps.tiled(torch.zeros_like(expected))
                self.check(place, zeros, [expected], gaps.scale_of(expected))
                self.findings[-1] = replace(self.findings[-1], is_missing=True)

    def check(
        self,
        place: Spot,
        ours: Tiled,
        candidates: list[torch.Tensor],
        scale: float,
        tolerance: Allowance | None = None,
    ) -> int | None:
        """Any of the candidates will do. Gives which one agrees."""
        tolerance, is_backward = tolerance or self.tolerance, place.role.is_backward
        tolerance.meet(ours.dtype, candidates[0].dtype)
        shapes = ours.shape, tuple(candidates[0].shape)
        positions, is_certain = self._positions(place, ours, candidates[0])
        tried: list[tuple[Distance, int, list[Tile]]] = [
            (gaps.measure(pieces, expected, scale), number, pieces)
            for number, expected in enumerate(candidates)
            for pieces in positions
        ]
        good = [each for each in tried if tolerance.allows(each[0], is_backward)]
        gap = (good or tried)[0][0] if good or (tried and is_certain) else None
        sketches: tuple[tuple[float, ...], ...] = ()
        if gap and not good and [each.values.shape for each in ours.tiles] == [shapes[1]]:
            sketches = gaps.sketch(ours.tiles[0].values), gaps.sketch(candidates[0])
        mesh = self.parallel.meshes.get(place.call) if place.role is Role.OUTPUT else None
        members = tuple(mesh.mesh.flatten().tolist()) if mesh else ()
        rtol = tolerance.rtol(is_backward)
        self.findings.append(Observation(place, shapes, gap, bool(good), rtol, sketches, members))
        if shapes[0] != shapes[1]:
            if good and (place.role is Role.WEIGHT or not place.call.module):
                self.matched[place] = [pieces for _, _, pieces in good]
            if place.role in (Role.OUTPUT, Role.WEIGHT):
                name = place.path if place.role is Role.WEIGHT else report.name_of(place.call)
                described = f"{name} ({list(shapes[0])} against {list(shapes[1])})"
                self.account.note(_SLICED if gap else report.UNMATCHED, described)
        return good[0][1] if good else None

    def _positions(
        self, place: Spot, ours: Tiled, expected: torch.Tensor
    ) -> tuple[list[list[Tile]], bool]:
        """Where this rank's values may lie in the reference's, and whether they must lie there."""
        if ours.shape == expected.shape:
            return [ours.tiles], True
        if known := self.matched.get(place._replace(role=Role.WEIGHT)):
            return [[e._replace(values=ours.tiles[0].values) for e in one] for one in known], True
        mesh = self.parallel.meshes.get(place.call) if place.role is Role.OUTPUT else None
        if mesh and mesh.ndim == 1:
            even = gaps.slices(ours, expected, [mesh.size()])
            if len(even) == mesh.size():
                return [even[mesh.get_local_rank()]], True
        return gaps.slices(ours, expected, self._counts), False

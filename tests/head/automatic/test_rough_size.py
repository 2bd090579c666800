"""The size that the margin reckons with while a cell runs."""

import numpy
import torch

from nbdist.rank import belongings


def test_arrays_count_and_long_lists_neither_take_long_nor_hide_a_model(monkeypatch):
    rows = [[0] * 100 for _ in range(20_000)]
    users = {"rows": rows, "array": numpy.zeros(1000), "run": {"model": torch.nn.Linear(9, 10)}}
    monkeypatch.setattr(belongings.namespace, "users", lambda: users)
    drawn, inside = [], belongings._inside

    def counting(value):
        for each in inside(value):
            drawn.append(None)
            yield each

    monkeypatch.setattr(belongings, "_inside", counting)
    assert belongings.rough_size(world_size=1) == 8000 + 400
    assert len(drawn) <= belongings._MOST_LOOKS

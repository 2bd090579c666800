"""Summaries, checksums and the walk, in this process."""

import collections
import dataclasses
import math

import numpy as np
import pytest
import torch

from nbdist.rank.saves import states
from nbdist.rank.summaries import checksums, entries
from nbdist.rank.summaries.summary import describe, summarise

DTYPES = "uint8 int64 uint32 float16 bfloat16 float8_e4m3fn float32 float64 complex64"


def one(value):
    return summarise([value], statistics=True)[0]


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_dtype_has_its_numbers(name):
    found = one(torch.tensor([[0, 3], [4, 1]]).to(getattr(torch, name)))
    assert (found.dtype, found.shape, found.nans) == (name, (2, 2), 0)
    assert (found.minimum, found.mean, found.maximum) == (0, 2, 4)
    assert found.norm == pytest.approx(math.sqrt(26))


def test_what_is_not_finite_is_counted_and_left_out_of_the_numbers():
    x = torch.ones(600_000)
    x[5], x[300_000], x[-1], x[7] = math.nan, math.inf, -math.inf, 3
    found = one(x)
    assert (found.nans, found.infinities, found.minimum, found.maximum) == (1, 2, 1, 3)
    assert one(torch.full((2,), math.nan)).mean is None
    assert one(torch.full((9,), 3e38)).infinities == 0  # only their sum overflows
    for size in (1e300, 1e-300, 0):
        assert one(np.full(4, size)).norm == 2 * size


@pytest.mark.filterwarnings("ignore")
def test_odd_tensors_are_read_or_say_why_not():
    assert one(torch.tensor([True, False])).mean == 0.5
    assert one(torch.tensor([2**62 + 1])).maximum == 2**62 + 1
    assert one(torch.empty(0, 3)).mean is None
    assert one(torch.empty(3, device="meta")).unread == "meta"
    assert one(torch.nn.LazyLinear(2).weight).unread == "lazy"
    assert one(torch.eye(3).to_sparse_csr()).norm == pytest.approx(math.sqrt(3))
    assert one(torch.eye(3).to_sparse()) != one(torch.eye(3).flip(0).to_sparse())
    assert one(torch.quantize_per_tensor(torch.ones(3), 0.5, 0, torch.qint8)).mean == 1
    assert one(torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])).mean == 1
    assert one(torch.tensor([1j]).conj()).checksum == one(torch.tensor([complex(0, -1)])).checksum
    assert one(np.arange(4.0)[::-1]).maximum == 3
    assert one(np.float32("nan")).nans == one(math.nan).nans == 1
    assert one(np.array(["a"])).checksum != one(np.array(["b"])).checksum
    for packed in (torch.float4_e2m1fn_x2, torch.uint4, torch.bits16):
        assert one(torch.ones(4).view(packed)).checksum != one(torch.zeros(4).view(packed)).checksum


@pytest.mark.filterwarnings("error")
def test_a_read_only_or_strided_array_is_not_copied():
    array = np.arange(12.0).reshape(3, 4)[:, ::2]
    array.flags.writeable = False
    assert describe(array)[1].data_ptr() == array.ctypes.data
    assert one(array) == one(array.copy()) and not array.flags.writeable
    assert one(np.array([(1, 2)] * 2, "i1,f4")["f1"]).mean == one(np.full(2, 2, ">f4")).mean == 2


@pytest.mark.parametrize("shape", [(700, 900), (2, 300_001), (300_001, 2), (3, 500, 400)])
def test_a_checksum_does_not_depend_on_strides(shape):
    x = torch.arange(math.prod(shape)).float().view(shape).transpose(0, -1)
    assert one(x) == one(x.contiguous())


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_checksum_misses_no_change_that_sums_would(as_on_a_gpu):
    def checksum(x):
        if as_on_a_gpu:
            return tuple(checksums._row_hashes(x.flatten(), checksums._keys(x.device)).tolist())
        return checksums.checksum([x])

    x = torch.arange(1.0, 1024**2 + 1).view(1024, 1024)
    swapped, flipped = x.clone(), x.clone()
    swapped[0, :2] = x[0, :2].flip(0)
    flipped[:2, :2] *= -1
    variants = [x, swapped, flipped, -x, x.T, x.flip(0), x.roll(4, 0)]
    assert len(set(map(checksum, variants))) == len(variants)


def test_the_checksum_in_a_save_is_the_one_that_older_saves_hold():
    assert states._stored_checksum(torch.arange(5000.0)) == 2803042187


def test_the_walk_names_each_entry_as_an_expression_would():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2, False))
    model[1].weight = model[0].weight
    model.register_buffer("mask", torch.ones(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    pair = collections.namedtuple("Pair", "a b")(1, dataclasses.make_dataclass("D", ["x"])(2))
    value = {"model": model, "opt": optimizer, 3: [pair]}
    value["self"] = value
    roles = {each.path: each.role for each in entries.walk(value, "v", [model])}
    assert {path: role for path, role in roles.items() if role not in ("value", "container")} == {
        "v['model'].0.weight": "parameter",
        "v['model'].0.weight.grad": "gradient",
        "v['model'].mask": "buffer",
        "v['opt'].state[0.weight]['momentum_buffer']": "state",
    }
    assert {"v['opt'].param_groups[0]['lr']", "v[3][0].b.x", "v['self']"} <= roles.keys()


def test_a_value_past_the_limits_is_refused():
    with pytest.raises(entries.TooManyEntries, match="more than 10 entries"):
        entries.walk([0] * 10, "v", most=10)
    deep = []
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(entries.TooManyEntries, match="deep"):
        entries.walk(deep, "v")

import threading

import numpy as np
import pytest
import torch

import nbdist

DTYPES = [
    getattr(torch, name)
    for name in [
        "bool",
        "uint8",
        "uint16",
        "int64",
        "float16",
        "bfloat16",
        "float64",
        "complex64",
        "float8_e4m3fn",
    ]
]


def test_tensors_of_any_dtype_go_there_and_back(cluster):
    sent = [torch.arange(6).reshape(2, 3).to(dtype) for dtype in DTYPES]
    cluster.push(tensors=sent)
    for tensors in cluster.pull("tensors"):
        assert [each.dtype for each in tensors] == DTYPES
        assert [each.tolist() for each in tensors] == [each.tolist() for each in sent]


def test_every_kind_of_tensor_keeps_its_values(cluster):
    base = torch.arange(12.0).reshape(3, 4)
    kinds = {
        "transposed": base.T,
        "row": base[1],
        "expanded": torch.ones(1).expand(4),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(2.5),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "loss": torch.ones(2, requires_grad=True).sum(),
        "parameter": torch.nn.Parameter(base),
        "sparse": base.to_sparse(),
    }
    cluster.push(kinds=kinds)
    for name, back in cluster.pull("kinds", rank=2).items():
        sent = kinds[name]
        assert (type(back), back.layout, back.requires_grad) == (
            type(sent),
            sent.layout,
            sent.requires_grad,
        )
        assert torch.equal(back.to_dense(), sent.to_dense()), name


def test_shared_memory_stays_shared_and_a_small_view_travels_alone(cluster):
    base = torch.zeros(1000)
    cluster.push(pair=(base, base.view(10, 100)), piece=base[:2])
    cluster.run("pair[0].add_(1); y = pair[1].sum().item(), piece.untyped_storage().nbytes()")
    assert cluster.pull("y", rank=0) == (1000, 8)


def test_large_values_arrive_whole_and_writable(cluster):
    array = np.random.default_rng(0).random(1_500_000)
    many = [torch.full((300_000,), float(i)) for i in range(9)]
    cluster.push(array=array, many=many)
    cluster.run("array += rank")
    arrays, manies = cluster.pull("array", "many")
    assert all(np.array_equal(arrays[rank], array + rank) for rank in range(3))
    assert all(torch.equal(back, sent) for back, sent in zip(manies[2], many, strict=True))
    assert arrays[0].flags.writeable


def test_what_cannot_be_pushed_is_named_and_nothing_changes(cluster):
    cluster.push(y=1)
    with pytest.raises(nbdist.TransferError, match=r"lock \(lock\) cannot be copied"):
        cluster.push(y=2, lock=threading.Lock())
    assert cluster.pull("y") == [1, 1, 1]


def test_a_name_that_a_rank_lacks_is_reported_with_that_rank(cluster):
    cluster.run("if rank != 1: only = rank")
    with pytest.raises(nbdist.TransferError, match=r"rank 1\. There is no variable only"):
        cluster.pull("only")
    assert cluster.pull("only", rank=2) == 2
    with pytest.raises(nbdist.OptionError, match="only ranks 0-2"):
        cluster.pull("only", rank=3)


def test_what_cannot_be_pulled_or_rebuilt_gives_a_short_error(cluster):
    cluster.run(
        "numbers = (i for i in range(3))\n"
        "class Fragile:\n"
        "    def __reduce__(self): return int, ('x',)\n"
        "fragile = Fragile()"
    )
    with pytest.raises(nbdist.TransferError, match=r"ranks 0-2\. numbers \(generator\) cannot"):
        cluster.pull("numbers")
    with pytest.raises(nbdist.TransferError, match="fragile arrived but cannot be rebuilt"):
        cluster.pull("fragile")
    assert cluster.pull("rank") == [0, 1, 2]

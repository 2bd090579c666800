"""A tensor's record is read straight into memory, and gives what torch.load would."""

import io

import pytest
import torch

from nbdist.rank.saves import records
from nbdist.saves.files import SaveError, SaveFiles

TENSORS = [
    # As long as the other parts of torch's archive, whose place must not be taken for the values'.
    *(torch.arange(size, dtype=torch.uint8) for size in range(1, 500)),
    *(torch.tensor(list(text), dtype=torch.uint8) for text in (b"1", b"64", b"little", b"3\n")),
    torch.tensor(3.0),
    torch.tensor([True, False]),
    torch.tensor([1 + 2j]),
    torch.arange(12, dtype=torch.bfloat16).view(3, 4).T,
    torch.arange(100.0)[40:50],
    torch.arange(2.0**18),
]


def written(folder, tensors):
    (folder / "tensors").mkdir()
    files = SaveFiles(folder, "0" * 12)
    reader = records.RecordReader(files)
    reader.records |= records.write(files, 0, {str(i): each for i, each in enumerate(tensors)})
    return reader, folder / files.tensors(0)


def read(reader, tensors):
    copies = [torch.zeros(each.shape, dtype=each.dtype) for each in tensors]
    for i, each in enumerate(copies):
        reader.want(str(i), each)
    reader.read()
    return copies


def test_tensors_of_every_size_are_read_without_unpickling(tmp_path, monkeypatch):
    reader, _ = written(tmp_path, TENSORS)
    monkeypatch.delattr(torch, "load")
    assert all(map(torch.equal, read(reader, TENSORS), TENSORS))


def test_torch_reads_the_same_values(tmp_path):
    reader, file = written(tmp_path, TENSORS)
    content = file.read_bytes()
    for record, tensor in zip(reader.records.values(), TENSORS, strict=True):
        archive = io.BytesIO(content[record.offset : record.offset + record.length])
        assert torch.equal(torch.load(archive), tensor)


def test_an_empty_tensor_has_a_record_too(tmp_path):
    reader, _ = written(tmp_path, [torch.empty(0, 3)])
    assert read(reader, [torch.empty(0, 3)])[0].shape == reader.value("0").shape == (0, 3)


def test_a_changed_byte_of_a_small_tensor_is_noticed(tmp_path):
    reader, file = written(tmp_path, [torch.tensor(3.0)])
    content = bytearray(file.read_bytes())
    content[reader.records["0"].values_at] ^= 1
    file.write_bytes(content)
    with pytest.raises(SaveError, match="changed"):
        read(reader, [torch.tensor(3.0)])

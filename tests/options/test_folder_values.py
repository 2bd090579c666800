import pytest

from nbdist.errors import OptionError
from nbdist.options import values


def test_a_folder_may_begin_with_a_variable_and_is_text_after_that(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    assert values.folder("$SCRATCH/$HOME", "save") == "/scratch/me/$HOME"
    assert values.folder("${SCRATCH}2", "save") == "/scratch/me2"
    monkeypatch.delenv("SCRATCH")
    with pytest.raises(OptionError, match="SCRATCH, which is not set"):
        values.folder("$SCRATCH/run", "save")

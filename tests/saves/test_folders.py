"""The folder of a save, without any rank."""

import itertools
import json
import os
import shutil

import pytest

from nbdist.saves import folders
from nbdist.saves.files import METADATA, SaveError
from nbdist.saves.manifest import Platform, SaveManifest


def draft(folder, text):
    files = folders.begin(folder)
    names = files.tensors(0), files.objects(0), files.keys, files.shared
    listed = {name: files.write(name, text.encode()) for name in names}
    (folder / files.draft).write_text(text)
    manifest = SaveManifest(0.0, 1, 0, Platform("2", "3", "cpu"), {}, {}, {}, listed)
    folders.prepare(files, manifest)
    return files


def save(folder, text):
    folders.commit(draft(folder, text))


def loaded(folder):
    """What nbdist finds, which must be what a script finds."""
    files, _ = folders.open_save(folder)
    text = files.read(files.tensors(0))
    assert (folder / METADATA).read_bytes().startswith(text)
    return text.decode()


def files_in(folder):
    return sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file())


class Killed(BaseException):
    pass


def killed_at(number, action):
    """Whether it had that many steps on the disk."""
    calls = itertools.count()

    def dying(function):
        def call(*args, **kwargs):
            if next(calls) == number:
                raise Killed
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "replace", "unlink", "rmdir", "mkdir", "open", "listdir"):
            patch.setattr(os, name, dying(getattr(os, name)))
        try:
            action()
        except Killed:
            return True
    return False


@pytest.mark.parametrize("earlier", ["old", None])
def test_killed_at_any_step_one_save_is_whole_and_the_next_cleans_up(tmp_path, earlier):
    seen = []
    for number in itertools.count():
        folder = tmp_path / str(number)
        if earlier:
            save(folder, earlier)
        if not killed_at(number, lambda: save(folder, "new")):  # noqa: B023
            break
        seen.append(loaded(folder) if folders.has_save(folder) else None)
        save(folder, "next")
        assert loaded(folder) == "next" and len(files_in(folder)) == 6
        assert len(list(folder.iterdir())) == 2
    assert [each for each, _ in itertools.groupby(seen)] == [earlier, "new"]


def test_of_two_saves_at_once_the_later_one_stays(tmp_path):
    save(tmp_path, "old")
    first, second = draft(tmp_path, "first"), draft(tmp_path, "second")
    with pytest.raises(FileNotFoundError):
        folders.commit(first)
    assert folders.is_overtaken(first) and not folders.is_overtaken(second)
    folders.abandon(first)
    assert loaded(tmp_path) == "old"
    folders.commit(second)
    folders.abandon(second)
    assert loaded(tmp_path) == "second"


@pytest.mark.parametrize(
    "name", ["notes.txt", "tensors/.metadata", "tensors", "nbdist-x/keys.json"]
)
def test_what_is_no_save_is_left_alone(tmp_path, name):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text("mine")
    for folder, cause in ((tmp_path, "is not a save"), (file, "is a file")):
        with pytest.raises(SaveError, match=cause):
            save(folder, "new")
        with pytest.raises(SaveError, match="There is no save"):
            loaded(folder)
    assert files_in(tmp_path) == [name] and file.read_text() == "mine"


def test_a_users_files_in_a_save_outlive_the_next(tmp_path):
    folders.commit(files := draft(tmp_path, "old"))
    own = {"notes.txt", "tensors/__0_0.distcp", f"{files.home}/plot.png"}
    for name in own:
        (tmp_path / name).touch()
    save(tmp_path, "new")
    assert loaded(tmp_path) == "new" and own < set(files_in(tmp_path))
    (tmp_path / METADATA).write_text("a script has saved here")
    with pytest.raises(SaveError, match=r"it has tensors/__0_0\.distcp"):
        save(tmp_path, "next")


def test_a_damaged_save_is_kept_until_a_new_one_is_whole(tmp_path):
    save(tmp_path, "old")
    (tmp_path / METADATA).write_text("cut")
    before = files_in(tmp_path)
    folders.abandon(draft(tmp_path, "new"))
    assert files_in(tmp_path) == before
    save(tmp_path, "new")
    assert loaded(tmp_path) == "new" and len(files_in(tmp_path)) == 6


def test_a_newer_format_is_neither_loaded_nor_replaced(tmp_path):
    folders.commit(files := draft(tmp_path, "old"))
    (tmp_path / files.manifest).write_text(json.dumps({"format": 2}))
    with pytest.raises(SaveError, match=r"has format 2.*\n.*upgrade nbdist"):
        loaded(tmp_path)
    seal = (tmp_path / METADATA).read_text()
    (tmp_path / METADATA).write_text(seal.replace("format 1", "format 2"))
    with pytest.raises(SaveError, match="has format 2"):
        save(tmp_path, "new")


@pytest.mark.parametrize("has_links", [True, False])
def test_a_save_that_is_set_aside_or_copied_loads_from_there(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    save(folder := tmp_path / "run", "0")
    for number in (1, 2):
        files = draft(folder, str(number))
        assert folders.set_aside(folder) == tmp_path / f"run.{number}"
        folders.commit(files)
    shutil.copytree(folder, tmp_path / "copy")
    assert [loaded(tmp_path / each) for each in ("run.1", "run.2", "run", "copy")] == [*"0122"]


def test_a_part_of_a_save_and_a_dangling_link_are_named_as_such(tmp_path):
    save(tmp_path / "run", "old")
    with pytest.raises(SaveError, match=f"Name {tmp_path}/run"):
        loaded(tmp_path / "run" / "tensors")
    (tmp_path / "link").symlink_to("nowhere")
    with pytest.raises(SaveError, match="is a link to nowhere"):
        save(tmp_path / "link", "new")


def test_a_field_that_a_later_version_has_added_is_passed_over():
    manifest = SaveManifest(0.0, 1, 0, Platform("2", "3", "cpu"), {}, {}, {})
    stored = json.loads(manifest.to_json())
    stored["platform"]["driver"] = stored["comment"] = "new"
    assert SaveManifest.from_json(stored) == manifest

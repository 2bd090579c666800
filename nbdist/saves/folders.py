"""Replaces the save in a folder by another, so that one of them is whole at every moment.

It takes no lock, which not every shared file system has. A save is finished by renaming its draft,
and the next one to begin removes any draft. So a save without a draft that is not the current one
never will be, and its files can go.
"""

from __future__ import annotations

import itertools
import os
import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from nbdist.saves import files as formats
from nbdist.saves.files import ID, METADATA, SaveError, SaveFiles
from nbdist.saves.manifest import SaveManifest

_HOME = re.compile(f"nbdist-({ID})")
_IN_HOME = re.compile(r"(manifest|keys|shared)\.json|rank-\d+\.pickle")
_IN_TENSORS = re.compile(rf"({ID})-\d+\.distcp|\.metadata\.({ID})")
_NOBODYS = {"lost+found", ".ipynb_checkpoints"}


def open_save(folder: Path, check: bool = True) -> tuple[SaveFiles, SaveManifest]:
    """With `check`, all is looked at but the contents of the ranks' files."""
    try:
        if not (found := formats.read_seal(folder)):
            raise _why_none(folder)
    except OSError as error:
        raise SaveError(f"{folder} cannot be read: {error.strerror}.") from None
    files, manifest = formats.read_manifest(folder, found)
    if check:
        files.check_sizes()
        formats.check_metadata(files, found)
        files.read(files.keys)
        files.read(files.shared)
    return files, manifest


def _why_none(folder: Path) -> SaveError:
    if has_save(folder):
        is_there = (folder / METADATA).exists()
        how = "is cut short or has been overwritten" if is_there else "is missing"
        return formats.damaged(folder, f"{METADATA} {how}")
    if _ids(folder):
        return SaveError(f"There is no save in {folder}: one was begun, and not finished.")
    if folder.name == "tensors" and has_save(folder.parent):
        return SaveError(f"{folder} is only a part of a save.\nName {folder.parent}.")
    cause = "it has other files" if _names(folder) else "it is empty"
    if not folder.is_dir():
        cause = "it is a file" if folder.exists() else "there is no such folder"
    return SaveError(f"There is no save in {folder}: {cause}.\nName one that %nbdist save wrote.")


def has_save(folder: Path) -> bool:
    """Whole or damaged."""
    finished = (each for each in _ids(folder) if not _has_draft(folder, each))
    return any((folder / SaveFiles(folder, each).manifest).exists() for each in finished)


def check_usable(folder: Path) -> None:
    if folder.is_symlink() and not folder.exists():
        target = os.readlink(folder)
        raise SaveError(f"{folder} is a link to {target}, which does not exist.\nMake that folder.")
    if folder.exists() and not folder.is_dir():
        raise SaveError(f"{folder} is a file, and a save is a folder.\nName another.")
    if formats.read_seal(folder):
        return
    others = _names(folder) - _NOBODYS
    if (folder / "tensors").is_dir() and not _names(folder / "tensors"):
        others.discard("tensors")
    if any(map(_HOME.fullmatch, others)):  # unless a script has put its own checkpoint there since
        others = {e for e in _names(folder / "tensors") if e.endswith(".distcp")}
        others = {f"tensors/{each}" for each in others if not _IN_TENSORS.fullmatch(each)}
    if others:
        raise SaveError(
            f"{folder} is not a save, and is not empty: it has {min(others)}. It was left alone.\n"
            "Name a new or empty folder, or one with an earlier save."
        )


def begin(folder: Path) -> SaveFiles:
    check_usable(folder)
    unfinished = {each for each in _ids(folder) if _has_draft(folder, each)}
    for each in unfinished:
        (folder / SaveFiles(folder, each).draft).unlink(missing_ok=True)
    # Where `.metadata` is damaged, what it stood for is kept until there is something better.
    _sweep(folder, _ids(folder) if formats.read_seal(folder) else unfinished)
    files = SaveFiles(folder, secrets.token_hex(6))
    (folder / files.home).mkdir(parents=True)
    try:
        (folder / "tensors").mkdir(exist_ok=True)
        (folder / files.draft).touch(exist_ok=False)
    except OSError:
        abandon(files)
        raise
    return files


def is_overtaken(files: SaveFiles) -> bool:
    """Whether another save has removed its draft."""
    return not _has_draft(files.folder, files.id) and bool(_ids(files.folder) - {files.id})


def prepare(files: SaveFiles, manifest: SaveManifest) -> None:
    """Once all else is written, and the draft has torch's part."""
    folder, text = files.folder, manifest.to_json()
    files.write(files.manifest, text)
    with open(folder / files.draft, "r+b") as draft:
        draft.write(formats.seal(files, text, draft.read()))
        draft.flush()
        os.fsync(draft.fileno())
    for each in (folder / files.home, folder / "tensors", folder, folder.parent):
        _sync(each)


def commit(files: SaveFiles) -> None:
    os.replace(files.folder / files.draft, files.folder / METADATA)
    _sync(files.folder / "tensors")
    with suppress(OSError):  # the next save tries again
        _sweep(files.folder, _ids(files.folder))


def abandon(files: SaveFiles) -> None:
    """Does nothing to one that has been committed."""
    with suppress(OSError, SaveError):
        (files.folder / files.draft).unlink(missing_ok=True)
        _sweep(files.folder, {files.id})
        if not _ids(files.folder):
            (files.folder / "tensors").rmdir()


def set_aside(folder: Path) -> Path:
    """Gives the current save a second home, as `DIR.1`, and leaves it where it is."""
    names = _files_of(folder, {each for each in _ids(folder) if not _has_draft(folder, each)})
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (sibling := folder.with_name(f"{folder.name}.{number}")).mkdir()
            break
    try:
        for name in names + [METADATA] * (folder / METADATA).exists():
            (sibling / name).parent.mkdir(exist_ok=True)
            try:
                os.link(folder / name, sibling / name)
            except OSError:  # not every file system has links
                _sync(shutil.copy(folder / name, sibling / name))
    except OSError:
        shutil.rmtree(sibling, ignore_errors=True)
        raise
    for each in (*sibling.iterdir(), sibling, sibling.parent):
        _sync(each)
    return sibling


def _sweep(folder: Path, ids: set[str]) -> None:
    # In this order: one that has no draft by now is current by now, or never.
    dead = {each for each in ids if not _has_draft(folder, each)}
    if current := formats.read_seal(folder):
        dead.discard(current[1])
    for name in _files_of(folder, dead):
        (folder / name).unlink(missing_ok=True)
    for each in dead:
        with suppress(OSError):  # the user has put something into it
            (folder / SaveFiles(folder, each).home).rmdir()


def _files_of(folder: Path, ids: set[str]) -> list[str]:
    homes = (SaveFiles(folder, each).home for each in ids)
    found = [
        f"{home}/{e}" for home in homes for e in _names(folder / home) if _IN_HOME.fullmatch(e)
    ]
    matches = filter(None, map(_IN_TENSORS.fullmatch, _names(folder / "tensors")))
    return sorted(found) + [f"tensors/{each[0]}" for each in matches if each[1] in ids]


def _ids(folder: Path) -> set[str]:
    homes = map(_HOME.fullmatch, _names(folder))
    others = map(_IN_TENSORS.fullmatch, _names(folder / "tensors"))
    return {each[1] or each[2] for each in (*homes, *others) if each}


def _has_draft(folder: Path, save: str) -> bool:
    try:
        (folder / SaveFiles(folder, save).draft).open("rb").close()  # NFS caches a mere `stat`
    except FileNotFoundError:
        return False
    return True


def _names(folder: Path) -> set[str]:
    try:
        return set(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return set()


def _sync(path: Path | str) -> None:
    with suppress(OSError):  # some file systems refuse this for a folder, and need none
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

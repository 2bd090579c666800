"""The files of one save, and reading them so that damage is noticed.

    DIR/tensors/.metadata           torch's, and after it a line that names the save and checks it
    DIR/tensors/ID-RANK.distcp      the records that a rank has written
    DIR/nbdist-ID/manifest.json     with the size of every other file
    DIR/nbdist-ID/keys.json         the key table
    DIR/nbdist-ID/shared.json       the records that several ranks need
    DIR/nbdist-ID/rank-RANK.pickle  a rank's live objects and random states, and its records

Only `.metadata` has the same name in every save, so one rename replaces a save, for torch too.
"""

from __future__ import annotations

import errno
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from nbdist.errors import Error
from nbdist.saves.manifest import FORMAT, SaveManifest

METADATA = "tensors/.metadata"
ID = "[0-9a-f]{12}"
_SEAL = re.compile(rf"\nnbdist save ({ID}) format (\d+) manifest (\w{{32}}) above (\w{{32}})\n\Z")
_LONGEST_SEAL = 200


class SaveError(Error):
    """A save could not be written or loaded."""


class NewerSave(SaveError):
    """It has a format that this version does not know."""


@dataclass(frozen=True)
class SaveFiles:
    """Each name is relative to the folder."""

    folder: Path
    id: str
    listed: Mapping[str, tuple[int, str]] = field(default_factory=dict)  # as in the manifest

    @property
    def home(self) -> str:
        return f"nbdist-{self.id}"

    @property
    def draft(self) -> str:
        """What becomes `.metadata`. It is there for as long as the save may yet be finished."""
        return f"{METADATA}.{self.id}"

    @property
    def manifest(self) -> str:
        return f"{self.home}/manifest.json"

    @property
    def keys(self) -> str:
        return f"{self.home}/keys.json"

    @property
    def shared(self) -> str:
        return f"{self.home}/shared.json"

    def objects(self, rank: int) -> str:
        return f"{self.home}/rank-{rank}.pickle"

    def tensors(self, rank: int) -> str:
        return f"tensors/{self.id}-{rank}.distcp"

    def write(self, name: str, content: bytes) -> tuple[int, str]:
        """Gives its line for the manifest."""
        with open(self.folder / name, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return len(content), checksum(content)

    def read(self, name: str) -> bytes:
        try:
            content = (self.folder / name).read_bytes()
        except OSError as error:
            raise self.unreadable(name, error) from None
        if name in self.listed and checksum(content) != self.listed[name][1]:
            raise self.changed(name)
        return content

    def check_sizes(self) -> None:
        for name, (size, _) in self.listed.items():
            try:
                found = (self.folder / name).stat().st_size
            except OSError as error:
                raise self.unreadable(name, error) from None
            if found != size:
                how = "is cut short" if found < size else "has grown"
                raise damaged(self.folder, f"{name} {how}, with {found:,} bytes of {size:,}")

    def changed(self, name: str) -> SaveError:
        return damaged(self.folder, f"{name} does not match its checksum")

    def unreadable(self, name: str, error: OSError) -> SaveError:
        if isinstance(error, FileNotFoundError):
            return damaged(self.folder, f"{name} is missing")
        return SaveError(f"{self.folder / name} cannot be read: {error.strerror}.")


def checksum(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def damaged(folder: Path, cause: str) -> SaveError:
    return SaveError(
        f"The save in {folder} is damaged: {cause}.\n"
        "If it is a copy, copy the whole folder again. Otherwise load another save."
    )


def cannot_write(folder: Path, error: OSError) -> SaveError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    fix = "Make room, or name another folder. A new save needs room beside the earlier one."
    return SaveError(
        f"The save cannot be written to {folder}: {error.strerror or error}.\n"
        f"{fix if is_full else 'Name a folder that every node can write to.'}"
    )


def seal(files: SaveFiles, manifest: bytes, metadata: bytes) -> bytes:
    """The end of `.metadata`. torch reads only as far as its pickle goes."""
    checks = f"manifest {checksum(manifest)} above {checksum(metadata)}"
    return f"\nnbdist save {files.id} format {FORMAT} {checks}\n".encode()


def read_seal(folder: Path) -> re.Match[str] | None:
    """None if `.metadata` is missing or has none. Raises OSError and NewerSave."""
    try:
        with open(folder / METADATA, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_SEAL))
            found = _SEAL.search(file.read().decode("latin-1"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    if found:
        _check_format(folder, int(found[2]))
    return found


def read_manifest(folder: Path, found: re.Match[str]) -> tuple[SaveFiles, SaveManifest]:
    files = SaveFiles(folder, found[1])
    text = files.read(files.manifest)
    try:
        fields = json.loads(text)
        _check_format(folder, fields["format"])
    except (ValueError, KeyError, TypeError):
        raise damaged(folder, f"{files.manifest} is cut short or is no manifest") from None
    if checksum(text) != found[3]:
        raise files.changed(files.manifest)
    manifest = SaveManifest.from_json(fields)
    return SaveFiles(folder, files.id, manifest.files), manifest


def check_metadata(files: SaveFiles, found: re.Match[str]) -> None:
    if checksum(files.read(METADATA)[: -len(found[0])]) != found[4]:
        raise files.changed(METADATA)


def _check_format(folder: Path, number: int) -> None:
    if number > FORMAT:
        raise NewerSave(
            f"The save in {folder} has format {number}, and this nbdist knows only up to "
            f"{FORMAT}.\nA newer one wrote it: upgrade nbdist."
        )

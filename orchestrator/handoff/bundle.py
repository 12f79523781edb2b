"""The bundle's format.

SHA256SUMS    of every other file; written last
bundle.json   what a hub would lose, such as links and modes, and what `adopt` must know
arm/          the arm directory, less its lease and its older checkpoints
code/  inputs/
README.md  spec.json  updates.csv    for people
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from orchestrator.errors import BadInputError, ImpossibleError
from orchestrator.model.records import Handoff, Stored
from trainonce.hashing import hash_file, hash_json
from trainonce.storage import Storage, sync

SUMS, RECORD, UNFINISHED = "SHA256SUMS", "bundle.json", "UNFINISHED.json"
FOR_PEOPLE = README, SPEC, UPDATES = "README.md", "spec.json", "updates.csv"
_LINE = re.compile(rb"(\\?)([0-9a-fA-F]{64}) [ *](?:\./)?(.+)", re.DOTALL)
_ESCAPES = {b"\\": b"\\\\", b"\n": b"\\n", b"\r": b"\\r"}  # as sha256sum writes them
_COPY_AGAIN = "Copy the bundle again. Nothing was adopted."


class BundledCheckpoint(Stored):
    update: int
    name: str  # below the output folder
    files: list[str]  # with its seal
    kept: bool = False  # it lies beside the output folder


class BundledInput(Stored):
    digest: str
    place: str | None  # None: it was too large, and the other side must have it


class BundleRecord(Stored):
    handoff: Handoff
    listing: str  # the digest of the other lines of SHA256SUMS
    checkpoints: list[BundledCheckpoint]  # newest first
    inputs: dict[str, BundledInput]
    versions: dict[str, str]
    withheld: dict[str, bool]  # whether the arm cannot do without each secret
    masked: list[str]  # files that held one
    notes: list[str]
    executable: list[str]
    links: dict[str, str]
    empty_folders: list[str]


@dataclass(frozen=True)
class Bundle:
    folder: Path
    record: BundleRecord
    sums: dict[str, str]

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        """Reads only the two lists, and makes sure that every name in them stays inside the folder."""
        if not (folder / SUMS).is_file():
            if (folder / UNFINISHED).exists():
                raise ImpossibleError(f"{folder} is not finished. Run `trainonce handoff` again where it was made.")
            raise BadInputError(
                f"{folder} is not a bundle: it has no {SUMS}. Name a folder that `trainonce handoff` made."
            )
        sums = dict(_read_sums(_inside(folder, SUMS)))
        for name in sums:
            _inside(folder, name)
        if not (folder / RECORD).is_file() or hash_file(_inside(folder, RECORD)) != sums.pop(RECORD, None):
            raise damaged(folder, [f"{RECORD} is missing or has changed"])
        try:
            record = BundleRecord.model_validate(Storage().read(folder / RECORD))
        except ValidationError as error:
            raise damaged(folder, [f"{RECORD}: {error.errors()[0]['loc']}: {error.errors()[0]['msg']}"]) from None
        if hash_json(sums) != record.listing:
            raise damaged(folder, [f"{SUMS} is not the list that was made"])
        places = (each.place for each in record.inputs.values() if each.place)
        names = [*sums, *record.links, *record.empty_folders, *record.executable, *record.masked, *places]
        for name in (*names, *(each.name for each in record.checkpoints)):
            _check_name(folder, name)
        for name in names:
            if not record.links.keys().isdisjoint(map(str, PurePosixPath(name).parents)):
                raise _leaves(folder, name)
        return cls(folder, record, sums)


def damaged(folder: Path, problems: list[str]) -> ImpossibleError:
    more = f"; and {len(problems) - 10} more" if problems[10:] else ""
    return ImpossibleError(f"The bundle {folder} is damaged: {'; '.join(problems[:10])}{more}. {_COPY_AGAIN}")


def write_sums(folder: Path, sums: Mapping[str, str]) -> None:
    draft = folder / f".{SUMS}"
    with draft.open("wb") as file:
        for name, digest in sorted(sums.items()):
            plain = os.fsencode(name)
            escaped = re.sub(rb"[\\\n\r]", lambda match: _ESCAPES[match[0]], plain)
            file.write(b"%s%s  %s\n" % (b"" if escaped == plain else b"\\", digest.encode(), escaped))
    sync(draft)
    Storage().move(draft, folder / SUMS)


def _read_sums(path: Path) -> Iterator[tuple[str, str]]:
    plain = {escaped: character for character, escaped in _ESCAPES.items()}
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line := line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n"):
                if (match := _LINE.fullmatch(line)) is None:
                    raise damaged(path.parent, [f"line {number} of {SUMS} is not a checksum and a name"])
                name = re.sub(rb"\\[\\nr]", lambda each: plain[each[0]], match[3]) if match[1] else match[3]
                yield os.fsdecode(name), match[2].decode().lower()


def _check_name(folder: Path, name: str) -> None:
    if "\0" in name or not {"", ".", ".."}.isdisjoint(name.split("/")):
        raise _leaves(folder, name)


def _inside(folder: Path, name: str) -> Path:
    _check_name(folder, name)
    if not Path(os.path.realpath(folder / name)).is_relative_to(os.path.realpath(folder)):
        raise BadInputError(
            f"{folder / name} is a link that leads out of the bundle. If this is a hub's cache, download the bundle "
            "to a folder of its own, or copy it with `cp -rL`. Nothing was adopted."
        )
    return folder / name


def _leaves(folder: Path, name: str) -> BadInputError:
    return BadInputError(
        f"The bundle {folder} lists {name!r}, which leads out of it. Nothing was adopted. Have it made again."
    )

"""Bringing a folder on one side up to a listing from the other. Only what it lacks is sent, and a cut loses nothing.

    FOLDER/                  the files
    FOLDER.state/index.json  the digest, size and time of each as it was put there
    FOLDER.state/DIGEST.part a file on its way; without the suffix, one that has arrived and been verified

A file gets its place by a rename, and is never written there.
"""

import hashlib
import io
import os
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from orchestrator.armdir.folders import require_space
from orchestrator.errors import BadInputError, ImpossibleError, listed
from orchestrator.progress import Progress
from orchestrator.schemas.transfers import FilePart, Shipment
from orchestrator.sdk.ssh.wire import BLOCK
from trainonce.storage import Record, Storage

_OURS = ".trainonce"


class Mirror:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._state = folder.with_name(f"{folder.name}.state")

    def lacks(self, shipment: Shipment) -> list[FilePart]:
        """Each content once, from where an earlier copy of it has stopped."""
        self._check(shipment)
        self._state.mkdir(mode=0o700, parents=True, exist_ok=True)
        here, pieces = {*self._intact().values(), *os.listdir(self._state)}, dict[str, FilePart]()
        for name, file in shipment.files.items():
            if file.digest not in here and file.digest not in pieces:
                part = self._state / f"{file.digest}.part"
                begun = min(part.stat().st_size, file.size) if part.name in here else 0
                pieces[file.digest] = FilePart(name=name, digest=file.digest, size=file.size, offset=begun)
        require_space(self.folder, sum(each.size - each.offset for each in pieces.values()), "Make room there.")
        return [*pieces.values()]

    def receive(self, pieces: Sequence[FilePart], blocks: Iterable[bytes]) -> None:
        """One that does not come as it was listed is dropped, and `settle` misses it."""
        stream = io.BufferedReader(_Blocks(blocks), BLOCK)
        for piece in pieces:
            part = self._state / f"{piece.digest}.part"
            # Never truncated: the process of a copy that was cut may still be writing the same bytes.
            with open(os.open(part, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
                digest = hashlib.sha256()
                while block := file.read(min(BLOCK, piece.offset - file.tell())):
                    digest.update(block)
                left = piece.size - piece.offset
                while left:
                    if not (block := stream.read1(min(BLOCK, left))):
                        raise ImpossibleError(f"The copy of {piece.name} has stopped short. Run this again.")
                    digest.update(block)
                    left -= file.write(block)
            if digest.hexdigest() == piece.digest:
                part.replace(self._state / piece.digest)
            else:
                part.unlink()

    def replaced_inputs(self, shipment: Shipment) -> list[Path]:
        """Those of the shipment's inputs that are here with other contents."""
        index, found = self._index(), []
        for name in (each for each in shipment.inputs if os.path.exists(self.folder / each)):
            old = {key: known[0] for key, known in index["files"].items() if _within(key, [name])}
            if old != {key: file.digest for key, file in shipment.files.items() if _within(key, [name])}:
                found.append(self.folder / name)
        return found

    def settle(self, shipment: Shipment) -> None:
        """Put the files in their places, and remove what else lies in the shipment's `whole` folders."""
        self._check(shipment)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        index, intact = self._index(), self._intact()
        new = {name: file for name, file in shipment.files.items() if intact.get(name) != file.digest}
        holders = {digest: name for name, digest in intact.items()}
        for digest in {file.digest for file in new.values()} & holders.keys():  # before any of them is replaced
            self._put(self.folder / holders[digest], self._state / digest, keep=True)
        if lost := [name for name, file in new.items() if not (self._state / file.digest).exists()]:
            raise ImpossibleError(f"{listed(lost)} changed while it was being sent. Run this again.")
        inputs = sorted({*index["inputs"], *shipment.inputs})
        self._prune(shipment, spared=[each for each in inputs if each not in shipment.inputs])
        last = {file.digest: name for name, file in new.items()}
        for name, file in new.items():
            self._put(self._state / file.digest, self._room_for(name), keep=last[file.digest] != name)
        for name, text in shipment.texts.items():
            (self._state / "text").write_text(text, encoding="utf-8")
            self._put(self._state / "text", self._room_for(name), keep=False)
        for name, target in shipment.links.items():
            Storage().remove(link := self._room_for(name))
            link.symlink_to(target)
        for name, file in shipment.files.items():
            found = (self.folder / name).stat()
            if bool(found.st_mode & stat.S_IXUSR) != file.executable:
                (self.folder / name).chmod(found.st_mode & 0o666 | ((found.st_mode & 0o444) >> 2) * file.executable)
            index["files"][name] = [file.digest, found.st_size, found.st_mtime_ns]
        files = {name: known for name, known in index["files"].items() if os.path.lexists(self.folder / name)}
        Storage().replace(self._state / "index.json", {"files": files, "inputs": inputs})
        for name in set(os.listdir(self._state)) - {"index.json"}:
            (self._state / name).unlink(missing_ok=True)

    def remove(self, spare: str = "") -> None:
        """All but the files at its top whose names start with `spare`."""
        Storage().remove(self._state)
        for name in Storage().names(self.folder) if spare else [""]:
            if not (spare and name.startswith(spare)):
                Storage().remove(self.folder / name)

    def _index(self) -> Record:
        return Storage().read(self._state / "index.json") or {"files": {}, "inputs": []}

    def _intact(self) -> dict[str, str]:
        """Scratch is purged, and a script may write to what it was given."""
        intact = dict[str, str]()
        for name, (digest, *then) in self._index()["files"].items():
            with suppress(FileNotFoundError, NotADirectoryError):
                found = (self.folder / name).lstat()
                intact |= {name: digest} if [found.st_size, found.st_mtime_ns] == then else {}
        return intact

    def _prune(self, shipment: Shipment, spared: Collection[str]) -> None:
        for top in shipment.whole:
            self._make_folder(top)
            for parent, folders, names in os.walk(self.folder / top):
                folders[:] = [each for each in folders if each != _OURS]
                for path in (Path(parent, each) for each in (*names, *folders)):
                    name = path.relative_to(self.folder).as_posix()
                    listed_here = name in shipment.files or _within(name, spared)
                    if not listed_here and (path.is_symlink() or not path.is_dir()):
                        path.unlink()

    def _make_folder(self, name: str) -> None:
        """Nothing is written or removed through a link, and a file may have become a folder."""
        place = self.folder
        for part in filter(None, name.split("/")):
            if (place := place / part).is_symlink() or place.is_file():
                place.unlink()
            place.mkdir(exist_ok=True)

    def _room_for(self, name: str) -> Path:
        self._make_folder(name.rpartition("/")[0])
        if (place := self.folder / name).is_dir() and not place.is_symlink():
            shutil.rmtree(place)
        return place

    def _put(self, source: Path, target: Path, *, keep: bool) -> None:
        (Path(shutil.copyfile(source, self._state / "copy")) if keep else source).replace(target)

    def _check(self, shipment: Shipment) -> None:
        for name in (*shipment.files, *shipment.links, *shipment.texts, *shipment.inputs, *shipment.whole):
            if "\0" in name or not {"", ".", ".."}.isdisjoint(name.split("/")):
                raise BadInputError(f"{name!r} would lead out of {self.folder}, so nothing was copied.")


def read_pieces(folder: Path, pieces: Sequence[FilePart]) -> Iterator[bytes]:
    """Exactly as many bytes as they list. Zeros stand for what is gone, which the receiver's digest tells."""
    for piece in pieces:
        left = piece.size - piece.offset
        with suppress(FileNotFoundError), (folder / piece.name).open("rb", buffering=0) as file:
            file.seek(piece.offset)
            while block := file.read(min(BLOCK, left)):
                left -= len(block)
                yield block
        yield from (bytes(min(BLOCK, left - start)) for start in range(0, left, BLOCK))


class FileEnd(Protocol):
    def lacking_files(self, folder: str, shipment: Shipment) -> list[FilePart]: ...

    def read_files(self, folder: str, pieces: Sequence[FilePart]) -> Iterator[bytes]: ...

    def receive_files(self, folder: str, pieces: Sequence[FilePart], blocks: Iterable[bytes]) -> None: ...


class ThisMachine:
    def lacking_files(self, folder: str, shipment: Shipment) -> list[FilePart]:
        return Mirror(Path(folder)).lacks(shipment)

    def read_files(self, folder: str, pieces: Sequence[FilePart]) -> Iterator[bytes]:
        return read_pieces(Path(folder), pieces)

    def receive_files(self, folder: str, pieces: Sequence[FilePart], blocks: Iterable[bytes]) -> None:
        Mirror(Path(folder)).receive(pieces, blocks)


def copy(source: FileEnd, shipment: Shipment, target: FileEnd, folder: str, what: str, progress: Progress) -> int:
    """Send what `folder` lacks, by way of this process. Return how many bytes that was. It has yet to be settled."""
    pieces = target.lacking_files(folder, shipment)
    total = sum(each.size - each.offset for each in pieces)

    def counted() -> Iterator[bytes]:
        done = 0
        for block in source.read_files(shipment.folder, pieces):
            progress(what, done := done + len(block), total)
            yield block

    if pieces:
        target.receive_files(folder, pieces, counted())
    return total


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._blocks, self._rest = iter(blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _within(name: str, folders: Iterable[str]) -> bool:
    return any(name == each or name.startswith(f"{each}/") for each in folders)

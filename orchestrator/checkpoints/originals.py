"""Makes a script's own files what they were at our copy of its save, so that however it resumes, it resumes there."""

import filecmp
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from trainonce.pieces import PieceHasher, hash_pieces
from trainonce.saving import kept
from trainonce.saving.checkpoints import Checkpoints, Choice
from trainonce.saving.digests import digest_files, digest_of, piece_size_of
from trainonce.saving.pattern import Found, natural_order
from trainonce.saving.seal import contents

_FLEETING = re.compile(r"20\d\d-?[01]\d-?[0-3]\d|\d\d-\d\d-\d\d|version_\d|job")
_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")


def resume_path(checkpoint: Path, places: kept.Places) -> Path:
    """What the script is told to resume from. It may read its folder or its number off that."""
    note = kept.read_note(checkpoint)
    if note and _has_a_place(note.primary, places):
        return places.path_of(note.primary)
    return kept.scripts_part(checkpoint)


def find_damaged(checkpoints: Checkpoints, choice: Choice, hasher: PieceHasher = hash_pieces) -> list[str]:
    """Those of the script's files that have the size and time of our copy, and other bytes than were sealed.

    The script loads its own files, so verifying the copy vouches only for those that are links to it.
    """
    if not (choice.found and choice.seal and kept.read_note(choice.path)):
        return []
    folder, place_of, sealed = choice.found.path, checkpoints.places.path_of, choice.seal.files
    names = [
        name
        for name in filter(kept.is_a_place, sealed)
        if kept.is_unchanged(folder / name, place_of(name)) and not place_of(name).samefile(folder / name)
    ]
    found = digest_files(
        [(place_of(name), sealed[name]["size"], piece_size_of(sealed[name])) for name in names], hasher
    )
    return [name for name, file in zip(names, found, strict=True) if digest_of(file) != digest_of(sealed[name])]


def put_back(checkpoints: Checkpoints, chosen: Found | None, damaged: Collection[str] = ()) -> list[str]:
    """Return what was done. Whatever is in the way goes to quarantine, and so do the `damaged`."""
    places, done = checkpoints.places, []
    for name in kept.read_first_save(checkpoints.output) if chosen is None else ():
        if _is_in_the_arm(name) and (path := places.path_of(name)).exists():
            own_folder = path.is_file() and len(PurePosixPath(name).parts) > 2 and _is_one_save(path.parent.name)
            checkpoints.quarantine(path := path.parent if own_folder else path)
            done.append(f"moved {path.name} to quarantine")
    checkpoints.storage.remove(kept.folder_beside(checkpoints.output) / kept.FIRST_SAVE)
    if chosen is None or kept.read_note(chosen.path) is None:
        return done
    names = _originals_of(chosen, places)
    for later, ours in dict(_later_saves(chosen.path, names, places)).items():
        links = [path for path in later.parent.iterdir() if path.is_symlink() and path.resolve() == later.resolve()]
        checkpoints.quarantine(later)
        for link in links:
            (draft := checkpoints.draft()).symlink_to(ours.name)
            checkpoints.install(draft, link)
        done.append(f"moved {later.name} to quarantine")
    for name in names:
        copy, original = chosen.path / name, places.path_of(name)
        alike = kept.is_unchanged(copy, original) or (original.is_file() and filecmp.cmp(copy, original, False))
        if name in damaged or not alike:
            _restore(checkpoints, copy, original, in_the_arm=_is_in_the_arm(name))
            done.append(f"put {original.name} back{', as it was damaged' if name in damaged else ''}")
    return done


def is_in_place(checkpoints: Checkpoints, chosen: Found) -> bool:
    """Whether sizes and times show that `put_back` has nothing to do for this copy."""
    places = checkpoints.places
    names = _originals_of(chosen, places)
    unchanged = all(kept.is_unchanged(chosen.path / name, places.path_of(name)) for name in names)
    return unchanged and not any(_later_saves(chosen.path, names, places))


def _originals_of(chosen: Found, places: kept.Places) -> list[str]:
    return [name for name in contents(chosen.path) if kept.is_a_place(name) and _has_a_place(name, places)]


def _is_one_save(folder: str) -> bool:
    return re.fullmatch(r"(?i)\D*(checkpoint|ckpt|epoch|step|iter|update)\D*\d+|\d+", folder) is not None


def _is_in_the_arm(name: str) -> bool:
    return not name.startswith(f"{kept.OUTSIDE}/")


def _has_a_place(name: str, places: kept.Places) -> bool:
    """A folder outside the arm may be on another cluster, or on a node's own disk."""
    return _is_in_the_arm(name) or places.path_of(name).parent.is_dir()


def _later_saves(checkpoint: Path, names: list[str], places: kept.Places) -> Iterator[tuple[Path, Path]]:
    """Those that are named alike with a higher number, and were written since. Each comes with its counterpart."""
    seen = {part for name in names for part in (PurePosixPath(name), *PurePosixPath(name).parents)}
    saved = min((checkpoint / name).stat().st_mtime for name in names) if names else 0.0
    for part in (each for each in seen if _is_in_the_arm(str(each)) and _NUMBER.search(each.name)):
        ours = places.path_of(str(part))
        for other in ours.parent.iterdir() if ours.parent.is_dir() else ():
            alike = _NUMBER.sub("0", other.name) == _NUMBER.sub("0", ours.name) and not other.is_symlink()
            higher = alike and natural_order(other.name) > natural_order(ours.name)
            if not (higher and part.with_name(other.name) not in seen and other.stat().st_mtime >= saved):
                continue
            # A folder with the time or a job's id in its name is a whole job's, with its logs.
            if other.is_file() or not _FLEETING.search(other.name):
                yield other, ours


def _restore(checkpoints: Checkpoints, copy: Path, original: Path, *, in_the_arm: bool) -> None:
    """Never by a link, through which the script could write over our copy."""
    draft = checkpoints.draft() if in_the_arm else original.with_name(f".{original.name}.{secrets.token_hex(3)}")
    shutil.copy2(copy, draft)
    if original.exists():
        checkpoints.quarantine(original if in_the_arm else Path(shutil.move(original, checkpoints.draft())))
    if in_the_arm:
        checkpoints.install(draft, original)
    else:
        os.replace(draft, original)

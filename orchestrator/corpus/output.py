"""The output folder, which appears whole or not at all."""

import errno
import glob
import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.armdir.folders import nearest_existing
from orchestrator.errors import BadInputError, ConflictError, ImpossibleError
from trainonce.storage import Storage, sync

log = logging.getLogger(__name__)


def check_target(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise _taken(out)
    if os.path.ismount(out) or out == Path.cwd():
        raise BadInputError(f"{out} is a mount point or the current folder, so it cannot be replaced. Name one in it.")
    if not (above := nearest_existing(out)).is_dir():
        raise BadInputError(f"{out} cannot be made, because {above} is a file. Choose another --out.")
    # One of these may belong to a run on another node, so they are not ours to delete.
    for draft in sorted(out.parent.glob(f"{glob.escape(_draft_prefix(out))}*")):
        log.warning("%r is from a run that was killed or is still going. If none is going, delete it.", str(draft))


@contextmanager
def building(out: Path) -> Iterator[Path]:
    """Yields a hidden folder beside `out`, which takes its name once it is filled and on the disk."""
    storage, draft = Storage(), out.with_name(f"{_draft_prefix(out)}{uuid.uuid4().hex[:8]}")
    try:
        storage.make_folder(draft)
        yield draft
        for path in (*draft.iterdir(), draft):
            sync(path)
        try:
            storage.move(draft, out)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):  # another run finished first
                raise _taken(out) from None
            raise
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ImpossibleError(
            f"{out} was not made: {error.strerror}. Free some space, or choose another --out."
        ) from None
    finally:
        if draft.exists():
            storage.remove(draft)


def _draft_prefix(out: Path) -> str:
    return f".{out.name}.unfinished-"


def _taken(out: Path) -> ConflictError:
    return ConflictError(f"{out} exists and is not an empty folder. Choose another --out, or remove it first.")

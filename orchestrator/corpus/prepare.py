"""From input files to train.bin, validation.bin and their manifest, in a folder that appears whole or not at all."""

import errno
import glob
import hashlib
import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

from orchestrator.armdir.folders import nearest_existing, require_space
from orchestrator.corpus.documents import CorpusFile, fragments, opened
from orchestrator.corpus.recipe import Recipe
from orchestrator.corpus.shuffle import ENTRY, Deck
from orchestrator.corpus.tokenizer import Tokenizer, encoded
from orchestrator.errors import BadInputError, ConflictError, ImpossibleError
from orchestrator.progress import Progress, unwatched
from trainonce.storage import Record, Storage, sync

TRAIN, VALIDATION, MANIFEST = "train.bin", "validation.bin", "manifest.json"
_SAMPLE = 1 << 20
_MARGIN = 1.1
_REPORT_EVERY = 1 << 18


def prepare(
    sources: Sequence[CorpusFile], tokenizer: Tokenizer, recipe: Recipe, out: Path, progress: Progress = unwatched
) -> Record:
    """Returns the manifest."""
    require_space(out, _space_needed(sources, tokenizer, recipe), "Free some space, or choose another --out.")
    with building(out) as draft:
        deck, read = Deck(draft / "piles", recipe.seed), list[Record]()
        deck.deal(encoded(_read(sources, recipe, read, progress), tokenizer))
        manifest = {
            "dtype": f"uint{8 * tokenizer.width}",
            "vocabulary": tokenizer.vocabulary,
            "eos": tokenizer.end,
            "tokenizer": {"name": tokenizer.name, "revision": tokenizer.revision, "sha256": tokenizer.sha256},
            **asdict(recipe),
            "files": _write(deck, _first_training_lot(deck, recipe.validation), draft, tokenizer.width, progress),
            "sources": read,
        }
        Storage().replace(draft / MANIFEST, manifest)
    return manifest


def _space_needed(sources: Sequence[CorpusFile], tokenizer: Tokenizer, recipe: Recipe) -> int:
    """Bytes out for each byte in are measured on the start of the largest file of each kind."""
    kinds: dict[tuple[str, bool], list[CorpusFile]] = {}
    for source in sources:
        kinds.setdefault((source.format, source.gzipped), []).append(source)
    needed = 0.0
    for alike in kinds.values():
        largest, sample, characters = max(alike, key=lambda source: source.size), list[str | None](), 0
        with opened(largest) as (file, meter):
            for fragment in fragments(largest, file, recipe):
                sample.append(fragment)
                characters += len(fragment) if fragment else ENTRY.size
                if characters > _SAMPLE:
                    break
        written = sum(len(block) + ENTRY.size * last for block, last in encoded(sample, tokenizer))
        needed += written / max(1, meter.count) * sum(source.size for source in alike)
    return round(needed * _MARGIN)


def _read(
    sources: Sequence[CorpusFile], recipe: Recipe, read: list[Record], progress: Progress
) -> Iterator[str | None]:
    """Adds each file's entry for the manifest to `read`."""
    total, before, report_at = sum(source.size for source in sources), 0, 0
    for source in sources:
        documents = 0
        with opened(source) as (file, meter):
            for fragment in fragments(source, file, recipe):
                documents += fragment is None
                if before + meter.count >= report_at:
                    progress("Tokenizing", before + meter.count, total)
                    report_at = before + meter.count + _REPORT_EVERY
                yield fragment
        before += meter.count
        read.append(
            {
                "path": os.path.abspath(source.path),
                "format": source.format,
                "bytes": meter.count,
                "documents": documents,
                "sha256": meter.digest.hexdigest(),
            }
        )


def _first_training_lot(deck: Deck, fraction: float) -> int:
    """Documents with a lower lot are for validation. However small the corpus, neither side is left empty."""
    if not deck.documents:
        raise BadInputError("The inputs have no text. Check the files and, for JSONL, --field.")
    if not fraction:
        return 0
    if deck.lowest_lot == deck.highest_lot:
        raise BadInputError(
            "The inputs have only one distinct document, so none can be set aside for validation. "
            "Make each line of text a document with --split line, or use --validation 0."
        )
    return min(max(int(fraction * 2**64), deck.lowest_lot + 1), deck.highest_lot)


def _write(deck: Deck, first_training_lot: int, folder: Path, width: int, progress: Progress) -> Record:
    names = (TRAIN, VALIDATION)
    counts = {name: {"tokens": 0, "documents": 0} for name in names}
    digests = {name: hashlib.sha256() for name in names}
    done = report_at = 0
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("xb", buffering=1 << 20)) for name in names}
        for document in deck.draw():
            name = TRAIN if document.lot >= first_training_lot else VALIDATION
            counts[name]["documents"] += 1
            for block in document.blocks:
                done += files[name].write(block)
                digests[name].update(block)
                if done >= report_at:
                    progress("Shuffling", done, deck.size)
                    report_at = done + _REPORT_EVERY
        for name in names:
            counts[name]["tokens"] = files[name].tell() // width
    return {name: {**counts[name], "sha256": digests[name].hexdigest()} for name in names}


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

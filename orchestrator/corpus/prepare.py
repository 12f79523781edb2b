"""From input files to train.bin, validation.bin and their manifest."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from orchestrator.armdir.folders import require_space
from orchestrator.corpus.documents import fragments
from orchestrator.corpus.encoding import encoded
from orchestrator.corpus.output import building
from orchestrator.corpus.recipe import Recipe
from orchestrator.corpus.shuffle import ENTRY, Deck
from orchestrator.corpus.sources import Source, opened
from orchestrator.corpus.tokenizer import Tokenizer
from orchestrator.errors import BadInputError
from orchestrator.progress import Progress, unwatched
from trainonce.storage import Record, Storage

TRAIN, VALIDATION, MANIFEST = "train.bin", "validation.bin", "manifest.json"
_SAMPLE = 1 << 20
_MARGIN = 1.1
_REPORT_EVERY = 1 << 18


def prepare(
    sources: Sequence[Source], tokenizer: Tokenizer, recipe: Recipe, out: Path, progress: Progress = unwatched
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


def _space_needed(sources: Sequence[Source], tokenizer: Tokenizer, recipe: Recipe) -> int:
    """Bytes out for each byte in are measured on the start of the largest file of each kind."""
    kinds: dict[tuple[str, bool], list[Source]] = {}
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


def _read(sources: Sequence[Source], recipe: Recipe, read: list[Record], progress: Progress) -> Iterator[str | None]:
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

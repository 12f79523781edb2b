"""Finding a tokenizer by name, and turning text into packed token ids, a bounded batch at a time."""

import json
import os
import re
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.errors import BadInputError, ImpossibleError
from trainonce.hashing import hash_file

BYTES = "bytes"
_Find = Callable[[str], Path | None]  # one of the tokenizer's files, by name


@dataclass(frozen=True)
class Tokenizer:
    name: str
    revision: str | None
    sha256: str | None
    vocabulary: int
    end: int
    encode: Callable[[list[str]], Sequence[Sequence[int]]]

    @property
    def width(self) -> int:
        """Bytes for each token."""
        return 2 if self.vocabulary <= 1 << 16 else 4


def load_tokenizer(name: str, revision: str | None = None, eos: str | None = None) -> Tokenizer:
    local = os.path.exists(name) or name.startswith((".", "/", "~")) or name.endswith(".json")
    if revision is not None and (local or name == BYTES):
        raise BadInputError(f"--revision is for a Hugging Face name, and {name} is not one. Leave it out.")
    if name == BYTES:
        if eos is not None:
            raise BadInputError("With --tokenizer bytes, the end token is always 256. Leave --eos out.")
        return Tokenizer(BYTES, None, None, 257, 256, lambda texts: [list(text.encode()) for text in texts])
    try:
        import tokenizers
    except ImportError:
        raise _not_installed("tokenizers") from None

    file, revision, find = _on_disk(name) if local else _on_hub(name, revision)
    try:
        loaded = tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises no narrower class
        raise BadInputError(f"{file} is not a tokenizer ({error}). Name a tokenizer.json.") from None
    # Some files come with these switched on, which would cut documents short or tokenize them at random.
    loaded.no_truncation()
    loaded.no_padding()
    if getattr(loaded.model, "dropout", None):
        loaded.model.dropout = None

    def encode(texts: list[str]) -> list[list[int]]:
        try:
            return [each.ids for each in loaded.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:
            raise BadInputError(f"{name} cannot tokenize this text ({error}). Use another tokenizer.") from None

    ids: dict[str, int] = loaded.get_vocab(with_added_tokens=True)
    end = _end_token(name, ids, eos, find)
    return Tokenizer(
        os.path.abspath(name) if local else name, revision, hash_file(file), max(ids.values()) + 1, end, encode
    )


def _on_disk(name: str) -> tuple[Path, None, _Find]:
    file = Path(name, "tokenizer.json") if os.path.isdir(name) else Path(name)
    if not file.is_file():
        raise BadInputError(f"{file} does not exist. Name a tokenizer.json, its folder, a Hugging Face name, or bytes.")
    return file, None, lambda other: path if (path := file.with_name(other)).is_file() else None


def _on_hub(name: str, revision: str | None) -> tuple[Path, str, _Find]:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise _not_installed("huggingface_hub") from None

    def download(file: str, at: str | None) -> Path | None:
        try:
            return Path(hf_hub_download(name, file, revision=at))
        except errors.EntryNotFoundError:
            return None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
            raise BadInputError(f"{_not_fetched(name, file, at)}\n{error}") from None
        except Exception as error:  # its HTTP library, and so these classes, change between releases
            raise ImpossibleError(f"{_not_fetched(name, file, at)}\n{error}") from None

    file = download("tokenizer.json", revision)
    if file is None:
        raise ImpossibleError(_not_fetched(name, "tokenizer.json", revision))
    commit = file.parent.name  # the cache keeps snapshots/COMMIT/FILE
    return file, commit, lambda other: download(other, commit)


def _end_token(name: str, ids: dict[str, int], eos: str | None, find: _Find) -> int:
    token = eos
    for file in ("tokenizer_config.json", "special_tokens_map.json"):
        if token is None:
            entry = _setting(find(file), "eos_token")
            token = entry.get("content") if isinstance(entry, dict) else entry
    if token is not None:
        if not isinstance(token, str) or token not in ids:
            raise BadInputError(f"{name} has no token {token!r}. Name one that it has with --eos.")
        return ids[token]
    number = _setting(find("config.json"), "eos_token_id")
    if not isinstance(number, int) or number not in ids.values():
        raise BadInputError(f"{name} names no single end token. Give one with --eos, as in --eos '</s>'.")
    return number


def _setting(path: Path | None, key: str) -> Any:
    try:
        settings = json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise BadInputError(f"{path} is not JSON ({error}). Fix it, or give the end token with --eos.") from None
    return settings.get(key) if isinstance(settings, dict) else None


def _not_fetched(name: str, file: str, revision: str | None) -> str:
    return (
        f"Could not get {file} of {name}{f' at {revision}' if revision else ''} from Hugging Face. Check the name, "
        "the network and, for a gated model, HF_TOKEN. Or name a folder that holds a tokenizer.json."
    )


def _not_installed(library: str) -> ImpossibleError:
    return ImpossibleError(
        f"This tokenizer needs {library}, which is not installed. Run pip install 'trainonce[hf]', "
        "or use --tokenizer bytes."
    )


PIECE = 1 << 15
BATCH = 1 << 20
_BATCH_PIECES = 4096
_CONTEXT = 64
# Best first. Few tokenizers have a token that runs from the end of a word over the space after it.
_CUTS = (re.compile(r".*\w(?= \S)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))


class _Piece(NamedTuple):
    before: str  # the end of the document's previous piece
    text: str
    last: bool


def encoded(fragments: Iterable[str | None], tokenizer: Tokenizer) -> Iterator[tuple[bytes, bool]]:
    """Little-endian ids, and whether they finish a document, in which case the last is the end token."""
    for batch in _batches(_pieces(fragments)):
        for piece, ids in zip(batch, tokenizer.encode([each.before + each.text for each in batch]), strict=True):
            if piece.before:
                # Many tokenizers mark the start of a text. Led in by what came before, a piece gets no such mark.
                (lead,) = tokenizer.encode([piece.before])
                ids = ids[len(lead) :] if ids[: len(lead)] == lead else tokenizer.encode([piece.text])[0]
            packed = array("H" if tokenizer.width == 2 else "I", ids)
            if piece.last:
                packed.append(tokenizer.end)
            if sys.byteorder == "big":
                packed.byteswap()
            yield packed.tobytes(), piece.last


def _pieces(fragments: Iterable[str | None]) -> Iterator[_Piece]:
    """The cuts depend on a document's text alone, so that its copies get the same tokens however they were stored."""
    before = text = ""
    for fragment in fragments:
        if fragment is None:
            yield _Piece(before, text, True)
            before = text = ""
            continue
        text += fragment
        while len(text) > PIECE:
            cut = next((found.end() for rule in _CUTS if (found := rule.match(text, PIECE // 2, PIECE))), PIECE)
            yield _Piece(before, text[:cut], False)
            before, text = text[:cut][-_CONTEXT:], text[cut:]


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= BATCH or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch

"""torch's distributed checkpoint: data files, and a `.metadata` that says what lies where in them."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from orchestrator.checkpoints.layouts import tensor_files
from orchestrator.checkpoints.layouts.pickles import count, dig, fields, read_pickle
from orchestrator.checkpoints.layouts.spans import ByteSpan, DamageError, ReadSpan, Scan, SpanFile
from orchestrator.checkpoints.layouts.survey import Survey, ranks
from orchestrator.checkpoints.layouts.tensor_files import ZIP_MAGIC, read_torch_file

_MEMBER = re.compile(r"(.*/|)(?:__\d+_\d+\.distcp|(?:__\d+)?\.metadata(?:\.tmp)?)")
_DATA = re.compile(r"__(\d+)_\d+\.distcp")
_OF_RANK = re.compile(r"__(\d+)\.metadata")


def folders(survey: Survey) -> list[str]:
    """The prefixes of the DCP folders that have not been checked."""
    matches = [match for match in map(_MEMBER.fullmatch, survey.files) if match]
    with_data = {match[1] for match in matches if match[0].endswith(".distcp") or _is_pickle(survey, match[0])}
    return sorted(with_data - {match[1] for match in matches if match[0] in survey.examined})


def _is_pickle(survey: Survey, name: str) -> bool:
    """Other tools write a `.metadata` too."""
    try:
        return b"torch.distributed" in survey.span(name).head(64)
    except (DamageError, FileNotFoundError):
        return False


def recognises(survey: Survey) -> bool:
    return "" in folders(survey)


def check(survey: Survey) -> str:
    check_folder(survey, "")
    return "dcp"


def metadata_files(names: list[str]) -> list[str]:
    """One for all ranks, or after a save without collectives one for each."""
    return [".metadata"] if ".metadata" in names else sorted(filter(_OF_RANK.fullmatch, names))


def read_metadata(span: ByteSpan) -> Any:
    with io.BufferedReader(SpanFile(span)) as stream:
        metadata = read_pickle(stream).value
    if "state_dict_metadata" not in fields(metadata):
        raise DamageError("is not the metadata of a distributed checkpoint")
    return metadata


def check_folder(survey: Survey, prefix: str) -> set[str]:
    """Gives the keys of the saved state."""
    names = survey.under(prefix)
    survey.examined.update(prefix + name for name in names if _MEMBER.fullmatch(name) and "/" not in name)
    listings = metadata_files(names)
    if not listings:
        if "metadata.pkl" in names:
            survey.judged = False
            survey.warnings.append(f"{prefix}metadata.pkl belongs to a back end that cannot be checked")
        else:
            survey.require([f"{prefix}.metadata"], ": it is written last, so the save did not finish")
        return set()
    if listings != [".metadata"]:
        seen = [int(match[1]) for name in names if (match := _DATA.fullmatch(name) or _OF_RANK.fullmatch(name))]
        world_size = max(ranks(max(seen) + 1) or 1, survey.expected_world_size or 1)
        survey.require(f"{prefix}__{rank}.metadata" for rank in range(world_size))
    keys: set[str] = set()
    for listing in listings:
        with survey.reading(prefix + listing):
            metadata = read_metadata(survey.span(prefix + listing))
            keys.update(key for key in fields(dig(metadata, "state_dict_metadata")) if type(key) is str)
            _check_data(survey, prefix, metadata)
    return keys


def _check_data(survey: Survey, prefix: str, metadata: Any) -> None:
    items: dict[str, list[tuple[int, int, bool]]] = defaultdict(list)
    for index, place in fields(dig(metadata, "storage_data")).items():
        name, offset, size = dig(place, "relative_path"), count(dig(place, "offset")), count(dig(place, "length"))
        if type(name) is not str or offset is None or size is None:
            raise DamageError("is garbled: it does not say where an item lies")
        is_torch = dig(index, "offset") is not None and not dig(place, "transform_descriptors")
        items[prefix + name].append((offset, size, is_torch))
    survey.require(sorted(items))
    for name in sorted(items.keys() & survey.files.keys()):
        with survey.reading(name):
            span = survey.span(name)
            span.part(0, max(offset + size for offset, size, _ in items[name]))
            if tensor_files.looks_like_safetensors(span.head(16)):
                survey.scan(name, tensor_files.entry_scans(tensor_files.read_safetensors(span)))
                continue
            survey.scan(name, _item_scans(span, sorted(items[name])))


def _item_scans(file: ByteSpan, items: list[tuple[int, int, bool]]) -> Iterator[Scan]:
    for offset, size, is_torch in items:
        item = file.part(offset, size)
        yield Scan(item, partial(_scan_item, item, is_torch), partial(_split_item, item, is_torch))


def _scan_item(item: ByteSpan, is_torch: bool, read: ReadSpan) -> str | None:
    return max((scan.run(read) or "" for scan in _split_item(item, is_torch, item.size)), default="") or None


def _split_item(item: ByteSpan, is_torch: bool, _: int) -> list[Scan]:
    """A tensor is a torch.save file of its own. Other items usually are, but a planner may write any bytes."""
    head = item.head(16)
    if head.startswith(ZIP_MAGIC):
        try:
            return list(read_torch_file(item).scans())
        except DamageError:
            raise DamageError(f"is damaged: the item at byte {item.start} is garbled") from None
    if is_torch or (len(head) == 16 and not any(head)):
        raise DamageError(f"is damaged: the item at byte {item.start} is overwritten")
    return []

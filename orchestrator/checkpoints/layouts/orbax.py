"""An Orbax step: flat, with one tree in the folder itself, or composite, with a folder for each item."""

import math
import re
from typing import Any

from orchestrator.checkpoints.layouts import ocdbt
from orchestrator.checkpoints.layouts.pickles import dig, fields
from orchestrator.checkpoints.layouts.survey import Survey

STEP_METADATA, TREE_METADATA = "_CHECKPOINT_METADATA", "_METADATA"
TEMPORARY = ".orbax-checkpoint-tmp"
_OF_A_TREE = re.compile(r"(.*?/|)(?:_METADATA|_sharding|manifest\.ocdbt|(?:ocdbt\.process_\w+|array_metadatas)/.+)")
_OF_A_PROCESS = re.compile(r"ocdbt\.process_\w+/")
_WRITES_FILES = re.compile(r"\.(PyTree|Standard|Json)(Checkpoint)?Handler$")


def trees(survey: Survey, prefix: str = "") -> list[str]:
    """The prefixes of the items that hold arrays."""
    matches = (_OF_A_TREE.fullmatch(name) for name in survey.under(prefix))
    return sorted({prefix + match[1] for match in matches if match and not _OF_A_PROCESS.search(match[1])})


def folders(survey: Survey) -> list[str]:
    """The prefixes of Orbax checkpoints inside a folder of some other layout."""
    steps = [name.removesuffix(STEP_METADATA) for name in survey.files if name.endswith(f"/{STEP_METADATA}")]
    found = sorted({*steps, *trees(survey)})
    return [prefix for prefix in found if not any(prefix != outer and prefix.startswith(outer) for outer in found)]


def arrays(metadata: Any) -> list[list[str]]:
    """The keys that lead to each array of a tree. Joined by dots, they are its name in the store."""
    return [
        [str(dig(key, "key")) for key in leaf["key_metadata"]]
        for leaf in fields(dig(metadata, "tree_metadata")).values()
        if dig(leaf, "value_metadata", "value_type") in ("jax.Array", "np.ndarray", "scalar")
        and not dig(leaf, "value_metadata", "skip_deserialize")
        and type(leaf.get("key_metadata")) is list
    ]


def recognises(survey: Survey) -> bool:
    if TEMPORARY in survey.name or STEP_METADATA in survey.files:
        return True
    return any(tree == "" or (tree.count("/") == 1 and survey.name.isdecimal()) for tree in trees(survey))


def check(survey: Survey) -> str:
    check_folder(survey, "")
    return "orbax" if "" in trees(survey) else "orbax-composite"


def check_folder(survey: Survey, prefix: str) -> None:
    parts = (survey.name, *(part for name in survey.under(prefix) for part in (prefix + name).split("/")))
    if temporary := next((part for part in parts if TEMPORARY in part), None):
        survey.problems.append(f"{temporary} still has its temporary name, so the save did not finish")
        return
    if prefix + STEP_METADATA in survey.files and (metadata := survey.json(prefix + STEP_METADATA)) is not None:
        if not dig(metadata, "commit_timestamp_nsecs"):
            survey.problems.append(f"{prefix}{STEP_METADATA} has no commit time, so the save did not finish")
            return
        _check_items(survey, prefix, dig(metadata, "item_handlers"))
    for tree in trees(survey, prefix):
        _check_tree(survey, tree)


def _check_items(survey: Survey, prefix: str, handlers: Any) -> None:
    if survey.under(prefix) == [STEP_METADATA]:
        survey.problems.append(f"{prefix}{STEP_METADATA} is all there is: the items are missing")
    for item, handler in fields(handlers).items():
        if not _WRITES_FILES.search(str(handler)):  # some handlers are listed and write nothing
            continue
        names = survey.under(f"{prefix}{item}/")
        if not names:
            survey.problems.append(f"{prefix}{item}/ is missing or empty")
        elif ".Json" in handler and len(names) == 1:
            survey.json(f"{prefix}{item}/{names[0]}")


def _check_tree(survey: Survey, prefix: str) -> None:
    names = survey.under(prefix)
    in_ocdbt = any(map(_OF_A_PROCESS.match, names)) or ocdbt.MANIFEST in names
    # Early releases kept the structure in a file named `checkpoint`.
    metadata = None if "checkpoint" in names and TREE_METADATA not in names else survey.json(prefix + TREE_METADATA)
    for name in names:
        if name == "_sharding" or name.startswith("array_metadatas/process_"):
            survey.json(prefix + name)
    paths = arrays(metadata)
    if in_ocdbt or (paths and dig(metadata, "use_ocdbt")):
        if survey.require([prefix + ocdbt.MANIFEST], ": it is written when every process has saved"):
            ocdbt.check(survey, prefix)
        return
    every_chunk = dig(metadata, "store_array_data_equal_to_fill_value") is True
    for path in paths:
        _check_array(survey, f"{prefix}{'.'.join(path)}/", bool(dig(metadata, "use_zarr3")), every_chunk)


def _check_array(survey: Survey, prefix: str, zarr3: bool, every_chunk: bool) -> None:
    """Without OCDBT, an array is a folder with a description and a file for each chunk."""
    described = "zarr.json" if zarr3 else ".zarray"
    description = survey.json(prefix + described)
    chunks = [name for name in survey.under(prefix) if re.fullmatch(r"c|(c/)?\d+([./]\d+)*", name)]
    for name in chunks:
        if survey.files[prefix + name] == 0:
            survey.problems.append(f"{prefix}{name} is empty")
        survey.scan(prefix + name, [ocdbt.chunk_scan(survey.span(prefix + name))])
    steps = dig(description, "chunk_grid", "configuration", "chunk_shape") if zarr3 else dig(description, "chunks")
    try:
        wanted = math.prod(-(-size // step) for size, step in zip(description["shape"], steps, strict=True))
    except (TypeError, LookupError, ValueError, ZeroDivisionError):
        if description is not None:
            survey.problems.append(f"{prefix}{described} does not describe an array")
        return
    if every_chunk and len(chunks) < wanted:
        survey.problems.append(f"{prefix} has {len(chunks)} of its {wanted} chunks")

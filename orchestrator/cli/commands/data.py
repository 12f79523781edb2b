"""`trainonce data`: token files for the built-in trainer. It works on files only."""

import json
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator.cli.output.text import printable
from orchestrator.corpus.recipe import Recipe, Split

app = typer.Typer(
    no_args_is_help=True,
    help="Prepare data for the built-in trainer.\n\nExample: trainonce data prepare --help",
    rich_markup_mode=None,
)


@app.command()
def prepare(
    paths: Annotated[
        list[Path], typer.Argument(metavar="FILE_OR_FOLDER", help="UTF-8 text or JSONL, plain or gzipped.")
    ],
    tokenizer: Annotated[
        str, typer.Option(metavar="NAME", help="A Hugging Face name, a tokenizer.json or its folder, or `bytes`.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    revision: Annotated[
        str | None, typer.Option(metavar="R", help="The branch, tag or commit of a Hugging Face name.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides the order and the validation set.")] = Recipe.seed,
    validation: Annotated[
        float, typer.Option(metavar="FRACTION", help="The share of documents to set aside. 0 for none.")
    ] = Recipe.validation,
    split: Annotated[
        Split, typer.Option(help="In text, a document ends at a blank line, with each line, or with the file.")
    ] = Recipe.split,
    field: Annotated[str, typer.Option(metavar="NAME", help="In JSONL, the field with the text.")] = Recipe.field,
    eos: Annotated[
        str | None, typer.Option(metavar="TOKEN", help="Ends each document. By default, the tokenizer's end token.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the manifest, with the folder as `out`.")] = False,
) -> None:
    """Tokenize documents, shuffle them, and write train.bin, validation.bin and manifest.json.

    Example: trainonce data prepare corpus/ --tokenizer openai-community/gpt2 --out tokens
    """
    from orchestrator.cli.output.progress import steps
    from orchestrator.corpus.documents import find_sources
    from orchestrator.corpus.prepare import check_target
    from orchestrator.corpus.prepare import prepare as prepare_corpus
    from orchestrator.corpus.tokenizer import load_tokenizer

    recipe, target = Recipe(seed, validation, split, field), Path(os.path.realpath(out))
    check_target(target)
    sources, loaded = find_sources(paths), load_tokenizer(tokenizer, revision, eos)
    with _unwinding_at_signals(), steps() as progress:
        manifest = prepare_corpus(sources, loaded, recipe, target, progress)
    folder = Path(os.path.abspath(out))
    if not (folder.exists() and folder.samefile(target)):  # `..` after a link
        folder = target
    print(json.dumps({"out": str(folder), **manifest}, indent=2) if as_json else printable(_summary(folder, manifest)))


@contextmanager
def _unwinding_at_signals() -> Iterator[None]:
    """Slurm ends a job with SIGTERM, which by default would leave the unfinished files behind."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _summary(out: Path, manifest: dict[str, Any]) -> str:
    from orchestrator.corpus.prepare import TRAIN, VALIDATION
    from orchestrator.model.fields import format_count

    formats = [source["format"] for source in manifest["sources"]]
    inputs = " and ".join(format_count(formats.count(kind), f"{kind} file") for kind in sorted(set(formats)))
    lines = [
        f"Prepared {out} from {inputs}, with seed {manifest['seed']}.",
        f"  {'tokenizer':<16}{manifest['tokenizer']['name']}: {manifest['vocabulary']:,} ids, "
        f"stored as {manifest['dtype']}, end token {manifest['eos']}",
        *(
            f"  {name:<16}{format_count(file['tokens'], 'token')} in {format_count(file['documents'], 'document')}"
            for name, file in manifest["files"].items()
        ),
        "\nFor the campaign file:\n",
        "trainer:",
        f"  data: [{{path: {_yaml(out / TRAIN)}}}]",
    ]
    if manifest["files"][VALIDATION]["tokens"]:
        lines.append(f"  validation: {{path: {_yaml(out / VALIDATION)}}}")
    return "\n".join(lines)


def _yaml(path: Path) -> str:
    return str(path) if re.fullmatch(r"[\w./+=@-]+", str(path)) else json.dumps(str(path), ensure_ascii=False)

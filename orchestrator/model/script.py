"""The keys that describe a script with no hook: where it saves, how it is stopped, and what its log says."""

import re
import signal
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, ValidationInfo, field_validator

from orchestrator.model.fields import Duration, Line, Listed, Positive, Section, Word, as_word, is_unset, word_for_none
from trainonce.saving.pattern import UPDATE

OUTPUT_PREFIX = re.compile(r"^\{\{\s*output\s*\}\}/*")
_NOT_CATCHABLE = (signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT)


def _below_the_output(path: str) -> str:
    bare = PurePosixPath(OUTPUT_PREFIX.sub("", path))
    if bare.is_absolute() or ".." in bare.parts or not bare.parts:
        raise ValueError(f"{path!r} must be a path inside the output folder. `links` can lead a script's folder there")
    return path


def _pattern(path: str) -> str:
    if re.search("[{}]", UPDATE.sub("", re.sub(r"\{\{(?!\s*update\b).*?\}\}", "", path), count=1)):
        raise ValueError(
            f"{path!r} may hold {{update}} once, in single braces, as in v*/checkpoint-{{update}}. Write * for any "
            "other number"
        )
    return _below_the_output(_glob(path))


def _glob(glob: str) -> str:
    if "**" in glob:
        raise ValueError(f"{glob!r} may hold * and ?, but not **")
    return glob


def _required(glob: str) -> str:
    if glob.startswith("/") or ".." in glob.split("/") or not PurePosixPath(glob).parts:
        raise ValueError(f"{glob!r} must be a path inside the checkpoint")
    return _glob(glob)


def _way_to_stop(way: str) -> str:
    kind, _, what = (part.strip() for part in way.partition(":"))
    if (kind := kind.lower()) == "signal":
        name = what.upper().removeprefix("SIG")
        if signal.Signals.__members__.get(f"SIG{name}", signal.SIGKILL) in _NOT_CATCHABLE:
            raise ValueError(f"{what!r} is not a signal that a script can catch, such as USR1 or TERM")
        return f"signal:{name}"
    if way.lower() != "checkpoint" and not (kind == "file" and what):
        raise ValueError("must be `checkpoint`, `signal:NAME` or `file:PATH`")
    return f"file:{what}" if what else kind


def _regex(text: str) -> str:
    text = re.sub(r"\(\?<(?=[A-Za-z_])", "(?P<", text)  # as other languages name a group
    try:
        matches_anything = re.search(text, "") is not None
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    if matches_anything:
        raise ValueError("matches an empty line, and so every line")
    return text


def _with_an_update(text: str) -> str:
    if "update" not in re.compile(text).groupindex:
        raise ValueError(r"needs a group named update, as in 'step (?P<update>\d+) loss (?P<loss>\S+)'")
    return text


def _any_of(value: Any) -> Any:
    return "|".join(f"(?:{each})" for each in value) if isinstance(value, list) else value


Regex = Annotated[str, AfterValidator(_regex)]


class Best(Section):
    metric: Line = Field(description="A metric that `evaluate` gives, or that the script reports where it saves.")
    mode: Annotated[Literal["min", "max"], Word] = Field(description="Whether `min` or `max` is best.")


class CheckpointPolicy(Section):
    every: Positive | Literal["auto"] | None = Field(
        default=None,
        description="Save at each multiple of this many updates, or with `auto` at the interval that loses least time. "
        "By default there is a save every 30 minutes.",
    )
    first: Positive | None = Field(default=None, description="Also save at this update.")
    # Not stored, since a job that is running through an upgrade could not read the word.
    keep: Positive | Literal["auto", "all"] = Field(
        default="auto",
        exclude_if=lambda keep: keep == "auto",
        description="How many of the newest checkpoints to keep, or `all`. `auto` keeps the two newest, and leaves the "
        "script's own saves to the script.",
    )
    pin: Annotated[list[Positive], Listed] = Field(
        default_factory=list, description="Updates that are saved and never deleted."
    )
    best: Best | None = Field(
        default=None,
        exclude_if=is_unset,
        description="Also keep the checkpoint with the best value of a metric. `export --best` takes it.",
    )
    path: Annotated[Line, AfterValidator(_pattern)] | None = Field(
        default=None,
        description="The script's checkpoints, as folders or files below the output folder or one of the `links`. "
        "`{update}` stands for the number, and `*` or `?` for what varies, as in `v*/checkpoint-{update}` "
        "or `iter_{update:07d}`. A name such as `ckpt.pt` or `epoch-*.pt` needs no number. Without this key, a torch "
        "script's saves are observed, and any other's are looked for at `checkpoint-{update}`.",
    )
    require: Annotated[list[Annotated[Line, AfterValidator(_required)]], Listed] = Field(
        default_factory=list,
        description="Globs that must match inside a checkpoint, or beside a single file, before it counts as saved. "
        "They may hold `{update}`. Name the file that the script writes last.",
    )
    latest: dict[Annotated[Line, AfterValidator(_below_the_output)], str] = Field(
        default_factory=dict,
        description="Files that tell the script where to resume, each with the text to write into it. The text may "
        "hold `{update}`, `{path}`, and `{name}`, which is relative to the file.",
    )

    @field_validator("every", "keep", mode="wrap")
    @classmethod
    def _number_or_word(cls, value: Any, check: Callable[[Any], Any], info: ValidationInfo) -> Any:
        try:
            return check(as_word(value))
        except ValidationError:
            words = "`auto`" if info.field_name == "every" else "`auto`, `all`"
            raise ValueError(f"must be {words}, or a whole number of at least 1, not {value!r}") from None


class Stop(Section):
    margin: Annotated[Duration | None, word_for_none("auto")] = Field(
        default=None,
        description="Save and stop at the first update that ends within this duration of the time limit. The default, "
        "`auto`, follows the time that updates and saves take.",
    )
    by: Annotated[Line, AfterValidator(_way_to_stop)] = Field(
        default="checkpoint",
        description="How to stop a script with no hook. `signal:NAME` sends it that signal, `file:PATH` creates that "
        "file, and `checkpoint` kills it after one of its own saves.",
    )

    @property
    def way(self) -> str:
        return self.by.partition(":")[0]

    @property
    def signal(self) -> str | None:
        return self.by.replace("signal:", "SIG") if self.way == "signal" else None

    @property
    def file(self) -> str | None:
        return self.by.removeprefix("file:") if self.way == "file" else None


class Watch(Section):
    update: Annotated[Regex, AfterValidator(_with_an_update)] | None = Field(
        default=None,
        description="A regular expression for the lines that tell of an update, with a group named `update`. Every "
        "other named group becomes a metric, and `loss` and `lr` are audited at a resume.",
    )
    fail: Annotated[Regex, BeforeValidator(_any_of)] | None = Field(
        default=None,
        description="A regular expression, or a list of them. A line that matches fails the arm, whether or not the "
        "script has a hook.",
    )

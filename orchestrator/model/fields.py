"""The value types of the campaign file. Each reads back what it writes, so a stored spec is a valid one."""

import math
import re
import unicodedata
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

_SECONDS = {"d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0}
_NUMBER = r"([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)"
_PART = _NUMBER + r"\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
_SLURM_TIME = re.compile(r"(?:([0-9]{1,15})-)?([0-9]{1,15})(?::([0-9]{1,15}))?(?::([0-9]{1,15}))?")
_MEMORY = re.compile(_NUMBER + r"\s*(?:([kmgt])i?b?)?")
_MEGABYTES = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}


def _plain(value: object) -> str:
    """NFKC makes ordinary digits, letters and spaces of full-width and non-breaking ones."""
    text = unicodedata.normalize("NFKC", str(value)).strip().lower()
    if re.search(r"[0-9],[0-9]", text):
        raise ValueError(f"the comma in {value!r} could be read in two ways. Write a fraction as 1.5, and 1000 plainly")
    return text


def parse_duration(value: object) -> float:
    """Seconds from `45s` or `2h30m`. A bare number other than 0 is refused: it could mean minutes."""
    text = _plain(value)
    if text == "0":
        return 0.0
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise ValueError(f"{value!r} is not a duration. Give it units, as in 45s, 10m or 2h30m")
    return sum(float(number) * _SECONDS[unit[0]] for number, unit in re.findall(_PART, text))


def parse_slurm_time(text: str) -> float | None:
    """Seconds from Slurm's own forms, or None if the text is not one of them."""
    match = _SLURM_TIME.fullmatch(text)
    if match is None:
        return None
    days, *rest = match.groups()
    fields = [int(field) for field in rest if field is not None]
    # Without days, one field is minutes and two are minutes and seconds.
    units = (3600, 60, 1) if days is not None or len(fields) == 3 else (60, 1)
    return float(int(days or 0) * 86400 + sum(n * unit for n, unit in zip(fields, units, strict=False)))


def parse_time_limit(value: object) -> float:
    """Seconds, from a duration or from Slurm's forms. Infinite where Slurm means "no limit"."""
    text = _plain(value)
    if text in ("unlimited", "infinite", "-1"):
        return math.inf
    seconds = parse_slurm_time(text)
    if seconds is not None:
        return seconds or math.inf
    try:
        seconds = parse_duration(text)
    except ValueError:
        raise ValueError(
            f"{value!r} is not a time limit. Write a duration (45s, 2h30m) or one of Slurm's forms "
            "(90, 24:00:00, 1-04:00:00)"
        ) from None
    if not seconds:
        raise ValueError("a time limit of zero leaves no time to train")
    return seconds


def format_duration(seconds: float) -> str:
    """The inverse of the parsers, to the millisecond."""
    if math.isinf(seconds):
        return "unlimited"
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    hours, minutes = divmod(minutes, 60)
    parts = (f"{hours}h" if hours else "", f"{minutes}m" if minutes else "")
    return "".join(parts) + (f"{milliseconds / 1000:g}s" if milliseconds or not any(parts) else "")


def parse_memory(value: object) -> int:
    """Megabytes. As in Slurm, units are powers of 1024, the default unit is M, and 0 is the whole node."""
    match = _MEMORY.fullmatch(_plain(value))
    if match is None:
        raise ValueError(f"{value!r} is not an amount of memory. Write it as 512G or 800M")
    return math.ceil(float(match[1]) * _MEGABYTES[match[2] or "m"])


def format_memory(megabytes: int) -> str:
    return f"{megabytes // 1024}G" if megabytes and megabytes % 1024 == 0 else f"{megabytes}M"


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:  # or it would be rounded to 1e+03
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def format_count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


MAX_NAME_BYTES = 200
MAX_TAG, MAX_TAGS, MAX_NOTE = 64, 100, 4000


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def check_name(name: str) -> str:
    """Names become folders, and parts of CAMPAIGN/ARM."""
    if not name or len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(
            f"a name must have 1 to {MAX_NAME_BYTES} bytes. Shorten {name[:20]!r}"
            if name
            else "a name may not be empty"
        )
    if "/" in name or any(unicodedata.category(character) == "Cc" for character in name):
        raise ValueError(f"the name {name!r} may hold neither a slash nor a control character")
    if name[0] in ".-" or name != name.strip():
        raise ValueError(f"the name {name!r} may not start with a dot or a dash, nor start or end with a space")
    return composed(name)


def answers_to(typed: str, name: str, family: str | None) -> bool:
    """A name without its seed means all its seeds, and without its grid's last values all of those."""
    rest = name.removeprefix(typed)
    if rest == name or not typed:
        return False
    in_the_grid = family is not None and len(typed) >= len(family) and re.match(r"-[^\d=][^=]*=", rest) is not None
    return in_the_grid or re.fullmatch(r"(-s[0-9]+)?", rest) is not None


def composed(name: str) -> str:
    """An é is one character or two, depending on where it was typed."""
    return unicodedata.normalize("NFC", name)


def as_number(value: Any) -> Any:
    """pydantic reads the rest: `1_000`, `1e3`, and any of them in quotes."""
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    if isinstance(value, str) and re.fullmatch(r"\s*\d+([,'\u2019\s]\d+)+\s*", value):
        raise ValueError(
            f"{value!r} could be read in two ways. Write thousands as 10000 or 10_000, and a fraction as 0.5"
        )
    if isinstance(value, str) and re.fullmatch(r"[0-9.]+[eE]\+?[0-9]+", value):
        return float(value)
    return value


def as_word(value: Any) -> Any:
    """A word of ours, such as `auto`, in any letter case."""
    return value.strip().lower() if isinstance(value, str) else value


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("may not hold a NUL character")
    return text


def _one_line(text: str) -> str:
    if not text.strip() or re.search(r"[\x00-\x1f]", text):
        raise ValueError("must be one line of text")
    return text.strip()


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"{name!r} is not the name of an environment variable")
    return name


def _command(value: Any) -> Any:
    if isinstance(value, str) and value.strip():
        return _no_nul(value.strip())
    if isinstance(value, list) and value and all(isinstance(word, str) for word in value):
        return [_no_nul(word) for word in value]
    raise ValueError("must be a line of shell, or a list of words")


def _patience(value: Any) -> float:
    seconds = math.inf if as_word(value) in ("never", "unlimited") else parse_duration(value)
    if not seconds:
        raise ValueError("must be longer than zero, or `never`")
    return seconds


def word_for_none(word: str) -> BeforeValidator:
    return BeforeValidator(lambda value: None if as_word(value) == word else value)


def _tag(text: str) -> str:
    if not (0 < len(text) <= MAX_TAG and text.isprintable()) or re.search(r"[\s,]", text):
        raise ValueError(f"a tag has 1 to {MAX_TAG} characters, with no space or comma, unlike {text[:70]!r}")
    return composed(text)


def _note(text: str) -> str:
    if len(text) > MAX_NOTE or re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"a note is text of at most {MAX_NOTE:,} characters")
    return text.strip()


def is_unset(value: Any) -> bool:
    """Such a key is not stored, so that a job of an earlier release can read the rest."""
    return not value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Word = BeforeValidator(as_word)
Listed = BeforeValidator(_listed)
Count = Annotated[int, BeforeValidator(as_number), Field(ge=0, lt=2**53)]
Positive = Annotated[int, BeforeValidator(as_number), Field(ge=1, lt=2**53)]
Real = Annotated[float, BeforeValidator(as_number), Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[Real, Field(lt=1)]
Text = Annotated[str, AfterValidator(_no_nul)]
Line = Annotated[str, AfterValidator(_one_line)]
Name = Annotated[str, AfterValidator(check_name)]
Tag = Annotated[str, AfterValidator(_tag)]
Note = Annotated[str, AfterValidator(_note)]
Variable = Annotated[str, AfterValidator(_variable)]
Command = Annotated[str | list[str], BeforeValidator(_command)]
Duration = Annotated[float, BeforeValidator(parse_duration), PlainSerializer(format_duration)]
Patience = Annotated[float, BeforeValidator(_patience), PlainSerializer(format_duration)]
TimeLimit = Annotated[float, BeforeValidator(parse_time_limit), PlainSerializer(format_duration)]
Memory = Annotated[int, BeforeValidator(parse_memory), PlainSerializer(format_memory)]

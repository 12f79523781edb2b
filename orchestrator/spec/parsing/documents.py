"""Reads YAML 1.2 and JSON into nodes."""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import Reader, ReaderError

from orchestrator.errors import Problem, SpecError
from orchestrator.spec.parsing.nodes import MAX_DEPTH, Node, Origin, merge

MAX_BYTES = 4 * 2**20
MAX_NODES = 1_000_000  # after aliases are expanded
_TOO_LARGE = f"It is larger than {MAX_BYTES >> 20} MB. If it is the right file, split it, or use `seeds`."
_TAG = "tag:yaml.org,2002:"
_COLON = re.compile(r"\s*:")
_TOO_DEEP = f"It nests deeper than {MAX_DEPTH} levels. Flatten it."
_NOT_UTF8 = "This line is not valid UTF-8. Save the file as UTF-8."
_NOT_TEXT = "This line holds a control character. Is it the right file, and saved as UTF-8?"


def read_text(path: Path, blame: Origin | None = None) -> str:
    """Of YAML or JSON, as the parser decodes it. `blame` is the place that named the file, if one did."""
    data = _read_bytes(path, blame)
    try:
        text = Reader(data).prefix(len(data))
    except ReaderError as error:
        if error.encoding == "unicode":  # then the position counts characters, not bytes
            raise _line_of(path, data, data.find(chr(error.character).encode())).error(_NOT_TEXT) from None
        raise _line_of(path, data, error.position).error(_NOT_UTF8) from None
    return _with_plain_line_ends(text.removeprefix("\ufeff").removesuffix("\0"))


def read_utf8(path: Path, blame: Origin | None = None) -> str:
    """Of any other kind of file, which may hold what YAML forbids."""
    try:
        return _with_plain_line_ends(_read_bytes(path, blame).decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise _line_of(path, error.object, error.start).error(_NOT_UTF8) from None


def _read_bytes(path: Path, blame: Origin | None) -> bytes:
    origin = Origin(str(path), None, path.parent)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise (blame or origin).error(
            f"{path if blame else 'It'} cannot be read: {error.strerror}. Check the path."
        ) from None
    if len(data) > MAX_BYTES:
        raise origin.error(_TOO_LARGE)
    return data


def _with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _line_of(path: Path, data: bytes, offset: int) -> Origin:
    return Origin(str(path), data.count(b"\n", 0, offset) + 1, path.parent)


def read_document(path: Path, blame: Origin | None = None) -> Node:
    return parse_document(read_text(path, blame), Origin(str(path), 1, path.parent))


def parse_document(text: str, origin: Origin) -> Node:
    """Nodes get their own line numbers, unless the origin has none."""
    if len(text) > MAX_BYTES:
        raise origin.error(_TOO_LARGE)
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    if deep := re.search(rf"(?:[\[{{]\s*){{{2 * MAX_DEPTH}}}", text):  # the parser would take quadratic time over it
        raise replace(origin, line=origin.line and text.count("\n", 0, deep.start()) + 1).error(_TOO_DEEP)
    reader = _Reader(origin, text)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a reused anchor is legal
            top = reader.yaml.compose(text)
        return Node(None, origin) if top is None else reader.read(top)
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, reader) from None
    except ReaderError as error:
        raise reader.at(text.count("\n", 0, error.position)).error(_NOT_TEXT) from None
    except YAMLError as error:
        raise origin.error(f"This is not valid YAML: {error}.") from None
    except RecursionError:
        raise origin.error(_TOO_DEEP) from None


def parse_overrides(assignments: list[str], folder: Path) -> Node:
    """`KEY.KEY=VALUE` words as one tree. Each value is YAML."""
    tree = Node({}, Origin("--set", None, folder))
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        origin = Origin(f"--set {assignment}", None, folder)
        steps = key.strip().split(".")
        if not equals or not all(steps):
            raise origin.error("Write it as KEY=VALUE, such as resources.time=12h.")
        is_yaml = text.lstrip().startswith(("[", "{", "'", '"')) and not text.lstrip().startswith("{{")
        # Shell lines often hold ": " or " #", which YAML would take for a mapping or a comment.
        is_yaml |= len(text.split()) == 1 and text[0] not in "{*&!@%#`|>" and text[-1] != ":"
        node = parse_document(text, origin) if is_yaml or not text else Node(text, origin)
        for step in reversed(steps):
            node = Node({step: node}, origin)
        tree = merge(tree, node)
    return tree


def _syntax_error(error: MarkedYAMLError, text: str, reader: "_Reader") -> Exception:
    mark = error.problem_mark or error.context_mark
    lines = text.split("\n")
    line = min(mark.line, len(lines) - 1) if mark else 0
    message = f"This is not valid YAML: {error.problem or error.context}"
    if error.context_mark and error.context_mark.line != line:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    if "\t" in lines[line]:
        message += ". Indent with spaces, not tabs"
    elif "\xa0" in "".join(lines[max(0, line - 1) : line + 1]):
        message += ". There is a non-breaking space here or on the line above"
    elif any(each.lstrip().startswith("//") for each in lines[max(0, line - 1) : line + 1]):
        message += ". A comment starts with #, not //"
    elif re.search(r"[:,\[-]\s*\{\{", lines[line]):
        message += ". A value that starts with a placeholder needs quotes"
    return reader.at(line).error(f"{message}.")


def _bare_key(key: str) -> str:
    """YAML takes it for a key with no value, and so `{lr:3e-4}` and `{steps: 10,000}` would mean something else."""
    if ":" in key:
        return f"{key} needs a space after its colon."
    return (
        f"{key} has no value. Inside braces a comma ends a value: put that one in quotes, or write a number "
        "as 10000 or 0.5."
    )


class _Reader:
    def __init__(self, origin: Origin, text: str) -> None:
        self.yaml = YAML(typ="safe", pure=True)
        self._origin = origin
        self._text = text
        self._sizes: dict[int, int] = {}
        self._problems: list[Problem] = []

    def at(self, line: int) -> Origin:
        return replace(self._origin, line=line + 1) if self._origin.line else self._origin

    def read(self, top: Any) -> Node:
        self._size(top, 0)
        node = self._convert(top, 0)
        if self._problems:
            raise SpecError(self._problems)
        return node

    def _size(self, source: Any, depth: int) -> int:
        """How many values it comes to, without expanding any alias. Long text counts as many."""
        if id(source) not in self._sizes:
            self._check_depth(source, depth)
            if isinstance(source.value, str):
                return 1 + len(source.value) // 64
            parts = (value for _, value in source.value) if isinstance(source, MappingNode) else source.value
            self._sizes[id(source)] = size = 1 + sum(self._size(part, depth + 1) for part in parts)
            if size > MAX_NODES:
                raise self.at(source.start_mark.line).error(
                    f"With its aliases expanded it holds over {MAX_NODES:,} values. Put what the arms share at the top."
                )
        return self._sizes[id(source)]

    def _check_depth(self, source: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            where = self.at(source.start_mark.line)
            raise where.error(f"It nests deeper than {MAX_DEPTH} levels, or an alias holds itself. Flatten it.")

    def _convert(self, source: Any, depth: int, origin: Origin | None = None) -> Node:
        origin = origin or self.at(source.start_mark.line)
        self._check_depth(source, depth)
        if not str(source.tag).startswith(_TAG):
            raise origin.error(f"The tag {source.tag} has no meaning here. Put the value in quotes.")
        if isinstance(source, MappingNode):
            return Node(self._mapping(source, depth), origin)
        if isinstance(source, SequenceNode):
            return Node([self._convert(item, depth + 1) for item in source.value], origin)
        return self._scalar(source, origin)

    def _mapping(self, source: Any, depth: int) -> dict[str, Node]:
        inherited: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, value in source.value:
            origin = self.at(key.start_mark.line)
            if not isinstance(key.value, str):
                raise origin.error('A value that starts with a placeholder needs quotes, as in "{{output}}".')
            node = self._convert(value, depth + 1, origin)
            if key.tag == f"{_TAG}merge":
                for parent in node.value if isinstance(node.value, list) else [node]:
                    inherited = {**parent.mapping("What `<<` names"), **inherited}
            elif source.flow_style and not _COLON.match(self._text, key.end_mark.index):
                self._problems.append(origin.problem(_bare_key(key.value)))
            elif key.value in own:
                first = own[key.value].origin.line
                said = f"{key.value} is given twice{f', first on line {first}' if first else ''}."
                self._problems.append(origin.problem(said))
            else:
                own[key.value] = node
        return {**inherited, **own}

    def _scalar(self, source: Any, origin: Origin) -> Node:
        try:
            # JSON writes characters beyond the basic plane as two escapes.
            text = source.value.encode("utf-16", "surrogatepass").decode("utf-16")
            if str(source.tag).removeprefix(_TAG) not in ("int", "float", "bool", "null"):
                return Node(text, origin, text)  # dates stay text
            value = self.yaml.constructor.construct_object(source)
        except (ValueError, KeyError, IndexError):
            raise origin.error(f"{source.value[:40]!r} cannot be read. Put it in quotes.") from None
        return replace(Node.wrap(value, origin), text=text)

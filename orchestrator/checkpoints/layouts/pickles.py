"""Reading a pickle as data. Nothing that it names is imported or called."""

import pickletools
from dataclasses import dataclass
from typing import IO, Any

from orchestrator.checkpoints.layouts.collector import collector_paused
from orchestrator.checkpoints.layouts.spans import BLOCK, DamageError, UncheckedError

# Together these bound the memory. Longer strings are arrays in disguise, and nothing here needs them.
MAX_OPCODES = 24_000_000
MAX_KEPT_BYTES = 256 << 20
_LONGEST_STRING = 1 << 16

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_MAPPINGS = ("collections.OrderedDict", "collections.defaultdict")


@dataclass(eq=False, slots=True)
class Call:
    """What unpickling would have made: a class or function by its name, with its arguments and state."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] | None = None


@dataclass(frozen=True)
class Pickle:
    value: Any
    references: list[Any]  # the persistent ids, which in `value` are Call("persistent", (id,))


def fields(value: Any) -> dict[Any, Any]:
    """The items of a mapping, or the attributes of an object."""
    if isinstance(value, Call):
        state = value.state
        value = value.items or (state[0] or state[1] if isinstance(state, tuple) and len(state) == 2 else state)
    return value if isinstance(value, dict) else {}


def dig(value: Any, *keys: Any) -> Any:
    for key in keys:
        value = fields(value).get(key)
    return value


def count(value: Any) -> int | None:
    return value if type(value) is int and value >= 0 else None


@collector_paused()
def read_pickle(stream: IO[bytes]) -> Pickle:
    try:
        return _Machine(stream).run()
    except (ValueError, LookupError, TypeError, AttributeError):
        raise DamageError("holds a pickle that is cut short or garbled") from None


class _Machine:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: list[Any] = []  # a dict would take as much memory as all the values
        self._references: list[Any] = []
        self._kept = 0

    def run(self) -> Pickle:
        for _ in range(MAX_OPCODES):
            opcode = _OPCODES[self._stream.read(1)]
            if opcode.name == "STOP":
                return Pickle(self._stack.pop(), self._references)
            self._apply(opcode.name, self._argument(opcode.arg) if opcode.arg else None)
            if self._kept > MAX_KEPT_BYTES:
                break
        raise UncheckedError("holds a pickle too large to look into, so what it refers to was not checked")

    def readline(self) -> bytes:
        line = self._stream.readline(_LONGEST_STRING)
        self._kept += len(line)
        return line

    def _argument(self, kind: Any) -> Any:
        if kind.n not in _LENGTH_BYTES:
            return kind.reader(self if kind.n == pickletools.UP_TO_NEWLINE else self._stream)
        size = int.from_bytes(self._stream.read(_LENGTH_BYTES[kind.n]), "little")
        if size > _LONGEST_STRING:
            while size and (block := self._stream.read(min(size, BLOCK))):
                size -= len(block)
            return Call("skipped")
        self._kept += size
        data = self._stream.read(size)
        if kind.name.startswith("long"):
            return int.from_bytes(data, "little", signed=True)
        return data.decode(errors="replace") if "string" in kind.name else data

    def _apply(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                index = len(self._memo) if argument is None else argument
                if index == 1 and not self._memo:  # where Python 2 began
                    self._memo.append(None)
                if index > len(self._memo):
                    raise ValueError("picklers number their values in order")
                self._memo[index : index + 1] = [stack[-1]]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MARK":
                self._outer.append(stack)
                self._stack = []
            case "TUPLE" | "LIST" | "FROZENSET" | "DICT" | "OBJ" | "INST" | "POP_MARK":
                self._stack = self._outer.pop()
                if name != "POP_MARK":
                    self._stack.append(_collection(name, stack))
            case "SETITEMS" | "APPENDS" | "ADDITEMS":
                self._stack = self._outer.pop()
                _fill(self._stack[-1], stack, pairs=name == "SETITEMS")
            case "SETITEM" | "APPEND":
                added = [stack.pop(-2), stack.pop()] if name == "SETITEM" else [stack.pop()]
                _fill(stack[-1], added, pairs=name == "SETITEM")
            case "EMPTY_DICT" | "EMPTY_LIST" | "EMPTY_SET":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "GLOBAL":
                stack.append(Call(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Call(".".join((stack.pop(-2), stack.pop()))))
                self._kept += len(stack[-1].name)
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                if name == "NEWOBJ_EX":
                    stack.pop()
                arguments, called = stack.pop(), getattr(stack.pop(), "name", "")
                stack.append({} if called in _MAPPINGS else Call(called, arguments if type(arguments) is tuple else ()))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Call):
                    stack[-1].state = state
            case "BINPERSID" | "PERSID":
                self._references.append(stack.pop() if argument is None else argument)
                stack.append(Call("persistent", (self._references[-1],)))
            case "POP" if not stack:
                self._stack = self._outer.pop()
            case "POP":
                stack.pop()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case _ if name in _TUPLES:
                stack.append(tuple(stack.pop(-index) for index in range(_TUPLES[name], 0, -1)))
            case _:
                stack.append(_CONSTANTS.get(name, argument))


def _collection(name: str, members: list[Any]) -> Any:
    if name == "DICT":
        made: dict[Any, Any] = {}
        _fill(made, members, pairs=True)
        return made
    return tuple(members) if name == "TUPLE" else Call("instance") if name in ("OBJ", "INST") else members


def _fill(target: Any, members: list[Any], *, pairs: bool) -> None:
    if pairs:
        if isinstance(target, Call):
            target.items = target = target.items or {}
        for key, value in zip(members[::2], members[1::2], strict=True):
            # Hashing a nested tuple recurses without limit, so such a key is wrapped.
            target[Call("key", (key,)) if isinstance(key, tuple | list | dict) else key] = value
    elif isinstance(target, list):
        target.extend(members)

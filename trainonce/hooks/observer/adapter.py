"""Where the observer enters torch and Python's files. It changes no argument and no result.

It raises nothing, but for ending a process that must not train.
"""

from __future__ import annotations

import atexit
import builtins
import functools
import importlib
import io
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from trainonce.hooks.briefing import briefing, tell
from trainonce.hooks.observer import flags, hold
from trainonce.hooks.observer.files import Holds, Spell, holds, is_data, part_from_our_copy
from trainonce.hooks.observer.loop import Observer
from trainonce.hooks.wrapping import Call, wrap

ResultT = TypeVar("ResultT")
_PATH = (str, bytes, os.PathLike)
_observer: Observer | None = None


class _Inside(threading.local):
    observer = False  # so that it does not see its own files
    backward = False  # a checkpointed block has a backward pass of its own
    loss: Any = None  # as it was before a scaler or an engine had it


_inside = _Inside()


def observer() -> Observer | None:
    """Unless something else follows this process."""
    return _observer if _observer and not _inside.observer and _observer.active else None


def stand_in() -> None:
    if _observer:
        _observer.standing_in, _observer.muted = True, False


def mute() -> None:
    if _observer:
        _observer.muted = True


def carefully(work: Callable[[Observer], ResultT]) -> ResultT | None:
    """A fault of the observer's is not the script's."""
    if (seer := observer()) is None:
        return None
    _inside.observer = True
    try:
        return work(seer)
    except Exception as error:
        seer.give_up()
        traceback.print_exc()
        tell(f"The observer has failed, and the script goes on unobserved: {type(error).__name__}: {error}.")
        return None
    finally:
        _inside.observer = False


def patch(torch: Any) -> None:
    global _observer
    if (brief := briefing()) is None:
        return
    _observer = Observer(brief)
    flags.tell_nanogpt()
    hold.guard(brief)
    torch.serialization.save = wrap(torch, "save", _save)
    torch.serialization.load = wrap(torch, "load", _load)
    wrap(torch.optim.Optimizer, "__init__", _make_optimizer)
    wrap(torch.utils.data.DataLoader, "__iter__", _begin_pass)
    os.register_at_fork(after_in_child=_observer.forget_in_a_fork)


def patch_safetensors(module: Any) -> None:
    """Below `save_file`, which others import by name."""
    wrap(module, "serialize_file", lambda call: _write(call, call.args[1], Holds.TENSORS | Holds.WEIGHTS))


def patch_deepspeed(module: Any) -> None:
    def backward(call: functools.partial[Any]) -> Any:
        engine, loss = call.args[0], call.args[1] if call.args[1:] else call.keywords.get("loss")
        if observer() and loss is not None and getattr(loss, "ndim", None) == 0:
            _inside.loss = loss.detach() / engine.gradient_accumulation_steps()
        return call()

    wrap(module.DeepSpeedEngine, "backward", backward)


def _make_optimizer(call: functools.partial[Any]) -> None:
    hold.await_the_verdict()
    call()
    if _observer:
        _observer.optimizers.append(weakref.ref(call.args[0]))
        carefully(lambda _: _enter_training())


@functools.cache
def _enter_training() -> None:
    """Most of a job's processes never get this far. An optimizer has imported the compiler by now."""
    torch = sys.modules["torch"]
    uncompiled, optimizers = torch.compiler.disable, importlib.import_module("torch.optim.optimizer")
    wrap(torch.autograd, "backward", uncompiled(_backward))
    optimizers.register_optimizer_step_post_hook(uncompiled(_after_step))
    wrap(optimizers.Optimizer, "state_dict", _then(Observer.note_state_taken))
    wrap(optimizers.Optimizer, "load_state_dict", _then(lambda seer: seer.resumption.after_optimizer_load()))
    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    wrap(scaler, "scale", uncompiled(_scale))
    wrap(scaler, "update", uncompiled(_then(lambda seer: seer.after_step(None))))
    builtins.open = io.open = _Open(builtins.open)
    wrap(os, "replace", _rename)
    wrap(os, "rename", _rename)
    leave = functools.partial(carefully, Observer.leave)
    atexit.register(leave)
    importlib.import_module("multiprocessing.util").Finalize(None, leave, exitpriority=100)  # a fork runs no atexit


def _then(work: Callable[[Observer], object]) -> Callable[[Call], Any]:
    def wrapper(call: Call) -> Any:
        result = call()
        carefully(work)
        return result

    return wrapper


def _is_recording() -> bool:
    """A CUDA graph, in which nothing may wait for the device."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def _backward(call: functools.partial[Any]) -> Any:
    if _inside.backward or threading.current_thread() is not threading.main_thread() or _is_recording():
        return call()
    loss, known, _inside.loss = call.args[0] if call.args else call.keywords.get("tensors"), _inside.loss, None
    if known is None and isinstance(loss, sys.modules["torch"].Tensor) and loss.numel() == 1:
        known = getattr(loss.detach(), "_local_tensor", loss.detach()).reshape(())
    carefully(lambda seer: seer.before_backward(loss, known))
    _inside.backward = True
    try:
        return call()
    finally:
        _inside.backward = False


def _scale(call: functools.partial[Any]) -> Any:
    if call.args[1:] and getattr(call.args[1], "ndim", None) == 0 and observer():
        _inside.loss = call.args[1].detach()
    return call()


def _after_step(optimizer: Any, *_: Any) -> None:
    if not (_inside.backward or _is_recording()):
        carefully(lambda seer: seer.after_step(optimizer))


def _begin_pass(call: functools.partial[Any]) -> Any:
    carefully(lambda seer: seer.before_pass(call.args[0]))
    return call()


def _load(call: functools.partial[Any]) -> Any:
    result, source = call(), call.args[0] if call.args else call.keywords.get("f")
    if (path := _path_of(source)) and os.path.isfile(path):
        carefully(lambda seer: seer.resumption.after_load(path))
    return result


def _save(call: functools.partial[Any]) -> Any:
    given = dict(zip(("obj", "f"), call.args, strict=False)) | call.keywords
    return _write(call, given.get("f"), carefully(lambda _: holds(given.get("obj"))))


def _write(call: Call, target: Any, kind: Holds | None) -> Any:
    hold.await_the_verdict()
    path = _path_of(target)
    if _observer and isinstance(target, _PATH):
        _part(target, keeping=False, before=lambda: kind and carefully(lambda seer: seer.before_write(path, kind)))
    elif kind:
        carefully(lambda seer: seer.before_write(path, kind))
    if not (kind and (seer := observer())):
        return call()
    spell, elsewhere = seer.spell, threading.current_thread() is not threading.main_thread()
    spell.others_at_work += elsewhere
    try:
        result = call()
    finally:
        spell.others_at_work -= elsewhere
    carefully(lambda seer: _note_written(seer, spell, target, kind))
    return result


def _note_written(seer: Observer, spell: Spell, target: Any, kind: Holds) -> None:
    if isinstance(target, _PATH):
        spell.touch(target)
        size = os.path.getsize(target)
    else:
        size = target.tell() if getattr(target, "seekable", bool)() else -1
    spell.by_size[size] = spell.by_size.get(size, kind) | kind
    seer.after_write()


def _part(path: Any, *, keeping: bool, before: Callable[[], object] = lambda: None) -> None:
    """Also in a process that is not followed."""
    before()
    if _observer and not _inside.observer:
        _inside.observer = True
        try:
            part_from_our_copy(path, _observer.brief, keeping=keeping)
        finally:
            _inside.observer = False


def _path_of(target: Any) -> str | None:
    name = target if isinstance(target, _PATH) else getattr(target, "name", None)
    return os.fsdecode(name) if isinstance(name, _PATH) else None


class _Open:
    """Not a function, which would become a method of a class that holds it."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original
        functools.update_wrapper(self, original)

    def __call__(self, file: Any, mode: Any = "r", *arguments: Any, **options: Any) -> Any:
        if not (isinstance(mode, str) and mode.strip("rbt") and isinstance(file, _PATH)):
            return self._original(file, mode, *arguments, **options)
        _part(file, keeping="w" not in mode)
        if is_data(os.fsdecode(file)):
            carefully(lambda seer: seer.before_open(file))
        opened = self._original(file, mode, *arguments, **options)
        if "w" in mode or "x" in mode:
            carefully(lambda seer: seer.spell.touch(file, opened))
        return opened

    def __reduce__(self) -> str:
        return "open"


def _rename(call: functools.partial[Any]) -> None:
    call()
    if len(call.args) == 2 and not call.keywords:

        def follow(seer: Observer) -> None:
            seer.spell.touch(call.args[1])
            seer.after_write()

        carefully(follow)

"""A server that imports the frameworks once, and forks to run each Python program that a test or its jobs start.

`forked/sitecustomize.py` hands a program over with its environment, folder and standard streams, so commands stay as
users write them. The fork dies with the interpreter that it stands in for. It is outside that one's process tree and
gets none of its signals, so a test of signals must start cold.

Usage: forker.py FRAMEWORKS ADDRESS PID. It serves until the process PID ends.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress

import psutil

_TRANSFORMERS = ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2"]
_LIGHTNING = ["lightning.pytorch.cli", "pytorch_lightning.cli"]
PRELOADED = {
    "torch": [
        "deepspeed.module_inject.auto_ep_layer",
        *_LIGHTNING,
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.run",
        "torch.utils.tensorboard",
        *_TRANSFORMERS,
        "transformers.models.llama.modeling_llama",
    ],
    "older": [*_LIGHTNING, *_TRANSFORMERS],
    "jax": ["jax", "orbax.checkpoint"],
}
# trainonce patches these as they are imported, so each fork must import them itself.
_HOOKED = ["transformers.trainer", "torch.utils.cpp_extension"]
# A program's globals, which must outlive it. Freeing a DDP model on gloo joins threads that may be waiting for the GIL.
_NEVER_FREED = []


def _preload(frameworks):
    gc.disable()
    for name in PRELOADED[frameworks]:
        importlib.import_module(name)
    for name in _HOOKED:
        if sys.modules.pop(name, None):
            package, _, module = name.rpartition(".")
            vars(sys.modules[package]).pop(module, None)
    if frameworks == "torch":
        _answer_beforehand()
    gc.freeze()
    gc.enable()


def _answer_beforehand():
    """Every fork would work these out again."""
    import cpuinfo
    import deepspeed
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    info = cpuinfo.get_cpu_info()
    cpuinfo.get_cpu_info = sys.modules["deepspeed.ops.adam.cpu_adam"].get_cpu_info = lambda: info
    deepspeed.ops.__compatible_ops__  # noqa: B018 (the first look runs a compiler)
    get_checkpoint_conversion_mapping("gpt2")


def _become(request, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["folder"])
    os.umask(request["umask"])
    os.environ.clear()
    os.environ.update(request["environment"])
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    # Or a script that forgot to restore these would find them as its last job did.
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()
    sys.path[:] = request["path"]
    sys.forked = True
    sys.modules.pop("sitecustomize", None)
    importlib.invalidate_caches()
    importlib.import_module("sitecustomize")


def _run(words):
    """As `python WORDS` would. Returns the program's globals."""
    flags = []
    while words[0] in ("-u", "-P"):
        flags.append(words.pop(0))
    if "-P" not in flags and not os.path.isdir(words[0]):
        sys.path.insert(0, os.getcwd() if words[0] in ("-c", "-m") else os.path.dirname(os.path.realpath(words[0])))
    match words:
        case ["-c", code, *arguments]:
            sys.argv = ["-c", *arguments]
            names = {"__name__": "__main__"}
            exec(code, names)
            return names
        case ["-m", *sys_argv]:
            sys.argv = sys_argv
            return runpy.run_module(sys_argv[0], run_name="__main__", alter_sys=True)
        case _:
            sys.argv = words
            return runpy.run_path(words[0], run_name="__main__")


def _work(request, streams):
    status = 0
    try:
        _become(request, streams)
        _NEVER_FREED.append(_run(request["words"]))
    except SystemExit as end:
        _NEVER_FREED.append(end)
        status = end.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException as error:
        _NEVER_FREED.append(error)
        sys.excepthook(*sys.exc_info())
        status = 1
    # All of an interpreter's exit that a program can notice. The rest would free torch object by object.
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    return status


def _keep(client):
    """Run the client's program in a fork, and end that if the client goes first."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, *_ = socket.recv_fds(client, 1, 3)
    with client.makefile() as lines:
        request = json.loads(lines.readline())
    worker = _fork(lambda: client.close() or _work(request, streams))
    for stream in streams:
        os.close(stream)
    if client in select.select([client, os.pidfd_open(worker)], [], [])[0]:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    with suppress(BrokenPipeError):
        client.send(bytes([status if status >= 0 else 128 - status]))
    return 0


def _fork(function):
    if child := os.fork():
        return child
    try:
        os._exit(function())
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _reap(*_):
    """Ignoring the signal would do, but then no account of CPU time would include the forks."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _serve(frameworks, address, owner):
    with socket.create_server(address, family=socket.AF_UNIX) as server:
        owner_ended = os.pidfd_open(int(owner))
        os.close(1)  # which tells the test that clients can queue up
        os.dup2(2, 1)
        _preload(frameworks)
        signal.signal(signal.SIGCHLD, _reap)
        while owner_ended not in select.select([server, owner_ended], [], [])[0]:
            with server.accept()[0] as client:
                _fork(lambda: server.close() or _keep(client))
    os.unlink(address)
    os.rmdir(os.path.dirname(address))
    os._exit(0)


if __name__ == "__main__":
    _serve(*sys.argv[1:])

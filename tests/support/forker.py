"""Runs the built-in trainer on two forked ranks, so that the imports are paid for once. One request a line."""

import gc
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path


class Forker:
    def __init__(self):
        environment = {
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "TORCHDYNAMO_DISABLE": "1",
            "HF_HUB_OFFLINE": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        environment["PATH"] += f":{Path(sys.executable).parent}"
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )

    def train(self, settings, output, stop, cwd, expect=0):
        """From the newest checkpoint in `output` up to update `stop`. Returns the log."""
        output.mkdir(exist_ok=True)
        print(json.dumps([settings, str(output), stop, str(cwd)]), file=self._process.stdin, flush=True)
        status = next(line for line in self._process.stdout if line.startswith("status "))
        log = (output / "log").read_text()
        assert bool(int(status.split()[1])) == bool(expect), log[-4000:]
        return log

    def close(self):
        self._process.communicate()


def _rank(rank, port, settings, output, stop):
    import trainonce
    from trainer import batches, loop

    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    run = trainonce.attach(output=output, every=1 if settings["background_saves"] and settings["workers"] else None)
    updates, report, load = run.updates, run.report, batches.Batches._load

    def note(name, value):
        with open(f"{output}/{name}", "a") as file:
            print(json.dumps(value), file=file)

    def noting_the_samples(self, data, samples, when, step):
        note("samples", [when, step, rank, samples])
        return load(self, data, samples, when, step)

    run.updates = lambda total: updates(stop)
    run.report = lambda update, **metrics: (rank or note("curve", [update, metrics]), report(update, **metrics))
    batches.Batches._load = noting_the_samples
    loop.train(run, settings)


def _serve():
    import cpuinfo
    import deepspeed
    import torch._dynamo
    import transformers.models.gpt2.modeling_gpt2  # noqa: F401

    from orchestrator.job.start.launch import free_port
    from trainer import cpu_adam, loop  # noqa: F401

    info = cpuinfo.get_cpu_info()
    cpuinfo.get_cpu_info = deepspeed.ops.adam.cpu_adam.get_cpu_info = lambda: info
    cpu_adam.load()
    gc.freeze()
    for line in sys.stdin:
        (settings, output, stop, cwd), port, children = json.loads(line), free_port(), set()
        log = os.open(f"{output}/log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
        for rank in range(2):
            if child := os.fork():
                children.add(child)
                continue
            try:
                os.setsid()
                os.chdir(cwd)
                for descriptor in (1, 2):
                    os.dup2(log, descriptor)
                signal.alarm(240)
                _rank(rank, port, settings, output, stop)
                sys.stdout.flush()
                torch.distributed.barrier()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        os.close(log)
        status = 0
        for _ in range(2):
            child, code = os.wait()
            children.discard(child)
            status |= code
            for other in children if code else ():
                os.killpg(other, signal.SIGKILL)
        print("status", status, flush=True)


if __name__ == "__main__":
    _serve()

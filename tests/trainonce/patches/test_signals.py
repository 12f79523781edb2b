"""A command that starts with SIGTERM blocked survives Slurm's, and can still end its own children."""

import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from orchestrator.armdir.runtime import provide_script_runtime


@pytest.fixture
def shielded(tmp_path, monkeypatch):
    def start(script, path=""):
        (tmp_path / "script.py").write_text(textwrap.dedent(script))
        monkeypatch.setenv("PYTHONPATH", f"{provide_script_runtime(tmp_path).site}:{path}".rstrip(":"))
        return subprocess.Popen(
            [sys.executable, "-u", tmp_path / "script.py"],
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return start


def preempt(process):
    assert process.stdout.readline() == "ready\n"
    for victim in (psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)):
        victim.terminate()
    return process.communicate("go on\n", timeout=120)[0], process.returncode


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_pool_workers_survive_a_strangers_signal_and_obey_their_parents(shielded, method):
    process = shielded(f"""
        import multiprocessing, time
        def keep(semaphore):
            global busy
            busy = semaphore
        def work(seconds):
            busy.release()
            time.sleep(seconds)
        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            busy = context.Semaphore(0)
            with context.Pool(2, keep, (busy,)) as pool:
                pool.map(abs, range(4))
                workers = multiprocessing.active_children()
                input("ready\\n")
                print(pool.map(abs, [-1, -2]), [worker.is_alive() for worker in workers])
                pool.map_async(work, [600, 600])
                for _ in workers:  # Python's own pool can deadlock if it is ended while it hands out tasks
                    busy.acquire()
    """)
    assert preempt(process) == ("[1, 2] [True, True]\n", 0)


def test_a_child_that_is_ended_just_as_it_is_forked_ends(shielded):
    process = shielded("""
        import multiprocessing, os, time
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # so that the parent mostly runs first
        for _ in range(20):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -15, child.exitcode
    """)
    assert (process.communicate()[0], process.returncode) == ("", 0)


@pytest.mark.cold
def test_loader_workers_survive_too_and_shut_down_quietly(shielded):
    process = shielded("""
        from torch.utils.data import DataLoader
        batches = iter(DataLoader(range(1000), num_workers=1, persistent_workers=True))
        next(batches)
        input("ready\\n")
        print(sum(int(next(batches)) for _ in range(10)))
    """)
    assert preempt(process) == ("55\n", 0)


def test_a_childs_own_handler_runs_and_other_programs_end(shielded):
    process = shielded("""
        import subprocess, sys
        code = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(7)); print(flush=True); time.sleep(600)"
        lines = [sys.executable, "-c", code], ["sleep", "600"]
        children = [subprocess.Popen(line, stdout=subprocess.PIPE) for line in lines]
        children[0].stdout.readline()
        input("ready\\n")
        print([child.poll() for child in children])
        for child in children:
            child.terminate()
        print(children[0].wait(), children[1].wait() < 0)
    """)
    assert preempt(process) == ("[None, None]\n7 True\n", 0)


def test_the_environments_own_sitecustomize_still_runs(shielded, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "sitecustomize.py").write_text("print('theirs')")
    assert shielded("print('script')", tmp_path / "theirs").communicate()[0] == "theirs\nscript\n"

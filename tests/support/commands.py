"""Real `trainonce` processes that cost no imports: each is forked from a server that has done them."""

import atexit
import multiprocessing
import os
import sys

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "alembic.command",
        "orchestrator.api.app",
        "orchestrator.cli.main",
        "orchestrator.cli.output.progress",
        "psycopg",
        "pytest",  # a fork runs the imports of the main script
        "sqlalchemy.dialects.postgresql",
        "sqlalchemy.dialects.sqlite",
    ]
)


class Command:
    """Like a `Popen` whose standard output is a pipe of text. `first` is called in the new process."""

    def __init__(self, *arguments, env=None, first=None):
        reading, writing = _FORKS.Pipe(duplex=False)
        with reading, writing:
            given = [*map(str, arguments)], env or dict(os.environ), writing, first
            self._process = _FORKS.Process(target=_run, args=given)
            self._process.start()
            self.stdout = os.fdopen(os.dup(reading.fileno()))
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdout.close()
        self.wait()

    def wait(self):
        self._process.join()
        return self._process.exitcode

    def result(self):
        """The exit status, and all that it printed."""
        with self:
            said = self.stdout.read()
        return self.wait(), said


def _run(arguments, environment, output, first):
    from orchestrator.cli.main import main

    os.dup2(output.fileno(), 1)
    output.close()
    sys.stdout = os.fdopen(1, "w", closefd=False)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["trainonce", *arguments]
    try:
        if first:
            first()
        main()
    finally:
        atexit._run_exitfuncs()  # which multiprocessing would skip

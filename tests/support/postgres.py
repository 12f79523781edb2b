"""A private PostgreSQL server on loopback."""

import glob
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

from orchestrator.job.start.launch import free_port
from support.needs import missing


class Postgres:
    def __init__(self):
        initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
        if initdb is None:
            missing("PostgreSQL", "sudo apt-get install postgresql")
        self._bin = Path(initdb).resolve().parent
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        self._password = secrets.token_hex(8)
        (self._folder / "password").write_text(self._password)
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "-D", "data", "-U", "tests", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "-N")
        self._port = free_port()
        self.start()

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k '' -c fsync=off"
        self._run("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "-w", "-D", "data", "-m", "immediate")

    def close(self):
        self.stop()
        shutil.rmtree(self._folder)

    def new_database(self, options=""):
        import psycopg

        name, server = f"test_{secrets.token_hex(6)}", f"postgresql://tests:{self._password}@127.0.0.1:{self._port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return f"{server}/{name}"

    def dump(self, url):
        """As plain SQL that any connection can run."""
        text = subprocess.check_output([self._bin / "pg_dump", "--inserts", "--no-owner", url], text=True)
        return "".join(line for line in text.splitlines(keepends=True) if not line.startswith(("\\", "--")))

    def _run(self, program, *arguments):
        done = subprocess.run(
            [self._bin / program, *arguments],
            cwd=self._folder,
            user=self._user,
            env={"LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr

"""Fixtures that spare the tests work which every command, or every test of a kind, would do again."""

import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from support.waiting import until

_DIALECTS, _COMPILED = {}, {}


@pytest.fixture
def _warm_engines():
    """A command in this process would spend most of its time compiling its SQL, and connecting to PostgreSQL."""
    from orchestrator.store import database

    create_engine, servers = database.create_engine, {}

    def create_warm_engine(url, **options):
        engine = create_engine(url, execution_options={"compiled_cache": _COMPILED}, **options)
        # A statement is compiled for one dialect object, which is complete once it has connected.
        if engine.name not in _DIALECTS or _DIALECTS[engine.name].server_version_info is None:
            _DIALECTS[engine.name] = engine.dialect
        engine.dialect = _DIALECTS[engine.name]
        # A command leaves its connections to the end of its process, and a server allows only so many.
        return engine if engine.name == "sqlite" else servers.setdefault(url, engine)

    with mock.patch.object(database, "create_engine", create_warm_engine):
        yield
    for engine in servers.values():
        engine.dispose()


@pytest.fixture(scope="session")
def _arrangements():
    """Others may enter the folder, as on a cluster's scratch."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder), {}


@pytest.fixture
def arranged(lab, _arrangements, monkeypatch):
    """Calls `arrange(lab)` only the first time, and after that puts back what it left and returned.

    Records hold absolute paths, so the lab moves to a folder that belongs to `arrange`. Its jobs must come to an end.
    """
    folder, results = _arrangements

    def put_in_place(arrange):
        name = f"{arrange.__module__}.{arrange.__name__}"
        place, kept = folder / name, folder / f"{name}.kept"
        shutil.rmtree(place, ignore_errors=True)
        place.mkdir()
        place.chmod(0o755)
        lab.__init__(place, lab.cluster)
        monkeypatch.setenv("TRAINONCE_HOME", str(lab.home))
        if arrange in results:
            shutil.copytree(kept, place, symlinks=True, dirs_exist_ok=True)
        else:
            result = arrange(lab)
            until(lambda: not any(arm["active"] for arm in lab.json("tick")["arms"]), "its jobs to leave")
            shutil.copytree(place, kept, symlinks=True)
            results[arrange] = result
        return results[arrange]

    return put_in_place

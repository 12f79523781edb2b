"""The schema, its migrations, and many users at once. On SQLite and on PostgreSQL."""

from contextlib import closing

import httpx2
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect, select, text
from sqlalchemy.exc import IntegrityError
from support.commands import Command
from support.postgres import Postgres
from support.waiting import until

from orchestrator.bundled import bundled
from orchestrator.store.database import HEAD, Database, _create_engine
from orchestrator.store.tables import ArmRow, AttemptRow, Base, IdentityRow


def describe(engine):
    """All that the database says about its tables. Alembic's comparison overlooks checks and partial indexes."""
    inspector = inspect(engine)
    ways = ("columns", "pk_constraint", "foreign_keys", "unique_constraints", "check_constraints", "indexes")
    found = {}
    for table in set(inspector.get_table_names()) - {"alembic_version"}:
        for way in ways:
            parts = getattr(inspector, f"get_{way}")(table)
            found[table, way] = sorted(_plain(part) for part in (parts if isinstance(parts, list) else [parts]))
    return found


def _plain(value):
    return str({key: _plain(item) for key, item in value.items()} if isinstance(value, dict) else value)


def test_the_migrated_schema_equals_the_models(database_url):
    with closing(Database(database_url)) as database:
        with database.engine.connect() as connection:
            assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []
        migrated = describe(database.engine)
        Base.metadata.drop_all(database.engine)
        Base.metadata.create_all(database.engine)
        assert describe(database.engine) == migrated
    assert {"campaigns", "arms", "attempts", "allocations", "checkpoints", "updates", "events"} <= {
        t for t, _ in migrated
    }


def test_head_is_the_newest_revision():
    assert ScriptDirectory(str(bundled("migrations"))).get_heads() == [HEAD]


@pytest.mark.slow
def test_commands_that_find_an_empty_database_at_once_all_succeed(database_url):
    commands = [Command("status", "--json") for _ in range(4)]
    assert [command.result() for command in commands] == [(0, "[]\n")] * 4


def test_a_migration_that_fails_halfway_leaves_nothing(database_url, lab):
    engine, _ = _create_engine(database_url)
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE updates (someone_elses INTEGER)"))

    assert "updates" in lab.cli("status", expect=1).err
    assert inspect(engine).get_table_names() == ["updates"]
    engine.dispose()


def test_a_newer_database_is_refused(database_url, lab):
    with closing(Database(database_url)) as database, database.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    assert "Upgrade trainonce" in lab.cli("status", expect=1).err


@pytest.mark.parametrize(
    "break_it",
    [
        lambda session, arm: session.add(AttemptRow(arm_id=arm.id, number=2, live=True)),
        lambda session, arm: session.add(IdentityRow(digest=arm.digest, code_digest="", arm_id=arm.id)),
        lambda session, arm: session.add(AttemptRow(arm_id=arm.id + 1, number=1)),
        lambda session, arm: setattr(arm, "state", "napping"),
    ],
    ids=["one live attempt", "one owner of an identity", "no attempt without an arm", "known states"],
)
def test_constraints_hold_the_invariants(database_url, lab, break_it):
    lab.campaign(command="true", code=None)
    lab.submit("--hold")
    with closing(Database(database_url)) as database:
        with database.write() as session:
            session.add(AttemptRow(arm_id=session.scalar(select(ArmRow.id)), number=3, live=False))
        with pytest.raises(IntegrityError), database.write() as session:
            break_it(session, session.scalar(select(ArmRow)))


@pytest.mark.parametrize(
    ("url", "status"), [("mysql://me:secret@127.0.0.1/x", 2), ("nonsense", 2), ("sqlite:////nowhere/x.db", 1)]
)
def test_a_database_that_cannot_be_used_is_a_plain_error(lab, monkeypatch, url, status):
    monkeypatch.setenv("TRAINONCE_DATABASE_URL", url)
    assert "secret" not in lab.cli("status", expect=status).err


@pytest.mark.slow
@pytest.mark.processes
def test_a_database_that_is_down_for_a_while_loses_nothing(lab, monkeypatch):
    monkeypatch.setenv("TRAINONCE_TOKEN", "sesame")
    lab.tally(total=3, resources={"time": "1s"}, stop={"margin": "1s"})
    lab.plant("pause-1")
    with closing(Postgres()) as server, monkeypatch.context() as patch:
        patch.setenv("TRAINONCE_DATABASE_URL", server.new_database())
        with lab.service() as service:
            patch.setenv("TRAINONCE_URL", service.url)
            lab.submit()
            lab.reached("pause-1")

            server.stop()
            lab.lift("pause-1")
            until(lambda: lab.trained() == [1, 2, 3], "three chunks with no database")
            down = httpx2.get(f"{service.url}/api/v1/arms", headers={"Authorization": "Bearer sesame"}, timeout=None)
            server.start()

            assert (down.status_code, "Jobs do not need it" in down.json()["detail"]) == (503, True)
            lab.wait()
            assert (len(lab.json("updates", "a")), len(lab.events("saved"))) == (3, 3)


@pytest.mark.slow
@pytest.mark.processes
def test_many_command_lines_at_once_on_one_database(lab, database_url):
    lab.tally(total=5)
    verbs = [["submit", lab.file], ["status"], ["tick"], ["submit", lab.file]] * 3
    statuses, said = zip(*map(Command.result, [Command(*verb) for verb in verbs]), strict=True)

    assert statuses == (0,) * 12
    assert sum("new: " in text for text in said) == 1
    lab.wait()
    assert (lab.trained(), len(lab.events("saved"))) == ([1, 2, 3, 4, 5], 1)


def test_a_postgresql_database_with_no_encoding_holds_any_text(lab, postgres, monkeypatch):
    url = postgres.new_database("ENCODING SQL_ASCII LOCALE 'C' TEMPLATE template0")
    monkeypatch.setenv("TRAINONCE_DATABASE_URL", url)
    lab.campaign(command="true", params={"größe": "日本語"})
    lab.submit("--hold")
    assert lab.show()["params"]["größe"] == "日本語"

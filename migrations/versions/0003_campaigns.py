"""Evaluations, labels, results, and ids of events that never come again."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_WHOLE = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("arms", sa.Column("family", sa.Text(), nullable=True))
    op.add_column("arms", sa.Column("tags", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("arms", sa.Column("note", sa.Text(), nullable=True))
    op.add_column("arms", sa.Column("archived", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("arms", sa.Column("evaluations", sa.JSON(), nullable=False, server_default="{}"))
    op.add_column("arms", sa.Column("results", sa.JSON(none_as_null=True), nullable=True))
    op.create_table(
        "evaluations",
        sa.Column("attempt_id", _WHOLE, nullable=False),
        sa.Column("number", _WHOLE, nullable=False),
        sa.Column("of_update", _WHOLE, nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=True),
        sa.Column("metrics", sa.JSON(), nullable=False),
        sa.Column("counts", sa.Boolean(), nullable=False),
        sa.Column("merged_into", _WHOLE, nullable=True),
        sa.ForeignKeyConstraint(["attempt_id"], ["attempts.id"], name=op.f("fk_evaluations_attempt_id")),
        sa.PrimaryKeyConstraint("attempt_id", "number", name=op.f("pk_evaluations")),
    )
    op.create_index(op.f("ix_evaluations_job_id"), "evaluations", ["job_id"])
    if op.get_bind().dialect.name == "sqlite":
        with op.batch_alter_table("events", recreate="always", table_kwargs={"sqlite_autoincrement": True}):
            pass

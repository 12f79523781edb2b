"""Sketches of metrics, and what is amiss with an arm that goes on."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_WHOLE = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("arms", sa.Column("setback", sa.Text(), nullable=True))
    op.add_column("arms", sa.Column("heard_at", sa.Double(), nullable=True))
    op.add_column("arms", sa.Column("silent_at", sa.Double(), nullable=True))
    op.execute("UPDATE arms SET rest = NULL")  # so that the next pass fills those in
    op.add_column("allocations", sa.Column("longest_pause", sa.Double(), nullable=False, server_default="0"))
    op.create_table(
        "sketches",
        sa.Column("id", _WHOLE, nullable=False),
        sa.Column("arm_id", _WHOLE, nullable=False),
        sa.Column("metric", sa.Text(), nullable=False),
        sa.Column("figures", sa.JSON(), nullable=False),
        sa.Column("outline", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["arm_id"], ["arms.id"], name=op.f("fk_sketches_arm_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_sketches")),
    )
    op.create_index(op.f("ix_sketches_arm_id"), "sketches", ["arm_id"])

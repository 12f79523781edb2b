"""Expected starts and finishes, and the shapes of allocations."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_WHOLE = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    for name in ("scheduler_start", "forecast_from", "forecast_seconds"):
        op.add_column("arms", sa.Column(name, sa.Double(), nullable=True))
    op.add_column("arms", sa.Column("dropped_shapes", sa.JSON(), nullable=False, server_default="{}"))
    op.execute("UPDATE arms SET rest = NULL")  # so that the next pass fills those in
    for name in ("eligible_at", "time_limit"):
        op.add_column("allocations", sa.Column(name, sa.Double(), nullable=True))
    for name in ("in_place", "stood_aside"):
        op.add_column("allocations", sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("allocations", sa.Column("shape", _WHOLE, nullable=True))
    op.add_column("allocations", sa.Column("differs", sa.JSON(none_as_null=True), nullable=True))

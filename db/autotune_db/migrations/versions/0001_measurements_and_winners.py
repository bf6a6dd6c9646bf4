"""Create the measurements and the winners."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    problem_key = ("arch", "op", "kind", "problem", "device", "triton")
    columns = (*problem_key, "source", "config", "date", "evidence")
    keys = {"autotune_measurements": (*problem_key, "source", "config"), "autotune_winners": problem_key}
    for table, key in keys.items():
        op.create_table(
            table,
            *(sa.Column(column, sa.Text, nullable=False) for column in columns),
            sa.PrimaryKeyConstraint(*key),
            sqlite_with_rowid=False,
        )

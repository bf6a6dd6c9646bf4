"""Let a problem have a winner for each kernel source and config, so that a merge need not choose among them."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    table, key = "autotune_winners", ["arch", "op", "kind", "problem", "device", "triton", "source", "config"]
    if op.get_bind().dialect.name != "sqlite":
        op.drop_constraint(f"{table}_pkey", table)
        op.create_primary_key(f"{table}_pkey", table, key)
        return
    op.rename_table(table, "autotune_old")  # SQLite cannot alter a key
    op.create_table(
        table,
        *(sa.Column(column, sa.Text, nullable=False) for column in (*key, "date", "evidence")),
        sa.PrimaryKeyConstraint(*key),
        sqlite_with_rowid=False,
    )
    op.execute(f"INSERT INTO {table} SELECT * FROM autotune_old")
    op.drop_table("autotune_old")

from alembic import context

context.configure(
    connection=context.config.attributes["connection"], version_table="autotune_version", transactional_ddl=True
)
context.run_migrations()

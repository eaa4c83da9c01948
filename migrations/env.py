"""Alembic's environment script. `threadstore.database.migrations` supplies the configuration attributes.

With a `connection` attribute, the migrations run inside that connection's transaction and lock. Without one,
their SQL is printed for the `dialect` attribute.
"""

from alembic import context

from threadstore.database.migrations import is_modeled_object
from threadstore.database.tables import SCHEMA, VERSION_TABLE

attributes = context.config.attributes
context.configure(
    connection=attributes.get("connection"),
    dialect_name=attributes.get("dialect"),
    dialect_opts={"paramstyle": "named"},
    literal_binds=context.is_offline_mode(),
    target_metadata=SCHEMA,
    include_name=is_modeled_object,
    version_table=VERSION_TABLE,
    transactional_ddl=True,
    on_version_apply=attributes.get("on_version_apply"),
)
with context.begin_transaction():
    if schema := attributes.get("schema"):
        if attributes["create_schema"]:
            context.execute(f'CREATE SCHEMA IF NOT EXISTS "{schema}"')
        context.execute(f'SET LOCAL search_path TO "{schema}"')
    context.run_migrations()
    if attributes.get("drop_version_table"):
        context.execute(f"DROP TABLE IF EXISTS {VERSION_TABLE}")

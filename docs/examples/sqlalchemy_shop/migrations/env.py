from alembic import context

from carts import Base, engine

with engine.connect() as connection:
    context.configure(connection, target_metadata=Base.metadata, transaction_per_migration=True)
    context.run_migrations()

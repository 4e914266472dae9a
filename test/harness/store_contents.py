"""Everything that a database's eventloom tables hold, in a form that compares across servers."""

from psycopg import sql

from .database import Database


def store_contents(db: Database, schema: str = "eventloom") -> dict[str, list[str]]:
    """Each table's rows as sorted text. The tables are found in the catalog, so none is missed."""
    with db.connect() as conn:
        tables = conn.execute("SELECT tablename FROM pg_tables WHERE schemaname = %s", [schema])
        rows = sql.SQL("SELECT t::text FROM {} t")
        return {table: sorted(row for (row,) in conn.execute(
                    rows.format(sql.Identifier(schema, table))))
                for (table,) in tables.fetchall()}

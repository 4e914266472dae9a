"""The read model that the projection scenarios build: a protected table of totals by stream."""

from harness import HarnessError

from .stores import Store

READ_MODEL = """
    CREATE TABLE totals (tenant text, stream text, quantity bigint, PRIMARY KEY (tenant, stream));
    SELECT eventloom.protect_table('totals');
    GRANT ALL ON totals TO PUBLIC;
    CREATE FUNCTION add_up(e eventloom.envelope) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN
        INSERT INTO totals VALUES (e.tenant, e.stream, (e.data ->> 'quantity')::int)
        ON CONFLICT (tenant, stream) DO UPDATE SET quantity = totals.quantity + excluded.quantity;
    END $$;
    CREATE FUNCTION add_up_all(events eventloom.envelope[]) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN
        INSERT INTO totals
        SELECT e.tenant, e.stream, sum((e.data ->> 'quantity')::int) FROM unnest(events) e
        GROUP BY e.tenant, e.stream
        ON CONFLICT (tenant, stream) DO UPDATE SET quantity = totals.quantity + excluded.quantity;
    END $$"""

DIFFERENCES = """
    SELECT count(*) FROM totals FULL JOIN (
        SELECT tenant, stream, sum((data ->> 'quantity')::int) AS quantity FROM eventloom.events
        GROUP BY tenant, stream) log USING (tenant, stream)
    WHERE totals.quantity IS DISTINCT FROM log.quantity"""


def install_read_model(store: Store) -> str:
    """Create the table and its handlers, and return a role that may register and run them."""
    store.database.execute(READ_MODEL)
    return store.database.create_role("eventloom_admin", "eventloom_reader", "eventloom_service")


def check_read_model(store: Store) -> None:
    if rows := store.database.value(DIFFERENCES):
        raise HarnessError(f"the read model differs from the log in {rows} rows")

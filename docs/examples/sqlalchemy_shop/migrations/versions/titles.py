from alembic import op
from sqlalchemy import Column, Text, func, select, text

revision = "titles"
down_revision = "tables"


def upgrade() -> None:
    op.add_column("products", Column("title", Text))
    active = text("SELECT tenant FROM eventloom.tenants WHERE state = 'active'")
    for (tenant,) in op.get_bind().execute(active).all():
        op.execute(select(func.eventloom.set_tenant(tenant)))
        op.execute("UPDATE products SET title = upper(sku)")
    op.execute("SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL eventloom.tenant = ''")
    op.alter_column("products", "title", nullable=False)
    op.execute("""SELECT eventloom.run_as_owner('items',
        'ALTER TABLE public.items ADD FOREIGN KEY (tenant, sku) REFERENCES public.products')""")

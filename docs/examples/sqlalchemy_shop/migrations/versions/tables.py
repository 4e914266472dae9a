from alembic import op
from sqlalchemy import Column, Text

revision = "tables"
down_revision = None


def upgrade() -> None:
    op.create_table("products",
                    Column("tenant", Text, primary_key=True),
                    Column("sku", Text, primary_key=True))
    op.create_table("items",
                    Column("tenant", Text, primary_key=True),
                    Column("command_id", Text, primary_key=True),
                    Column("cart", Text, nullable=False),
                    Column("sku", Text, nullable=False))
    op.execute("""
        SELECT eventloom.protect_table('products'), eventloom.protect_table('items');
        SELECT eventloom.capture_table('products', 'product-');
        GRANT SELECT, INSERT, UPDATE, DELETE ON products, items TO shop_api""")

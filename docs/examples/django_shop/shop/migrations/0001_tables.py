from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True
    operations = [
        migrations.CreateModel("Product", options={"db_table": "products"}, fields=[
            ("id", models.BigAutoField(
                auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
            ("tenant", models.TextField()),
            ("sku", models.TextField())]),
        migrations.AddConstraint("Product", models.UniqueConstraint(
            fields=["tenant", "sku"], name="products_sku")),
        migrations.CreateModel("Item", options={"db_table": "items"}, fields=[
            ("id", models.BigAutoField(
                auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
            ("tenant", models.TextField()),
            ("command_id", models.TextField()),
            ("cart", models.TextField()),
            ("sku", models.TextField())]),
        migrations.AddConstraint("Item", models.UniqueConstraint(
            fields=["tenant", "command_id"], name="items_command")),
        migrations.RunSQL("""
            SELECT eventloom.protect_table('products'), eventloom.protect_table('items');
            SELECT eventloom.capture_table('products', 'product-');
            SELECT eventloom.declare_global_key('products', 'products_pkey', 'from a sequence');
            SELECT eventloom.declare_global_key('items', 'items_pkey', 'from a sequence');
            GRANT SELECT, INSERT, UPDATE, DELETE ON products, items TO shop_api;
            GRANT USAGE ON SEQUENCE products_id_seq, items_id_seq TO shop_api"""),
    ]

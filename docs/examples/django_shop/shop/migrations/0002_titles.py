from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.models.functions import Upper


def fill_titles(apps: Apps, editor: BaseDatabaseSchemaEditor) -> None:
    with editor.connection.cursor() as cursor:
        cursor.execute("SELECT tenant FROM eventloom.tenants WHERE state = 'active'")
        for (tenant,) in cursor.fetchall():
            cursor.execute("SELECT eventloom.set_tenant(%s)", [tenant])
            apps.get_model("shop", "Product").objects.update(title=Upper("sku"))
        cursor.execute("SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL eventloom.tenant = ''")


class Migration(migrations.Migration):
    dependencies = [("shop", "0001_tables")]
    operations = [
        migrations.AddField("Product", "title", models.TextField(null=True)),
        migrations.RunPython(fill_titles),
        migrations.AlterField("Product", "title", models.TextField()),
        migrations.RunSQL(["""SELECT eventloom.run_as_owner('items',
            'ALTER TABLE public.items ADD FOREIGN KEY (tenant, sku)
             REFERENCES public.products (tenant, sku)')"""]),
    ]

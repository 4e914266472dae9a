from django.db import models


class Product(models.Model):
    """Protected and captured."""

    tenant = models.TextField()
    sku = models.TextField()
    title = models.TextField()

    class Meta:
        db_table = "products"
        constraints = [models.UniqueConstraint(fields=["tenant", "sku"], name="products_sku")]


class Item(models.Model):
    """Protected. A migration adds the foreign key (tenant, sku), which a model cannot express."""

    tenant = models.TextField()
    command_id = models.TextField()
    cart = models.TextField()
    sku = models.TextField()

    class Meta:
        db_table = "items"
        constraints = [
            models.UniqueConstraint(fields=["tenant", "command_id"], name="items_command")]

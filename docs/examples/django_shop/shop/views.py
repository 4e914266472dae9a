import json

from django.http import HttpRequest, HttpResponse
from django.urls import path

from .models import Item
from .scope import in_tenant, select


@in_tenant
def add_item(request: HttpRequest, tenant: str, cart: str) -> HttpResponse:
    command_id, sku = request.headers["Idempotency-Key"], request.POST["sku"]
    version = select("SELECT eventloom.stream_version(%s)", cart)
    in_cart = Item.objects.filter(cart=cart, sku=sku).exists()
    if select("SELECT count(*) FROM eventloom.read_append(%s::text)", command_id):
        return HttpResponse("repeated")
    if in_cart:
        return HttpResponse("refused", status=409)
    Item.objects.create(tenant=tenant, command_id=command_id, cart=cart, sku=sku)
    select("SELECT eventloom.append_on_commit(%s, %s, %s::text, %s)",
           cart, version, command_id, json.dumps({"type": "ItemAdded", "data": {"sku": sku}}))
    return HttpResponse("added")


urlpatterns = [path("carts/<cart>/items", add_item)]

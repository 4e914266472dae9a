"""One transaction for each request, in its tenant's scope."""

import functools
import json
import logging
from typing import Any, Callable

from django.db import DatabaseError, connection, transaction
from django.http import HttpRequest, HttpResponse

ATTEMPTS = 5
RETRIED = {"LM001", "23505"}    # another command came first, or another attempt at this one

View = Callable[..., HttpResponse]


def select(sql: str, *arguments: str | int) -> Any:
    """The query's first value."""
    with connection.cursor() as cursor:
        cursor.execute(sql, arguments)
        return cursor.fetchone()[0]


def authenticate(request: HttpRequest) -> tuple[str, str]:
    """The tenant and the user. Replace this: any client can send these headers."""
    return request.headers["X-Tenant"], request.headers["X-User"]


def in_tenant(view: View) -> View:
    @transaction.non_atomic_requests
    @functools.wraps(view)
    def wrapper(request: HttpRequest, **arguments: str) -> HttpResponse:
        tenant, user = authenticate(request)
        for _ in range(ATTEMPTS):
            try:
                with transaction.atomic(durable=True):    # leaving this block is the COMMIT
                    select("SELECT eventloom.set_tenant(%s), eventloom.set_metadata(%s)",
                           tenant, json.dumps({"user": user}))
                    return view(request, tenant, **arguments)
            except DatabaseError as error:
                diagnostics = getattr(error.__cause__, "diag", None)
                if diagnostics is None or diagnostics.sqlstate not in RETRIED:
                    raise
                logging.warning("conflict %s", diagnostics.sqlstate)
        return HttpResponse("busy", status=503)
    return wrapper

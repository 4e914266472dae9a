"""eventloom from SQLAlchemy. docs/frameworks.md describes it. Connects as PGHOST etc. say."""

import json
import logging
import sys
from typing import Callable

from sqlalchemy import (Column, FetchedValue, ForeignKeyConstraint, Text, cast, create_engine,
                        func, select)
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, declarative_base

ATTEMPTS = 5
RETRIED = {"LM001", "23505"}    # another command came first, or another attempt at this one

engine = create_engine("postgresql+psycopg2://", future=True)
eventloom = func.eventloom
Base = declarative_base()


class Product(Base):    # type: ignore[misc, valid-type]
    """Protected and captured."""

    __tablename__ = "products"
    tenant = Column(Text, primary_key=True, server_default=FetchedValue())    # the scope
    sku = Column(Text, primary_key=True)
    title = Column(Text, nullable=False)


class Item(Base):    # type: ignore[misc, valid-type]
    """Protected."""

    __tablename__ = "items"
    __table_args__ = (ForeignKeyConstraint(["tenant", "sku"], [Product.tenant, Product.sku]),)
    tenant = Column(Text, primary_key=True, server_default=FetchedValue())
    command_id = Column(Text, primary_key=True)
    cart = Column(Text, nullable=False)
    sku = Column(Text, nullable=False)


def in_tenant(tenant: str, user: str, work: Callable[[Session], str]) -> str:
    for _ in range(ATTEMPTS):
        try:
            with Session(engine) as session, session.begin():    # leaving this block is the COMMIT
                session.execute(select(eventloom.set_tenant(tenant),
                                       eventloom.set_metadata(json.dumps({"user": user}))))
                return work(session)
        except DBAPIError as error:
            if error.orig.diag.sqlstate not in RETRIED:
                raise
            logging.warning("conflict %s", error.orig.diag.sqlstate)
    return "busy"


def add_item(session: Session, cart: str, command_id: str, sku: str) -> str:
    append_id = cast(command_id, Text)
    version = session.scalar(select(eventloom.stream_version(cart)))
    in_cart = session.scalar(select(Item).filter_by(cart=cart, sku=sku))
    if session.scalar(select(func.count()).select_from(eventloom.read_append(append_id))):
        return "repeated"
    if in_cart:
        return "refused"
    session.add(Item(command_id=command_id, cart=cart, sku=sku))
    session.flush()
    event = json.dumps({"type": "ItemAdded", "data": {"sku": sku}})
    session.execute(select(eventloom.append_on_commit(cart, version, append_id, event)))
    return "added"


if __name__ == "__main__":
    tenant, user, *command = sys.argv[1:]
    print(in_tenant(tenant, user, lambda session: add_item(session, *command)))

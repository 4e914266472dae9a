#!/usr/bin/python3
"""outbox.py URL: posts the events of the group "webhooks" there. Connects as PGHOST etc. say."""

import http.client
import json
import sys
import urllib.request

import psycopg
from psycopg.rows import namedtuple_row

TIMEOUT_SECONDS = 5

# The lease outlasts a claim in which every delivery times out.
CLAIM = """SELECT * FROM eventloom.claim_events('webhooks', 1,
               max_count => 10, lease => '60 s', wait => '5 s')"""
NACK = """SELECT eventloom.nack_event('webhooks', 1, %s, %s, %s,
              tenant => eventloom.set_tenant(%s))"""
ACK = "SELECT eventloom.ack_events('webhooks', 1, %s, tenant => eventloom.set_tenant(%s))"


def deliver(url, event):
    body = {name: getattr(event, name)
            for name in ("tenant", "stream", "stream_version", "type", "data")}
    request = urllib.request.Request(url, json.dumps(body).encode(), {
        "Content-Type": "application/json", "Idempotency-Key": str(event.event_id)})
    urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS).close()


def work(conn, url, events):
    """The events of one claim have the same tenant and token."""
    tenant, token = events[0].tenant, events[0].token
    failed_streams = set()
    for event in events:
        if event.stream in failed_streams:    # it was given back with the one that failed
            continue
        try:
            deliver(url, event)
        except (OSError, http.client.HTTPException) as error:
            failed_streams.add(event.stream)
            conn.execute(NACK, [token, event.tenant_offset, str(error), tenant])
    conn.execute(ACK, [token, tenant])


def main(url):
    # In autocommit, a claim is committed before its work begins.
    with psycopg.connect(autocommit=True, prepare_threshold=None,
                         row_factory=namedtuple_row) as conn:
        while True:
            try:
                if events := conn.execute(CLAIM).fetchall():
                    work(conn, url, events)
            except psycopg.Error as error:
                if error.sqlstate != "LM008":
                    raise
                print("the claim has ended; its events will come again", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])

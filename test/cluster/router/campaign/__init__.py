"""The router's campaign: tenants move under load, while servers die and the router forgets.

The seed decides what the clients and the administrator do. Their timing differs from run to run.

    store.sql, steps.py   what is added to the crossing campaign's application, and its steps
    deployment.py         the three servers, their databases and their outages
    link.py               a connection that comes back after its server has
    clients.py            the clients, and what each was told
    load.py               the threads that drive them
    moves.py              a move, one step at a time
    checks.py             what must hold; a new check needs a corruption in test_can_fail.py
    campaign.py           all of these together
"""

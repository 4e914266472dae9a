"""The reference model of test_model.py, and the calls that are compared with it.

    reference.py      a tenant's log
    definitions.py    rules and upcasters
    machine.py        the connection beside the model
    values.py         the arguments
    writes.py, reads.py, removals.py, archive.py, types.py, timers.py, transfers.py,
    transactions.py   the calls, by feature; for a new one, add a class to Store in test_model.py
"""

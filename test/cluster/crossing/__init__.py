"""The crossing campaign: random sequences of every public routine, where the features meet.

One thread drives all connections, and a statement that would wait times out instead, so a seed
always gives the same sequence.

    store.sql, store.py   the application: its roles, tables, handlers and the bystander's data
    work.sql              its consumer group, timers and projections with options
    changes.sql           its rules and upcasters
    past.sql              its allowance for removed events
    steps/                what can happen; to add a step, write a function under @step
    turn.py               what a step is given, and which errors it may get
    sessions.py           connections and the transcript
    transactions.py       the transactions that are open, and who may wait for them
    tenants.py            the tenants that the steps work on
    invariants.py         what must hold for every tenant; to add one, add a query, and a
                          corruption that breaks it to test_can_fail.py
    work_invariants.py    the same for work.sql
    change_invariants.py  the same for rules and redactions
    past_invariants.py    the same for the archive and removals
    bystander.py          the tenant that no step names
    closing.py            the checks at the end of a round
    campaign.py           the loop
    test_crashes.py       the same loop, with the server being killed during maintenance
    test_kills.py         the same application in threads, with workers and consumers being ended
"""

"""The benchmark: eventloom against Message DB, Emmett and a plain INSERT, as ratios in one run.

A scenario is a module in scenarios/ with a docstring and a function `run`:

    def run(bench: Bench) -> Iterator[Figure]:
        runs = compare_appends(bench, [Eventloom, Floor], Appends(tenants=100))
        yield Figure("100 tenants", "appends/s", rates(runs), [at_least(0.85, FLOOR)])

session.py has the server and the options, stores.py the contenders, workloads.py the load on them,
and pgbench.py runs any other script.
"""

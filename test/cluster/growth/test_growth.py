"""No public routine or view costs more in a larger store than its job needs."""

import re

import pytest

from harness import Variant, release
from harness.marks import runs_once

from . import cases, store
from .cost import excesses, measure, quiet_server

pytestmark = pytest.mark.slow

PUBLIC = """
    SELECT proname FROM pg_proc WHERE pronamespace = 'eventloom'::regnamespace AND proname !~ '^_'
    UNION
    SELECT viewname FROM pg_views WHERE schemaname = 'eventloom' AND viewname !~ '^_'"""


def measure_all(server, size, chosen, needs_new_session=lambda case: True):
    db = store.build(server, size)
    shared, costs = store.connect(db), {}
    for case in chosen:
        if needs_new_session(case):
            with store.connect(db) as conn:
                costs[case] = measure(conn, case)
        else:
            costs[case] = measure(shared, case)._replace(memory=0)
    db.drop()
    return costs


def faults(dimension, small, large):
    """The cases that grew too much. Not in memory under a sanitizer, which reuses it late."""
    ignored = set() if Variant.from_environment() == Variant() else {"memory"}
    grown = {case: set(excesses(case, dimension, small[case], large[case])) - ignored
             for case in large}
    return {case: f"{sorted(names)} of {case.statement}: {small[case]}, then {large[case]}"
            for case, names in grown.items() if names}


def is_too_dear(db, case, others):
    with store.connect(db) as conn:
        own, *theirs = (measure(conn, each).buffers for each in [case, *others])
    return own > 2 * sum(theirs)


@pytest.fixture(scope="module")
def quiet():
    with quiet_server() as server:
        yield server
        assert server.take_faults() == []


@pytest.fixture(scope="module")
def size(soak):
    return store.LONG if soak else store.SHORT


def test_every_public_routine_and_view_has_a_case(quiet):
    used = {word for case in cases.CASES
            for word in re.findall(r"\w+(?=\()|(?<=FROM )\w+", case.statement)}
    assert {name for (name,) in quiet.create_database().execute(PUBLIC)} - used == set()
    assert {word for case in cases.CASES
            for word in f"{case.linear} {case.holds}".split()} <= set(store.DIMENSIONS)


@pytest.mark.parametrize("dimension", store.DIMENSIONS)
def test_ten_times_the(dimension, quiet, size, soak, report):
    """The short form spares the new session, and so the memory, of cases that do no more work.
    It does so at both sizes, because an older session has gone over to generic plans.
    """
    small, large = (measure_all(quiet, each, cases.CASES,
                                lambda case: soak or dimension in case.linear)
                    for each in (size, size.times_ten(dimension)))
    report(f"{len(large)} cases at {getattr(size, dimension)} and ten times that")
    if found := faults(dimension, small, large):
        pytest.fail("\n".join(found.values()), False)


def test_a_common_tag_does_not_make_a_query_dear(quiet, size):
    db = store.build(quiet, size)
    assert [case for case, others in cases.COMPARISONS if is_too_dear(db, case, others)] == []


@runs_once
@pytest.mark.skipif(not release.is_available(), reason=release.MISSING)
def test_the_check_finds_the_faults_of_the_release():
    known = {"tenants": cases.STATUS_OF_ONE, "tables": cases.DELETION, "rolled_back": cases.APPEND}
    with quiet_server(release.install_release()) as server:
        small = measure_all(server, store.SHORT, [*known.values(), cases.COMMON_TAG])
        for dimension, case in known.items():
            large = measure_all(server, store.SHORT.times_ten(dimension), [case, cases.COMMON_TAG])
            assert list(faults(dimension, small, large)) == [case], (dimension, small, large)
        assert is_too_dear(store.build(server, store.SHORT), *cases.COMPARISONS[0])

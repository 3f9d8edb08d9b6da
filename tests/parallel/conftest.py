"""A test with a parameter `ranks` runs on that many gloo ranks at once, on the CPU."""

import inspect

import pytest

from tests.parallel.ranks import Ranks


@pytest.fixture(scope="session")
def four_ranks():
    """Gives the running ranks, and starts new ones after a failure."""
    started = []

    def running():
        if not started or started[-1].is_closed:
            started.append(Ranks(4))
        return started[-1]

    yield running
    for each in started:
        each.close()


@pytest.fixture(autouse=True)
def ranks_at_hand(four_ranks):
    pass


def pytest_pyfunc_call(pyfuncitem):
    names, given = inspect.signature(pyfuncitem.obj).parameters, pyfuncitem.funcargs
    if "ranks" not in names:
        return None
    given["four_ranks"]().run(given["ranks"], pyfuncitem.obj, **{name: given[name] for name in names})
    return True

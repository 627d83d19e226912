from contextlib import ExitStack
from functools import partial

import pytest

from tests.tiers.rig import Rig
from tests.tiers.server import Certificates, Server


@pytest.fixture
def start_server():
    with ExitStack() as stack:
        yield partial(Server.within, stack)


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(params=["directory", "server"])
def store(request, tmp_path):
    return tmp_path if request.param == "directory" else request.getfixturevalue("server").url


@pytest.fixture(params=["host", "directory", "server"])
def tier(request, tmp_path):
    """The options for one tier of each kind."""
    if request.param == "host":
        return {"host_blocks": 64}
    return {"store": tmp_path if request.param == "directory" else request.getfixturevalue("server").url}


@pytest.fixture
def rig():
    """Makes rigs, and checks at the end that none leaks a block."""
    made = []

    def make(*arguments, **options):
        made.append(Rig(*arguments, **options))
        return made[-1]

    yield make
    for each in made:
        each.tiers.close()
        assert each.manager.stats().held_blocks == 0

import tempfile

import pytest

from tests.tiers.rig import Rig
from tests.tiers.server import Server


@pytest.fixture
def server():
    with tempfile.TemporaryDirectory() as directory:  # `tmp_path` can be too long for a socket's name.
        started = Server(directory)
        yield started
        started.stop()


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

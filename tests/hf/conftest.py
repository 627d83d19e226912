import pytest

from tests.hf.helpers import byte_tokenizer, tiny


@pytest.fixture
def model():
    return tiny()


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer()

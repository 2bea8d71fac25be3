import pytest

from tests.cases.graphs import Classifier, forced, randomised


@pytest.fixture
def model():
    return randomised(Classifier())


@pytest.fixture
def fast(model):
    return forced(model)

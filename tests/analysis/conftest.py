import pytest
from helpers.populations import populations as make_populations


@pytest.fixture(scope="module")
def populations():
    return make_populations()

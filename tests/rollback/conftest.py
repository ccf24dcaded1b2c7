import pytest

import mlxkernels as mk


@pytest.fixture
def patch():
    with mk.patch() as patch:
        yield patch

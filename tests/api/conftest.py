import pytest

import cerco


@pytest.fixture
def box(here, backend):
    with cerco.Sandbox(backend=backend) as box:
        yield box

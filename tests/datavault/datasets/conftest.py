import pytest

from tests.support.samples import new_studio


@pytest.fixture
def studio(tmp_path):
    with new_studio(tmp_path) as studio:
        yield studio

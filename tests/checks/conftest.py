import pytest

from tests.checks.models import copy


@pytest.fixture
def folder(small_folder, tmp_path):
    return copy(small_folder, tmp_path / "tuned")

import os
from unittest import mock

import pytest

from tests.fuzz.harness import SEEDS, fuzz


@pytest.mark.parametrize("name", SEEDS)
def test_only_our_own_errors_come_out(tmp_path, name):
    with mock.patch.dict(os.environ):  # configs leave their secrets there
        fuzz(tmp_path / name, executions=60)

import sys
from pathlib import Path

import pytest

from tests.jobs.ray.running import PROMPTS


@pytest.fixture
def prompts(folder):
    if sys.platform != "linux":
        pytest.skip("uses Linux's signals and /proc")
    Path("p.txt").write_text("\n".join(PROMPTS))

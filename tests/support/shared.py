"""Reference values and data sets that are not part of the repository."""

import os
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared"


def need(present, what):
    """Skips a test that lacks something, except in CI, where nothing may be lacking."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def example(monkeypatch):
    """Imports a file of examples/, which finds its neighbours as it does when it is run."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module

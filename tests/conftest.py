import multiprocessing

import pytest
import torch
import warm


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def preload_worker_imports(monkeypatch, request):
    """A spawned worker spends seconds on imports. Tests that run a script as a program still spawn real ones."""
    get_context = multiprocessing.get_context
    if not request.node.get_closest_marker("spawned"):
        get_warm_context = lambda method=None: warm.CONTEXT if method == "spawn" else get_context(method)
        monkeypatch.setattr(multiprocessing, "get_context", get_warm_context)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")

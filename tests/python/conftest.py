import os
import warnings

import pytest
import torch

os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    TOKENIZERS_PARALLELISM="false",
    GLOO_SOCKET_IFNAME="lo",
)

import kiln


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the long suites whole, instead of a slice of each")


@pytest.fixture
def full(request):
    return request.config.getoption("--full")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def unexpected_warnings_fail():
    """Falling back gives eager's results too, so a test that does not expect it must not pass by it."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", kiln.FallbackWarning)
        warnings.simplefilter("error", kiln.SaveWarning)
        yield


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield

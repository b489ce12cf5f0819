"""An emulated host for each test, and the models and CPU servers that tests share."""

import functools
import platform

import pytest

from emulation import MODELS, Comparison, Host, settings
from support.process import Services


@pytest.fixture(scope="session", autouse=True)
def standin():
    if platform.machine() != "x86_64":
        pytest.skip("the stand-in's fibers are written for x86-64")
    settings()


@pytest.fixture
def host(tmp_path_factory):
    with Services() as services:
        emulated = Host(services, tmp_path_factory.mktemp("host"))
        yield emulated
        assert emulated.take_faults() == ""


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return {name: model.write(tmp_path_factory.mktemp(name)) for name, model in MODELS.items()}


@pytest.fixture(scope="session")
def model(models):
    return models["head-64"]


@pytest.fixture(scope="session")
def against_cpu(models):
    with Services() as services:

        @functools.cache
        def start(name="head-64", dtype="float16"):
            return Comparison(services.serve(models[name], "--dtype", dtype, "--threads", 1).ready(), dtype)

        yield start

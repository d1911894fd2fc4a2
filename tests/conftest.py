import os

import pytest
from hypothesis import settings

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    VLLM_NO_USAGE_STATS="1",
    RAY_USAGE_STATS_ENABLED="0",
    CO_API_URL="http://127.0.0.1:9",  # No test may reach the real API.
)
os.environ.pop("RAY_ADDRESS", None)  # The tests start their own Ray instances, and must never join a real cluster.

from metaphor.data.card import find_cards
from metaphor.data.instances import load_dataset
from metaphor.errors import UserError
from metaphor.execution.ray_data.embedded import build_private_environment, create_private_directory
from metaphor.models import hub
from tests.cluster.ray_clusters import initialize_ray
from tests.servers import FakeCohereServer, serve_http
from tests.tiny_models import SMOLLM_MODEL_ID, save_tiny_model

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm"):
        pytest.importorskip("vllm", reason="vLLM is not installed")


@pytest.fixture(scope="session")
def smollm_path():
    """The directory of SmolLM2-135M-Instruct, which is downloaded once."""
    return hub.fetch_files(SMOLLM_MODEL_ID, False, hub.resolve_commit(SMOLLM_MODEL_ID, None), weights=True)


@pytest.fixture(scope="session")
def tiny_model_path(smollm_path, tmp_path_factory):
    """A two-layer Llama with random weights and a real tokenizer."""
    return save_tiny_model("llama", tmp_path_factory.mktemp("tiny"), smollm_path)


@pytest.fixture(scope="session")
def paper_datasets():
    """The variants of each of the paper's datasets, by dataset name."""
    try:
        return {card.name: load_dataset(card).variants for card in find_cards(["paper"])}
    except UserError as error:
        if os.environ.get("METAPHOR_DATA_MIRROR"):
            raise
        pytest.skip(f"the paper's data is unavailable: {error}")


@pytest.fixture(scope="module")
def shared_ray():
    """One Ray instance for a module. A wider scope would make every later test run on Ray."""
    options = {"num_cpus": 2, "num_gpus": 0, "include_dashboard": False, "object_store_memory": 500_000_000}
    with (
        create_private_directory() as ray_directory,
        initialize_ray(build_private_environment(ray_directory), address="local", **options),
    ):
        yield


@pytest.fixture(scope="module", params=["local", "ray"])
def executor(request):
    """Run the test once on each executor."""
    if request.param == "ray":
        request.getfixturevalue("shared_ray")
    return request.param


@pytest.fixture(scope="session")
def cohere_server():
    """One server for the session, because its base URL is part of every request id."""
    with serve_http(api := FakeCohereServer()) as base_url:
        yield api, base_url


@pytest.fixture
def cohere(cohere_server, monkeypatch, tmp_path):
    """A fake Cohere API on loopback, with a valid key and an empty cache."""
    api, base_url = cohere_server
    api.reset()
    monkeypatch.setenv("CO_API_URL", base_url)
    monkeypatch.setenv("CO_API_KEY", api.KEY)
    monkeypatch.setenv("METAPHOR_CACHE", str(tmp_path / "cache"))
    return api

import polars as pl
import pytest

from metaphor.engines.protocol import GenerationRequest
from metaphor.execution.batching import batch_by_tokens, should_compile
from metaphor.execution.nodes import NodeGroup
from metaphor.execution.placement import Placement
from tests.tiny_models import make_local_model

CPU, GPU = Placement(NodeGroup(1, 16, cpu_count=2), 1, 1), Placement(NodeGroup(1, 80, gpu_count=1), 1, 1)


def build_batches(request_count, output_tokens, model, placement):
    requests = pl.DataFrame(
        {"text": [f"{row} is a pair of sentences, of about the usual length." for row in range(request_count)]}
    )
    requests = requests.with_columns(prompt=pl.lit("p"), expected_tokens=output_tokens)
    return batch_by_tokens(requests, model, {"p": GenerationRequest("", "")}, placement, True)


@pytest.mark.parametrize(
    ("parameter_count", "output_tokens", "min_size", "max_size"),
    [(360e6, 5, 64, 64), (360e6, 256, 200, 256), (3e9, 2048, 8, 8)],
)
def test_cpu_batch_size_depends_on_output_length_and_model_size(parameter_count, output_tokens, min_size, max_size):
    sizes = [
        batch.height
        for batch in build_batches(512, output_tokens, make_local_model(parameter_count, engine="transformers"), CPU)
    ]
    assert min_size <= min(sizes[:-1]) <= max(sizes) <= max_size


@pytest.mark.parametrize(
    ("parameter_count", "request_count", "output_tokens", "expected"),
    [(8e9, 43_150, 5, False), (8e9, 100, 256, False), (8e9, 431_500, 5, True), (8e9, 2000, 2048, True)],
)
def test_only_large_workloads_are_compiled(parameter_count, request_count, output_tokens, expected):
    model = make_local_model(parameter_count)
    assert should_compile(build_batches(request_count, output_tokens, model, GPU), model, GPU) == expected

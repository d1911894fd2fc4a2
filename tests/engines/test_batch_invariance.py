import pytest

from metaphor.engines.protocol import ScoringRequest
from metaphor.runtime import hardware
from tests.tiny_models import build_sample_requests, open_test_engine, save_tiny_model


@pytest.mark.skipif(not hardware.has_cpu_avx2(), reason="invariance relies on oneDNN's packed matrix products")
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "gpt2"])
def test_response_is_bitwise_independent_of_batch(model_type, smollm_path, tmp_path):
    engine = open_test_engine(save_tiny_model(model_type, tmp_path, smollm_path))
    requests = build_sample_requests(2)
    requests += [
        ScoringRequest(request.instruction, request.text, 0, request.first_words, True) for request in requests
    ]
    expected = engine.process_requests(requests)
    for batch_size in (1, 7):
        batches = (requests[start : start + batch_size] for start in range(0, len(requests), batch_size))
        assert [response for batch in batches for response in engine.process_requests(batch)] == expected

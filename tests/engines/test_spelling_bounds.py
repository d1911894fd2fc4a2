import math
import random

from hypothesis import given
from hypothesis import strategies as st

from metaphor.engines.local.backend import Completion
from metaphor.engines.local.scoring import compute_exclusive_logprobs, score_stepwise
from metaphor.models.tokenizer import TokenizedScoringRequest

SPELLINGS = st.lists(
    st.lists(st.integers(0, 3), min_size=1, max_size=3).map(tuple), min_size=2, max_size=8, unique=True
)


def compute_label_logprobs(groups, tolerance, get_logprobs):
    """Return each label's log probability, and the number of steps that were computed."""
    steps = []

    def generate_tokens(requests):
        steps.extend(requests)
        distributions = (get_logprobs(request.token_ids) for request in requests)
        return [
            Completion([0], [logprobs[token] for token in request.logprob_token_ids])
            for request, logprobs in zip(requests, distributions, strict=True)
        ]

    [scores] = score_stepwise(generate_tokens, [TokenizedScoringRequest("", [9], None, groups)], tolerance)
    scored_groups = [[sequence for sequence in group if sequence in scores] for group in groups]
    return compute_exclusive_logprobs(scored_groups, scores), len(steps)


@given(SPELLINGS, st.integers(0, 100), st.sampled_from([2**-2, 2**-8, 2**-24]))
def test_omitted_spellings_change_probability_by_at_most_tolerance(spellings, seed, tolerance):
    def get_logprobs(token_ids):
        generator = random.Random(f"{seed}{token_ids}")
        weights = [math.exp(generator.gauss(0, 6)) for _ in range(4)]
        return [math.log(weight / sum(weights)) for weight in weights]

    groups = tuple(spellings[::2]), tuple(spellings[1::2])
    exact, _ = compute_label_logprobs(groups, 0, get_logprobs)
    pruned, _ = compute_label_logprobs(groups, tolerance, get_logprobs)
    for exact_logprob, pruned_logprob in zip(exact, pruned, strict=True):
        assert -1e-12 <= exact_logprob - pruned_logprob <= math.log1p(tolerance)


def test_negligible_spelling_is_not_computed():
    groups = ((0,), (3, 0, 0)), ((1, 0), (2, 0, 0))
    logprobs = [-0.7, -0.7, -4.0, -20.0]
    step_counts = [compute_label_logprobs(groups, tolerance, lambda _: logprobs)[1] for tolerance in (0, 2**-8)]
    assert step_counts == [6, 4]

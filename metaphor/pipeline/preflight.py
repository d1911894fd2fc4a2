"""Send one request to each API before a long run is prepared, so that a wrong key, name or URL fails at once.

It is one of the run's own requests, because servers differ in what they authenticate. Its response is stored.
"""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from metaphor.config.sweep import Sweep
from metaphor.execution.cluster import Cluster
from metaphor.execution.deployment import Deployment
from metaphor.pipeline import inference
from metaphor.runs.plan import Plan
from metaphor.runs.run_directory import RunDirectory
from metaphor.tasks.model_tasks import group_all_tasks
from metaphor.tasks.paraphrase import add_paraphrases, find_inherited_paraphrasings

# A plan of fewer requests is prepared in well under a second, so the first request of the run is soon enough.
MIN_REQUEST_COUNT = 5_000
_SAMPLE_PAIR_COUNT = 200


def find_preflight_deployments(
    plan: Plan, sweep: Sweep, run_directory: RunDirectory, cluster: Cluster
) -> Iterator[Deployment]:
    """Yield a deployment of one pending request for each API model that has any in a sample of the pairs."""
    if not _should_send_preflight(plan):
        return
    sampled_plan = _sample_plan(plan)
    inherited = find_inherited_paraphrasings(sampled_plan, run_directory.plan)
    sampled_plan = add_paraphrases(sampled_plan, run_directory.responses, inherited).plan
    api_tasks = (tasks for tasks in group_all_tasks(sampled_plan) if not tasks.model.is_local)
    for pending in inference.find_pending_requests(api_tasks, sweep, run_directory.responses, cluster):
        if deployment := pending.deployment:
            yield replace(deployment, requests=deployment.requests.head(1))


def _should_send_preflight(plan: Plan) -> bool:
    """Return whether the plan has an API model whose first request would wait for slow work."""
    models = [*plan.manifest.models.values(), *(model for _, model in plan.manifest.get_auxiliary_models())]
    is_api = [not model.is_local for model in models]
    is_large = sum(item.size for item in plan.manifest.get_work_items()) >= MIN_REQUEST_COUNT
    return any(is_api) and (is_large or not all(is_api))


def _sample_plan(plan: Plan) -> Plan:
    """Return the plan with the lowest pair keys of each sample. Keys are hashes, so these pairs are a random subset."""
    samples = {name: keys.bottom_k(_SAMPLE_PAIR_COUNT) for name, keys in plan.samples.items()}
    is_sampled = pl.col("pair_key").is_in(pl.concat(samples.values()).implode())
    return replace(plan, instances=plan.instances.filter(is_sampled), samples=samples)

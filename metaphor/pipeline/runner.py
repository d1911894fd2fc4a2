"""Run a sweep in four steps: plan, infer, derive and report. The CLI, the Python API and Ray jobs all use it."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from metaphor.config.ray_job import is_in_ray_job
from metaphor.config.sweep import Command, Sweep
from metaphor.engines import registry
from metaphor.engines.secrets import load_secrets
from metaphor.errors import UserError
from metaphor.execution.cluster import Cluster
from metaphor.execution.downloads import prefetch_weights
from metaphor.pipeline import inference, views
from metaphor.pipeline.preflight import find_preflight_deployments
from metaphor.planning.conflicts import validate_no_concurrent_redefinitions
from metaphor.planning.planner import plan_sweep
from metaphor.planning.renames import rename_model_entries
from metaphor.runs.plan import Plan
from metaphor.runs.recorder import RunRecorder
from metaphor.runs.run_directory import RunDirectory
from metaphor.runtime.library_settings import silence_library_logs
from metaphor.runtime.signals import defer_interrupts, handle_shutdown_signals
from metaphor.tasks.model_tasks import ModelTasks, group_all_tasks, group_evaluation_tasks, group_paraphrase_tasks
from metaphor.tasks.paraphrase import ParaphraseProgress, add_paraphrases, find_inherited_paraphrasings
from metaphor.tasks.tokenizer_checks import find_lost_text, validate_label_words

if TYPE_CHECKING:
    from metaphor.reporting.writer import Report

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    failed_count: int
    report: Report | None  # None if there are no predictions, or if the command did not change them.


class Runner:
    def __init__(
        self,
        sweep: Sweep,
        command: Command = "run",
        *,
        replace: bool = False,
        open_engine: registry.EngineFactory = registry.open_engine,
    ) -> None:
        load_secrets()
        self._sweep, self._command, self._replace, self._open_engine = sweep, command, replace, open_engine
        self.run_directory = RunDirectory(sweep.out)
        self._responses = self.run_directory.responses
        self._recorder = RunRecorder(sweep, self.run_directory)

    def run(self, *, with_report: bool = True) -> RunResult:
        """Process the requests that have no stored answer. Write the views even if the run is interrupted.

        Args:
            with_report: Whether to write the report after the views.

        Returns:
            The number of failed requests, and the report.

        Raises:
            UserError: The sweep is invalid or conflicts with the run directory, or an engine cannot continue.
        """
        _validate_output_is_persistent(self._sweep.out)
        with handle_shutdown_signals(), silence_library_logs(), Cluster.from_sweep(self._sweep) as cluster:
            plan = self._build_plan(cluster)
            try:
                self._send_preflight_requests(plan, cluster)
                parse_error_count = self._run_inference(plan, cluster)
            finally:
                with defer_interrupts():
                    cluster.close()
                    derived_views = self._derive_views()
        validate_no_concurrent_redefinitions(plan, self.run_directory)
        failed_count = parse_error_count + sum(usage.failed for usage in self._recorder.usage.values())
        should_report = with_report and (self._command != "paraphrase" or self._replace)
        return RunResult(failed_count, views.write_report(self.run_directory, derived_views) if should_report else None)

    def dry_run(self) -> pl.DataFrame:
        """Return each model's pending requests, tokens and placement, without writing files or loading weights."""
        with silence_library_logs(), Cluster.from_sweep(self._sweep, planning_only=True) as cluster:
            paraphrases = self._load_paraphrases(self._build_plan(cluster))
            pending_by_model = self._find_pending_requests(group_all_tasks(paraphrases.plan), cluster)
        if paraphrases.pending_count and self._command == "run":
            log.info("The counts exclude requests on paraphrases that have not been generated yet.")
        rows = []
        for pending in pending_by_model:
            identity, deployment = pending.tasks.model.get_identity(), pending.deployment
            counts = pending.total_count, pending.pending_count
            cost = (*deployment.count_tokens(), str(deployment.placement)) if deployment else (0, 0, "nothing to run")
            rows.append((pending.tasks.name, identity["engine"], identity["dtype"], *counts, *cost))
        columns = ["model", "engine", "dtype", "requests", "left", "tokens", "after sharing", "placement"]
        return pl.DataFrame(rows, columns, orient="row")

    def _build_plan(self, cluster: Cluster) -> Plan:
        """Resolve the sweep to a plan. Raise a `UserError` if it conflicts with the run directory."""
        views.validate_output_paths(self.run_directory, [entry.name for entry in self._sweep.paraphrases])
        views.warn_of_missing_responses(self.run_directory)
        recorded = self.run_directory.plan.manifest
        self._sweep = self._sweep.adopt_recorded_names([*recorded.models, *recorded.renamed.get("model", {})])
        plan = plan_sweep(self._sweep, self._command, self.run_directory, cluster, replace=self._replace)
        variants = (variant for dataset in plan.manifest.datasets.values() for variant in dataset.values())
        self.run_directory.outputs.validate_input_paths(path for variant in variants for path in variant.files)
        self._sweep = rename_model_entries(self._sweep, plan.manifest.renamed["model"])
        if plan.manifest.paraphrasings and self._load_paraphrases(plan).pending_count:
            for tasks in group_evaluation_tasks(plan):  # Fail before any paraphrase is paid for.
                validate_label_words(tasks)
        return plan

    def _send_preflight_requests(self, plan: Plan, cluster: Cluster) -> None:
        """Raise a `UserError` if an API rejects its key or settings. Any other failed request is retried later."""
        deployments = find_preflight_deployments(plan, self._sweep, self.run_directory, cluster)
        if jobs := [inference.build_job(deployment, self._open_engine) for deployment in deployments]:
            log.info("Sending one request to each API to check its key and settings.")
            usage = self._recorder.usage
            inference.run_jobs(jobs, None, self._sweep, self._responses, usage)
            usage |= {name: model_usage.model_copy(update={"failed": 0}) for name, model_usage in usage.items()}

    def _run_inference(self, plan: Plan, cluster: Cluster) -> int:
        """Generate the paraphrases, then evaluate and judge. Return the number of responses with no paraphrase."""
        if plan.manifest.paraphrasings:
            self._run_tasks(group_paraphrase_tasks(plan), plan, cluster)
        paraphrases = self._load_paraphrases(plan)
        if parse_error_count := paraphrases.parse_errors.height:
            message = "%s responses contain no paraphrase, so their pairs are excluded: see %s/rewrites/."
            log.warning(message, parse_error_count, self.run_directory.uri)
        if self._command != "paraphrase":
            if paraphrases.pending_count:
                log.error("Evaluation and judging are skipped until all paraphrases are generated.")
            else:
                self._run_tasks(group_evaluation_tasks(paraphrases.plan), plan, cluster)
        return parse_error_count

    def _derive_views(self) -> views.Views:
        has_usage = any(usage.answered or usage.paid_calls for usage in self._recorder.usage.values())
        if not self._recorder.has_started and not has_usage:  # A preflight request precedes the first record.
            return views.Views(None, None)
        self._recorder.record_finish()
        return views.write_views(self.run_directory)

    def _load_paraphrases(self, plan: Plan) -> ParaphraseProgress:
        return add_paraphrases(plan, self._responses, find_inherited_paraphrasings(plan, self.run_directory.plan))

    def _find_pending_requests(
        self, model_tasks: Iterable[ModelTasks], cluster: Cluster
    ) -> list[inference.PendingRequests]:
        """Find the pending requests, and check the tokenizer of each model that has some or has new corrections."""
        pending_by_model = inference.find_pending_requests(model_tasks, self._sweep, self._responses, cluster)
        for pending in pending_by_model:
            model = pending.tasks.model
            if pending.pending_count:
                validate_label_words(pending.tasks)
            recorded = self.run_directory.plan.manifest.models.get(pending.tasks.name, model)
            is_newly_checked = recorded.has_unchecked_prompts != model.has_unchecked_prompts
            if pending.pending_count or is_newly_checked or recorded.corrections != model.corrections:
                self._recorder.lost_text.append(find_lost_text(pending.tasks))
        return pending_by_model

    def _run_tasks(self, model_tasks: Iterable[ModelTasks], plan: Plan, cluster: Cluster) -> None:
        pending_by_model = self._find_pending_requests(model_tasks, cluster)
        for pending in pending_by_model:
            progress = f"{pending.pending_count:,} of {pending.total_count:,} requests left"
            log.info("%s: %s; %s", pending.tasks.name, pending.tasks.model.format_summary(), progress)
        deployments = [pending.deployment for pending in pending_by_model if pending.deployment]
        ray_cluster = cluster if inference.should_use_ray(deployments, self._sweep, cluster) else None
        jobs = [inference.build_job(deployment, self._open_engine) for deployment in deployments]
        del pending_by_model, deployments  # The jobs' batches contain the same requests.
        with prefetch_weights([job.download for job in jobs]):
            if self._replace and not self._recorder.has_started:
                views.delete_results(self.run_directory)
            self._recorder.placements |= {job.name: asdict(job.placement) for job in jobs}
            self._recorder.record_start(plan)
            if jobs:
                inference.run_jobs(jobs, ray_cluster, self._sweep, self._responses, self._recorder.usage)
        usage = {job.name: self._recorder.usage[job.name] for job in jobs if job.name in self._recorder.usage}
        inference.warn_of_changed_servers(usage, self.run_directory.plan.manifest)


def _validate_output_is_persistent(out: str) -> None:
    """Raise a `UserError` if `out` is inside a Ray job's working directory, which Ray deletes."""
    path = Path(out).expanduser()
    if is_in_ray_job() and "://" not in out and (not path.is_absolute() or "runtime_resources" in path.resolve().parts):
        raise UserError(
            f"In a Ray job, {out} is in a temporary directory that Ray deletes. Set --out s3://BUCKET/NAME, "
            "gs://BUCKET/NAME, or an absolute path on a persistent disk of the head node."
        )

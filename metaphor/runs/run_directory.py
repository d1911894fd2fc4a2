"""Open a run directory, whose plan is the result of replaying its log.

Records are immutable and uniquely named, so concurrent runs need no lock.
"""

from collections.abc import Sequence
from functools import cached_property

from metaphor.errors import UserError
from metaphor.runs.migrations.outputs import get_legacy_output_patterns
from metaphor.runs.migrations.plans import load_legacy_plan
from metaphor.runs.outputs import OutputFiles
from metaphor.runs.plan import Plan
from metaphor.runs.records import Change, RecordLog
from metaphor.runs.replay import Replay
from metaphor.runs.responses import ResponseStore
from metaphor.storage.store import Store, compute_checksum


class RunDirectory:
    """Opening a directory writes nothing. An older format is migrated when the first record is added."""

    def __init__(self, uri: str) -> None:
        self.store = Store(uri)
        self.uri = self.store.uri
        self.responses = ResponseStore(self.store)
        self.outputs = OutputFiles(self.store)
        self._log = RecordLog(self.store)
        self._records: dict[str, Change] = {}
        self._legacy_plan: Plan | None = None
        if not self.refresh():
            self._open_legacy_format()

    @property
    def is_run(self) -> bool:
        """False for a new directory, and for one that contains only another tool's predictions."""
        return bool(self._records or self._legacy_plan)

    def validate_is_run(self) -> None:
        if not self.is_run:
            raise UserError(f"{self.uri} is not a run directory: no run has been recorded there.")

    @cached_property
    def plan(self) -> Plan:
        """All active work items and their instances, except the pairs of generated variants."""
        return self.replay.build_plan()

    @property
    def plan_with_dropped(self) -> Plan:
        """The plan including dropped work items, so that requesting one again selects the same pairs."""
        return self.replay.build_plan_with_dropped() or self.plan

    @cached_property
    def replay(self) -> Replay:
        replay = Replay()
        changes = [self._legacy_plan] if self._legacy_plan else [self._records[name] for name in sorted(self._records)]
        for change in changes:
            replay.apply_change(change)
        return replay

    def add_record(self, change: Change) -> None:
        """Append `change` to the log. `plan` includes it after the next `refresh`."""
        self.migrate()
        self._log.append_record(change)

    def migrate(self) -> None:
        """Store a legacy plan as the first record. Call this before replacing the files that contain it."""
        if self._legacy_plan:
            self.outputs.register_files()
            self._log.append_record(self._legacy_plan, is_migration=True)
            self.refresh()

    def refresh(self) -> bool:
        """Read the records added since the last call, by any run. Return whether there were any."""
        if new_names := [name for name in self._log.list_records() if name not in self._records]:
            self._records.update(zip(new_names, self._log.read_records(new_names), strict=True))
            self._legacy_plan = None
            for property_name in ("plan", "replay"):
                vars(self).pop(property_name, None)
        return bool(new_names)

    def compute_inputs_checksum(self, response_files: Sequence[str]) -> str:
        """Return a checksum of the names of all records and `response_files`, which determine the derived files."""
        return compute_checksum("\n".join([*sorted(self._records), *response_files]).encode())

    def _open_legacy_format(self) -> None:
        try:
            legacy_plan = load_legacy_plan(self.store)
        except UserError:
            if self.refresh():  # A concurrent run has just created the log and written its `run.json`.
                return
            raise
        if not self.refresh():
            self._legacy_plan = legacy_plan
            if legacy_plan or not self.outputs.has_ownership_records():
                self.outputs.adopt_files(get_legacy_output_patterns(self.store, legacy_plan))

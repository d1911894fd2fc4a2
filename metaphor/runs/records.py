"""The immutable records of a run directory's log, and their serialization."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import polars as pl

from metaphor.errors import UserError, format_error
from metaphor.models.definitions import RecordedModel
from metaphor.runs.manifest import FORMAT_VERSION, RECOVERY_HINT, Cell, DatasetSubset, Manifest, validate_format_version
from metaphor.runs.migrations.models import upgrade_manifest
from metaphor.runs.migrations.plans import upgrade_instances
from metaphor.runs.plan import Plan
from metaphor.schema import INSTANCES
from metaphor.storage.store import READ_ERRORS, Store, compute_checksum, get_timestamp, to_parquet, verify_checksum

_RECORD_NAME = re.compile(r"records/\d{6,}-\w+-[0-9a-f]{16}\.json")
_NO_INSTANCES = INSTANCES.to_frame()


class Drop(RecordedModel):
    """Removes the work items that match every non-empty field."""

    models: tuple[str, ...] = ()
    prompts: tuple[str, ...] = ()
    datasets: tuple[str, ...] = ()

    def is_match(self, work_item: DatasetSubset) -> bool:
        model, prompt = (work_item.model, work_item.prompt) if isinstance(work_item, Cell) else (None, None)
        filters = (model, self.models), (prompt, self.prompts), (work_item.dataset, self.datasets)
        return all(name in names for name, names in filters if names)


class Rename(RecordedModel):
    kind: str  # One of "model", "prompt", "dataset" or "variant".
    old: str
    new: str


Change = Plan | Drop | Rename


class _RecordFile(RecordedModel):
    format_version: int = FORMAT_VERSION
    follows: int = 0  # The number of preceding records, which exposes an incomplete copy.
    adds: Manifest | None = None
    instances: str | None = None  # This and `samples` are paths of tables, which records can share.
    samples: str | None = None
    drops: Drop | None = None
    renames: Rename | None = None


class RecordLog:
    """The append-only log in `records/`. File names sort in the order in which the records apply."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tables: dict[str, pl.DataFrame] = {}

    def list_records(self) -> list[str]:
        return list(filter(_RECORD_NAME.fullmatch, self._store.list_files("records")))

    def append_record(self, change: Change, *, is_migration: bool = False) -> None:
        """Append `change`, or prepend it if `is_migration`. Its sequence number orders it despite clock skew."""
        if isinstance(change, Plan):
            samples = [
                keys.to_frame("pair_key").with_columns(sample=pl.lit(name)) for name, keys in change.samples.items()
            ]
            record = _RecordFile(
                adds=change.manifest,
                instances=self._write_table(change.instances) if change.instances.height else None,
                samples=self._write_table(pl.concat(samples)) if samples else None,
            )
        else:
            record = _RecordFile(drops=change) if isinstance(change, Drop) else _RecordFile(renames=change)
        preceding_names = [] if is_migration else self.list_records()
        record = record.model_copy(update={"follows": len(preceding_names)})
        sequence_numbers = (int(name.removeprefix("records/").partition("-")[0]) for name in preceding_names)
        prefix = "000000-migrated-" if is_migration else f"{max(sequence_numbers, default=0) + 1:06}-{get_timestamp()}-"
        self._store.write_with_checksum(f"records/{prefix}", record.model_dump_json().encode(), ".json")

    def read_records(self, names: Sequence[str]) -> Iterator[Change]:
        """Yield the change in each of the files `names`, converted to the current format."""
        records = []
        for name, content in zip(names, self._store.read_many(names), strict=True):
            with self._translate_errors(name):
                fields = json.loads(verify_checksum(name, content))
                validate_format_version(fields["format_version"], self._store.uri)
                if fields.get("adds"):
                    fields["adds"] = upgrade_manifest(fields["adds"])
                records.append(_RecordFile.model_validate(fields))
        referenced_tables = {name for record in records for name in (record.instances, record.samples) if name}
        table_names = sorted(referenced_tables - self._tables.keys())
        self._validate_is_complete(max(record.follows for record in records), table_names)
        for name, content in zip(table_names, self._store.read_many(table_names), strict=True):
            with self._translate_errors(name):
                table = pl.read_parquet(verify_checksum(name, content))
                self._tables[name] = upgrade_instances(table) if "gold" in table.columns else table
        for record in records:
            yield record.drops or record.renames or self._build_plan(record)

    def _validate_is_complete(self, preceding_count: int, table_names: Sequence[str]) -> None:
        missing_tables = set(table_names) - set(self._store.list_files("records/tables"))
        if missing_tables or len(self.list_records()) <= preceding_count:
            raise UserError(f"A file is missing from {self._store.uri}/records. {RECOVERY_HINT}")

    def _build_plan(self, record: _RecordFile) -> Plan:
        samples = self._tables[record.samples].partition_by("sample") if record.samples else []
        instances = self._tables[record.instances] if record.instances else _NO_INSTANCES
        return Plan(record.adds or Manifest(), instances, {rows["sample"][0]: rows["pair_key"] for rows in samples})

    def _write_table(self, table: pl.DataFrame) -> str:
        content = to_parquet(table.schema, [table])
        name = f"records/tables/{compute_checksum(content)}.parquet"
        if name not in self._tables:  # An existing file that no record has referenced is unverified, so overwrite it.
            self._store.write_bytes(name, content)
            self._tables[name] = table
        return name

    @contextmanager
    def _translate_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except (*READ_ERRORS, KeyError, TypeError, AttributeError) as error:
            cause = format_error(error)[:200]
            raise UserError(f"{self._store.uri}/{name} is damaged ({cause}). {RECOVERY_HINT}") from error

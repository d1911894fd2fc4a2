"""Store responses in `generations/`, and select one response per request."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from metaphor.errors import ErrorCode, Failure, UserError, format_error
from metaphor.models import thinking
from metaphor.runs.migrations.responses import add_missing_columns, upgrade_responses
from metaphor.schema import GENERATIONS, LOST_TEXT
from metaphor.storage.store import READ_ERRORS, Store, get_timestamp, to_parquet, verify_checksum

log = logging.getLogger(__name__)

_NOT_RUN = Failure(ErrorCode.NOT_RUN, "not run yet")
_LOST_TEXT_FILE = re.compile(r"lost-text/\w+-[0-9a-f]{16}\.parquet")


def set_failure(rows: pl.DataFrame, condition: pl.Expr, failure: Failure) -> pl.DataFrame:
    """Set `error` and `error_code` in the rows that meet `condition`."""
    return rows.with_columns(
        error=pl.when(condition).then(pl.lit(failure.message)).otherwise("error"),
        error_code=pl.when(condition).then(pl.lit(failure.code.value)).otherwise("error_code"),
    )


@dataclass(frozen=True)
class _Snapshot:
    files: list[str]
    intact_files: list[str]
    responses: pl.DataFrame


class ResponseStore:
    """An append-only store. Its content is cached until a file is added here or `refresh` finds a new one."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._snapshot: _Snapshot | None = None
        self._lost_text: pl.DataFrame | None = None

    def add_responses(self, generations: pl.DataFrame) -> None:
        self._snapshot = None
        self._add_file("generations", generations)

    def refresh(self) -> list[str]:
        """Invalidate the cache if a concurrent run has added a file. Return the names of all response files."""
        names, self._lost_text = self._list_files(), None
        if self._snapshot and self._snapshot.files != names:
            self._snapshot = None
        return names

    def copy_from(self, *sources: ResponseStore) -> None:
        """Copy each intact file that is missing or damaged here. Its name, which orders it in time, is preserved."""
        intact_files = set(self.get_intact_files())
        self._snapshot = None
        for source in sources:
            names = sorted(set(source.get_intact_files()) - intact_files)
            for name, content, _ in source._read_intact_files(names):
                self._store.write_bytes(name, content)
                intact_files.add(name)
            self.add_lost_text(source.load_lost_text())

    def load_responses(self) -> pl.DataFrame:
        """Return one row per request: its earliest answer, or else its latest error."""
        return self._get_snapshot().responses

    def get_intact_files(self) -> list[str]:
        """Return the names of the files that `load_responses` was read from."""
        return self._get_snapshot().intact_files

    def join_responses(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Join the responses to `rows` by `request_id`. A row with no response gets `ErrorCode.NOT_RUN`."""
        matches = self.load_responses().join(rows.select("request_id"), on="request_id", how="semi")
        joined = rows.join(matches, on="request_id", how="left", maintain_order="left")
        return set_failure(joined, pl.col("in_thought").is_null(), _NOT_RUN)

    def load_lost_text(self) -> pl.DataFrame:
        """Return the texts that a model's tokenizer cannot fully encode."""
        if self._lost_text is None:
            names = filter(_LOST_TEXT_FILE.fullmatch, self._store.list_files("lost-text"))
            self._lost_text = pl.concat([LOST_TEXT.to_frame(), *map(self._read_lost_text, names)]).unique(
                ["revision", "text"]
            )
        return self._lost_text

    def add_lost_text(self, lost_text: pl.DataFrame) -> None:
        if (new_rows := lost_text.join(self.load_lost_text(), on=["revision", "text"], how="anti")).height:
            self._add_file("lost-text", new_rows)
            self._lost_text = None

    def _read_lost_text(self, name: str) -> pl.DataFrame:
        try:
            return pl.read_parquet(verify_checksum(name, self._store.read_bytes(name)))
        except READ_ERRORS as error:
            raise UserError(
                f"{self._store.uri}/{name} is damaged ({format_error(error)}). Delete it, and run each model's command "
                "again. No request is repeated."
            ) from error

    def _list_files(self) -> list[str]:
        return self._store.list_files("generations", ".parquet")

    def _add_file(self, directory: str, rows: pl.DataFrame) -> None:
        self._store.write_with_checksum(f"{directory}/{get_timestamp()}-", to_parquet(rows.schema, [rows]), ".parquet")

    def _get_snapshot(self) -> _Snapshot:
        if self._snapshot is None:
            self._snapshot = self._read_snapshot(self._list_files())
        return self._snapshot

    def _read_snapshot(self, names: list[str]) -> _Snapshot:
        # `input` is most of the bytes, so it is dropped from each file before the next is read.
        columns = (
            pl.exclude("input", "prompt_tokens"),
            pl.col("input").str.contains(thinking.TRAILING_OPENING_TAG).fill_null(False).alias("in_thought"),
            pl.col("input").is_not_null().alias("reached_model"),
        )
        tables = {name: table.select(columns) for name, _, table in self._read_intact_files(names)}
        rows = upgrade_responses(pl.concat([GENERATIONS.to_frame().select(columns), *tables.values()]))
        has_answer = pl.col("answer").is_not_null()
        answers = rows.filter(has_answer).sort("is_ambiguous", maintain_order=True)
        candidates = pl.concat([answers, rows.filter(~has_answer).reverse()])
        return _Snapshot(names, [*tables], candidates.filter(pl.col("request_id").is_first_distinct()))

    def _read_intact_files(self, names: Sequence[str]) -> Iterator[tuple[str, bytes, pl.DataFrame]]:
        """Yield each file's name, content and rows. A damaged file is skipped, but an unreachable store raises."""
        for name, content in zip(names, self._store.read_many(names), strict=True):
            try:
                table = add_missing_columns(pl.read_parquet(verify_checksum(name, content)))
            except READ_ERRORS as error:
                path = f"{self._store.uri}/{name}"
                log.warning("%s is damaged, so its responses count as missing (%s).", path, format_error(error))
            else:
                yield name, content, table

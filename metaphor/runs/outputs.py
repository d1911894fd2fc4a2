"""Track which derived files metaphor owns, so that it never replaces or deletes a user's file.

A file is registered in `records/written/` before it is first written, and a tombstone there cancels its registrations
when it is deleted. An unregistered file is foreign, unless `records/checksums/` shows that metaphor wrote the same
content under that name. That covers a mirror of the directory that is synchronized without deletions.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from metaphor.errors import UserError
from metaphor.runs.paths import get_paraphrases_path, get_rewrites_path
from metaphor.storage.store import Store, compute_checksum, format_names, get_timestamp, verify_checksum

VIEWS_PATTERN = r"run\.json|(instances|predictions|audit)\.parquet|requests/.*-[0-9a-f]{8}\.parquet"
RESULTS_PATTERN = r"(predictions|audit|(paraphrases|rewrites)/.*)\.parquet"

_OUTPUT_DIRECTORIES = ("", "requests", "paraphrases", "rewrites", "tables", "figures")


class OutputFiles:
    def __init__(self, store: Store) -> None:
        self._store = store
        # A list registers file names. A dict is a tombstone, which maps a registration to the names that it cancels.
        self._ownership_records: dict[str, list[str] | dict[str, list[str]]] = {}
        self._adopted_names: set[str] = set()

    def adopt_files(self, patterns: Collection[str]) -> None:
        """Treat the existing files that match `patterns` as owned, although they are not registered."""
        self._adopted_names = set(self.find_existing(*patterns)) if patterns else set()

    def register_files(self, names: Iterable[str] = ()) -> None:
        """Record `names` and the adopted files as owned."""
        if new_names := sorted({*names, *self._adopted_names} - self._load_registered_names()):
            self._write_ownership_record(new_names)
        self._adopted_names = set()

    def validate_no_foreign_files(self, *patterns: str) -> None:
        """Raise a `UserError` if the name of a foreign file matches one of `patterns`."""
        self._validate_ownership(self.find_existing(*patterns))

    def find_existing(self, *patterns: str) -> list[str]:
        """Return the names of the files that match one of `patterns`, whether owned or foreign."""
        return _filter_names(self._list_files(), patterns)

    def filter_owned(self, names: Iterable[str]) -> set[str]:
        """Return those of `names` that may be replaced or deleted."""
        return (candidates := set(names)) - self._find_foreign_files(candidates)

    def validate_input_paths(self, input_paths: Iterable[str]) -> None:
        """Raise a `UserError` if one of `input_paths` is an owned file, which could be overwritten."""
        for name in self._store.get_relative_paths(input_paths):
            if name in self._load_registered_names() | self._adopted_names:
                raise UserError(
                    f"{self._store.uri}/{name} is an input dataset and would be overwritten. Choose another --out."
                )

    def replace_files(self, contents: Mapping[str, bytes], *stale_patterns: str) -> None:
        """Write `contents` in order, and delete the other owned files that match one of `stale_patterns`."""
        existing_names = self._list_files()
        self._validate_ownership(name for name in existing_names if name in contents)
        self.register_files(contents)
        self._record_checksums(contents)
        for name, content in contents.items():
            self._store.write_bytes(name, content, durable=False)
        self.register_files(contents)  # A concurrent run may have deleted and unregistered one of them.
        if stale_names := self.filter_owned(set(_filter_names(existing_names, stale_patterns)) - contents.keys()):
            self._delete_files(stale_names)

    def has_ownership_records(self) -> bool:
        return bool(self._store.list_files("records/written", ".json"))

    def _delete_files(self, names: set[str]) -> None:
        self._record_checksums({name: self._store.read_optional(name) or b"" for name in names})
        tombstone = {
            record_name: sorted(canceled_names)
            for record_name, record in self._ownership_records.items()
            if isinstance(record, list) and (canceled_names := names.intersection(record))
        }
        for name in names:
            self._store.delete(name)
        self._write_ownership_record(tombstone)
        self.register_files(names.intersection(self._list_files()))  # A concurrent run has rewritten these.

    def _record_checksums(self, contents: Mapping[str, bytes]) -> None:
        if checksums := {name: compute_checksum(content) for name, content in sorted(contents.items()) if content}:
            self._store.write_with_checksum("records/checksums/", json.dumps(checksums).encode(), ".json")

    def _write_ownership_record(self, record: object) -> None:
        self._store.write_with_checksum(f"records/written/{get_timestamp()}-", json.dumps(record).encode(), ".json")

    def _list_files(self) -> list[str]:
        return [name for directory in _OUTPUT_DIRECTORIES for name in self._store.list_files(directory)]

    def _load_registered_names(self) -> set[str]:
        """Call this after `_list_files`, because a concurrent run registers a file before it writes the file."""
        records = self._ownership_records
        unread_names = [name for name in self._store.list_files("records/written", ".json") if name not in records]
        records.update(zip(unread_names, self._read_json_files(unread_names), strict=True))
        registered, canceled = set[tuple[str, str]](), set[tuple[str, str]]()
        for record_name, record in records.items():
            if isinstance(record, list):
                registered.update((record_name, name) for name in record)
            else:
                canceled.update((registration, name) for registration, names in record.items() for name in names)
        return {name for _, name in registered - canceled}

    def _read_json_files(self, names: Sequence[str]) -> Iterator[Any]:
        for name, content in zip(names, self._store.read_many(names), strict=True):
            try:
                yield json.loads(verify_checksum(name, content))
            except ValueError as error:
                raise UserError(
                    f"{self._store.uri}/{name} is damaged ({error}). Restore it from a copy, or delete it: it "
                    "contains no results, only a list of files that metaphor wrote."
                ) from error

    def _find_foreign_files(self, names: Iterable[str]) -> set[str]:
        """Return those of `names` that exist, are unregistered, and have content that metaphor never wrote."""
        if not (unregistered_names := set(names) - self._load_registered_names() - self._adopted_names):
            return set()
        checksum_records = list(self._read_json_files(self._store.list_files("records/checksums", ".json")))

        def is_foreign(name: str) -> bool:
            if not (known_checksums := {record[name] for record in checksum_records if name in record}):
                return True
            content = self._store.read_optional(name)
            return content is not None and compute_checksum(content) not in known_checksums

        # A concurrent run may have registered and rewritten a file while its content was being compared.
        return set(filter(is_foreign, unregistered_names)) - self._load_registered_names()

    def _validate_ownership(self, names: Iterable[str]) -> None:
        if foreign_names := self._find_foreign_files(names):
            raise UserError(
                f"{self._store.uri} contains files that metaphor has no record of writing, at paths that it uses: "
                f"{format_names(foreign_names)}. They are unchanged. Choose another directory, or move them. "
                "If this is a copy of a run, complete the copy of records/."
            )


def get_variant_patterns(variants: Iterable[str]) -> list[str]:
    """Return regexes for the files of the generated `variants`."""
    return [re.escape(path) for name in variants for path in (get_paraphrases_path(name), get_rewrites_path(name))]


def _filter_names(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    return [name for name in names if any(re.fullmatch(pattern, name) for pattern in patterns)]

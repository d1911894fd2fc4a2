"""The card keys that control how a file is parsed."""

from typing import Annotated

from metaphor.config.validation import ONE_OR_MORE, FrozenSettings, Text, make_choice_validator
from metaphor.data.io.file_types import FileFormat

TextList = Annotated[tuple[Text, ...], ONE_OR_MORE]


class FormatOptions(FrozenSettings):
    format: Annotated[FileFormat, make_choice_validator(FileFormat)] | None = None  # Defaults to the suffix's format.
    quoted: bool | None = None
    header: TextList | None = None  # Column names for a file without a header row.
    sheet: Text | None = None

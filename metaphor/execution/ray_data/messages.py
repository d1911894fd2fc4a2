"""The messages between the user's process and the Ray driver. A stream processes one model's batches."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa
from pydantic import SecretBytes, SecretStr

from metaphor.errors import Failure

if TYPE_CHECKING:
    from metaphor.execution.placement import Placement
    from metaphor.models.definitions import LocalModel


@dataclass(frozen=True)
class StartStream:
    """The batches follow as separate messages, so that they are never all copied at once."""

    stream_id: int
    pickled_spec: SecretBytes  # A `WorkerSpec`, which only the actors unpickle.
    placement: Placement
    secrets: dict[str, SecretStr]
    batch_count: int
    next_model: LocalModel | None  # The stream's nodes prefetch its weights.


@dataclass(frozen=True)
class StopStream:
    stream_id: int
    force: bool  # If False, each worker closes its engine first.


@dataclass(frozen=True)
class BatchCompleted:
    stream_id: int
    responses: pa.Table


@dataclass(frozen=True)
class ActivityUpdate:
    stream_id: int
    activity: str | None


@dataclass(frozen=True)
class StreamEnded:
    stream_id: int
    failure: Failure  # The error of any batch that is still pending.

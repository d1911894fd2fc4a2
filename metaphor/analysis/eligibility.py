"""Selection of a verdict's models and cells, such that a model outside the verdict has no effect on it.

The validity and the sort order of a set of models depend only on the cells of its members. The best valid set therefore
stays the best when any other model is added or removed.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

# The prompt, dataset and variant of a cell.
type CellKey = tuple[str, str, str]


class CellStatus(Enum):
    USABLE = auto()
    UNPARSED = auto()  # Many responses are unparsed, which is the model's own failure.
    INCOMPLETE = auto()  # Responses, scores or text are missing. The cell is dropped if this holds for all members.


@dataclass(frozen=True)
class Candidate:
    """A valid set of `models`: all are usable in `cells`, and all are incomplete in their other shared cells."""

    models: frozenset[str]
    cells: frozenset[CellKey]
    dropped_cells: frozenset[CellKey]


def find_candidates(
    statuses: Mapping[str, Mapping[CellKey, CellStatus]], model_sets: Iterable[frozenset[str]]
) -> Iterator[Candidate]:
    """Yield the maximal valid subsets of each of `model_sets`.

    Removing a model can only add shared cells, so two models that differ in a shared cell are never in one valid set.
    """
    pending, visited = list(model_sets), set()
    while pending:
        if (models := pending.pop()) in visited:
            continue
        visited.add(models)
        shared_cells = frozenset.intersection(*(frozenset(statuses[model]) for model in models))
        partitions = defaultdict(set)
        for model in models:
            unusable_cells = frozenset(cell for cell in shared_cells if statuses[model][cell] is not CellStatus.USABLE)
            if all(statuses[model][cell] is CellStatus.INCOMPLETE for cell in unusable_cells):
                partitions[unusable_cells].add(model)
        for unusable_cells, members in partitions.items():
            if members != models:
                pending.append(frozenset(members))
            elif shared_cells - unusable_cells:
                yield Candidate(models, shared_cells - unusable_cells, unusable_cells)

"""Tells which outputs of a model have a row for each row of a ragged field, and takes them out of their batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hpcdl.data.collate import collate, uncollate
from hpcdl.data.ragged import Ragged
from hpcdl.errors import HpcdlError

Outputs = dict[tuple, np.ndarray]
"""A model's outputs, by their paths in what it returns."""


class RaggedOutputs:
    """Undoes the collation of one model's outputs."""

    def __init__(self, card: Mapping[str, Any]) -> None:
        self._card, self._how = card, card["spec"].get("collate", "pad")
        self._followed: dict[tuple, list[str]] | None = None
        """For each output of a model without targets, the ragged fields whose rows it may have.

        A dense one has none.
        """

    def of_target(self, field: str, output: np.ndarray, arrays: Mapping[str, Any]) -> np.ndarray | Ragged:
        """A target's output, as a `Ragged` if the target is.

        It then has the lengths of the input that had them in training, or else those of its truth.
        """
        if self._card["shapes"][field][:1] != [None]:
            return output
        known = self._card.get("rows", {}).get(field, field)
        if known not in arrays:
            raise HpcdlError(
                f"data: it lacks the ragged target '{field}', and no input of the model has as many rows, so nothing "
                "tells how long each prediction is"
            )
        try:
            return uncollate(output, arrays[known].counts, self._how)
        except ValueError as error:
            raise HpcdlError(
                f"targets: '{field}' is ragged, and the model gave the shape {output.shape}. "
                f"With collate: {self._how}, {error}"
            ) from None

    def probe(self, predict: Callable[[Mapping[str, Any]], Outputs], arrays: Mapping[str, Any]) -> None:
        """Finds out which outputs of a model without targets are ragged.

        A shape may fit by chance, so it tries 3 batches.
        """
        if not (ragged := {name: each for name, each in arrays.items() if isinstance(each, Ragged)}):
            return
        count = len(next(iter(ragged.values())))
        choices = map(np.array, (range(count), [0, 0], [count - 1] * 3))
        batches = [{name: each[samples] for name, each in arrays.items()} for samples in choices]
        found, self._followed = [predict(batch) for batch in batches], {}
        for path in (path for path in found[0] if all(path in each for each in found)):
            pairs = [(each[path].shape, batch) for each, batch in zip(found, batches, strict=True)]
            fields = [name for name in ragged if all(self._fits(shape, batch[name]) for shape, batch in pairs)]
            is_dense = all(shape[0] == len(next(iter(batch.values()))) for shape, batch in pairs)
            if is_dense and self._how == "concat":
                self._followed[path] = []
            elif is_dense or fields:
                # An output is more often of nodes than of edges, which the padding may make equally long.
                self._followed[path] = [name for name in fields if not ragged[name].indexes] or fields

    def without_targets(self, outputs: Outputs, arrays: Mapping[str, Any]) -> dict[tuple, np.ndarray | Ragged]:
        if self._followed is None:
            return dict(outputs)
        return {
            path: self._following(path, outputs.get(path), fields, arrays) for path, fields in self._followed.items()
        }

    def _following(
        self, path: tuple, output: np.ndarray | None, fields: Sequence[str], arrays: Mapping[str, Any]
    ) -> np.ndarray | Ragged:
        fitting = [
            arrays[name].counts for name in fields if output is not None and self._fits(output.shape, arrays[name])
        ]
        if output is not None and not fields and len(output) == len(next(iter(arrays.values()))):
            return output
        if output is not None and fitting and all(np.array_equal(fitting[0], counts) for counts in fitting):
            return uncollate(output, fitting[0], self._how)
        raise HpcdlError(
            f"the shape of the model's '{output_name(path)}' does not tell whether it has a row for each sample, or "
            "for each row of which ragged field. Name its field under `targets` in the training"
        )

    def _fits(self, shape: tuple[int, ...], field: Ragged) -> bool:
        if self._how == "concat":
            return shape[0] == len(field.values)
        rows = {"": Ragged(np.zeros(len(field.values), bool), field.counts)}
        return shape[:2] in [collate(rows, "pad", few_lengths)[""].shape for few_lengths in (False, True)]


def output_name(path: tuple) -> str:
    """The name of an output that has no target."""
    return "_".join(["output", *map(str, path)])


def in_rows(samples: np.ndarray | Ragged, counts: np.ndarray) -> np.ndarray:
    """A field with an entry for each row of samples with these `counts`.

    A dense field is repeated. A ragged sample of another length, as one past the end of a series has, gives zeros.
    """
    if not isinstance(samples, Ragged):
        return np.repeat(samples, counts, axis=0)
    if (same := samples.counts == counts).all():
        return samples.values
    rows = np.zeros((counts.sum(), *samples.values.shape[1:]), samples.values.dtype)
    rows[np.repeat(same, counts)] = samples[np.flatnonzero(same)].values
    return rows

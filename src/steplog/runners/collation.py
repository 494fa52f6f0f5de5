"""Making a batch of a list of examples."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from steplog.runners.models import IGNORED, TARGET_KEYS, target_key
from steplog.runners.results import on_host


class Batch(NamedTuple):
    data: Any
    size: int
    #: Which positions of the first input are no padding, if `collate` had to pad it.
    mask: torch.Tensor | None
    #: By data id: each example's targets as the dataset has them, so without padding.
    references: dict[Any, Any]


def _is_numbers(item: Any) -> bool:
    if isinstance(item, list):
        return not item or isinstance(item[0], int | float) or _is_numbers(item[0])
    return isinstance(item, torch.Tensor) or (
        isinstance(item, np.ndarray) and item.dtype.kind in "biuf"
    )


def _column(items: Sequence[Any], padding: int) -> tuple[Any, torch.Tensor | None]:
    """Return the items as one tensor if they are numbers, and the mask if that took padding."""
    first = items[0]
    if isinstance(first, int | float | np.number | np.bool_):
        return default_collate(list(items)), None
    if not _is_numbers(first):
        return list(items), None
    if not isinstance(first, torch.Tensor):
        items = [torch.tensor(item) for item in items]
    try:
        return torch.stack(list(items)), None
    except RuntimeError:
        if len({item.shape[1:] for item in items}) > 1 or not all(item.ndim for item in items):
            shapes = sorted({tuple(item.shape) for item in items})
            raise ValueError(
                f"Cannot batch examples of shapes {shapes[:3]}: only the first dimension may "
                "differ. Pass a collate_fn."
            ) from None
    dtype = max(items, key=len).dtype  # An empty list has made a float tensor.
    padded = pad_sequence([item.to(dtype) for item in items], True, padding)
    lengths = torch.tensor(list(map(len, items)))
    return padded, (torch.arange(padded.shape[1]) < lengths[:, None]).long()


def collate(examples: Sequence[Any], data_ids: Sequence[Any] = ()) -> tuple[Any, Any]:
    """Stack tuples, mappings or arrays, and return them with the first input's mask or None.

    Sequences of unequal length are padded on the right: targets with -100, and the rest with 0.
    """
    first = examples[0]
    keys: Sequence[Any]
    if isinstance(first, Mapping):
        keys, targets = list(first), {*TARGET_KEYS, *data_ids}
    elif isinstance(first, tuple) or (isinstance(first, list) and not _is_flat(first)):
        keys = range(len(first))
        places = [place for place in data_ids if isinstance(place, int)] or [-1]
        targets = {place % len(first) for place in places if len(first) > 1}
    else:
        return _column(examples, 0)
    columns = {
        key: _column([each[key] for each in examples], IGNORED if key in targets else 0)
        for key in keys
    }
    inputs = [
        mask
        for key, (data, mask) in columns.items()
        if key not in targets and isinstance(data, torch.Tensor) and data.ndim > 1
    ]
    mask = columns["input_ids"][1] if "input_ids" in columns else inputs[0] if inputs else None
    if isinstance(first, Mapping):
        return {key: data for key, (data, _) in columns.items()}, mask
    return [data for data, _ in columns.values()], mask


def _is_flat(example: list[Any]) -> bool:
    """Say whether a list is one array, such as token ids, and not the fields of an example."""
    return all(isinstance(item, int | float) for item in example)


class Collator:
    """A class, since a DataLoader's workers may need to pickle it."""

    def __init__(
        self,
        function: Callable[[Any], Any] | None,
        data_ids: Sequence[Any] = (),
        scored: Sequence[Any] = (),
    ) -> None:
        """`data_ids` name the targets, and `scored` those of them that are kept as references."""
        self._function, self._data_ids, self._scored = function, data_ids, scored
        self.is_default = function is None

    def rows(self, tensors: Sequence[torch.Tensor], indices: list[int]) -> Batch:
        """Make the batch of a TensorDataset's consecutive examples, without taking them apart."""
        data = [each[indices[0] : indices[-1] + 1].clone() for each in tensors]
        keys = {data_id: target_key(data, data_id) for data_id in self._scored}
        references = {i: on_host(data[key]) for i, key in keys.items() if isinstance(key, int)}
        return Batch(data, len(indices), None, references)

    def __call__(self, examples: Sequence[Any]) -> Batch:
        if self._function is None:
            data, mask = collate(examples, self._data_ids)
        else:
            data, mask = self._function(examples), None
        references = {}
        for data_id in self._scored:
            if (key := target_key(examples[0], data_id)) is not None:
                references[data_id] = [on_host(example[key]) for example in examples]
            elif (key := target_key(data, data_id)) is not None:
                references[data_id] = on_host(data[key])
        return Batch(data, len(examples), mask, references)


def to_device(data: Any, device: torch.device | None) -> Any:
    """Return a batch with its tensors on `device`."""
    if isinstance(data, torch.Tensor):
        return data if device is None else data.to(device, non_blocking=device.type == "cuda")
    if data is None:
        return None
    if isinstance(data, Mapping):
        return {key: to_device(item, device) for key, item in data.items()}
    if isinstance(data, list | tuple):
        moved = [to_device(item, device) for item in data]
        return getattr(data, "_make", type(data))(moved)
    return data.to(device) if device is not None and hasattr(data, "to") else data

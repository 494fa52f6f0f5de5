"""Making a batch of a list of examples."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from steplog.devices import pinned
from steplog.runners.models import IGNORED, TARGET_KEYS, target_key
from steplog.runners.parts import Padding
from steplog.runners.results import on_host


class Collated(NamedTuple):
    data: Any
    size: int
    padding: Padding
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


def collate(
    examples: Sequence[Any], pad_token: int, data_ids: Sequence[Any]
) -> tuple[Any, Padding]:
    """Stack tuples, mappings, dataclasses or arrays, padding sequences on the right.

    Targets get -100, token ids `pad_token`, and the rest 0. `input_ids` get an `attention_mask`.
    """
    if dataclasses.is_dataclass(examples[0]):
        examples = list(map(_as_mapping, examples))
    first = examples[0]
    keys: Sequence[Any]
    if isinstance(first, Mapping):
        keys, targets = list(first), {*TARGET_KEYS, *data_ids}
    elif isinstance(first, tuple) or (isinstance(first, list) and not _is_flat(first)):
        keys = range(len(first))
        places = [place for place in data_ids if isinstance(place, int)] or [-1]
        targets = {place % len(first) for place in places if len(first) > 1}
    else:
        data, mask = _column(examples, pad_token)
        return data, Padding(mask)
    paddings = dict.fromkeys((0, "input_ids", "decoder_input_ids"), pad_token)
    paddings |= dict.fromkeys(targets, IGNORED)
    columns = {key: _column([e[key] for e in examples], paddings.get(key, 0)) for key in keys}
    batch = {key: data for key, (data, _) in columns.items()}
    masks = {k: mask for k, (data, mask) in columns.items() if getattr(data, "ndim", 0) > 1}
    of_inputs = next((mask for key, mask in masks.items() if key not in targets), None)
    of_targets = next((mask for key, mask in masks.items() if key in targets), None)
    if "input_ids" in masks:
        of_inputs = masks["input_ids"]
        whole = torch.ones_like(batch["input_ids"]) if of_inputs is None else of_inputs
        batch.setdefault("attention_mask", whole)
    padding = Padding(of_inputs, of_targets)
    return batch if isinstance(first, Mapping) else [*batch.values()], padding


def _as_mapping(example: Any) -> Any:
    if not dataclasses.is_dataclass(example):
        return example
    return {field.name: getattr(example, field.name) for field in dataclasses.fields(example)}


def _is_flat(example: list[Any]) -> bool:
    """Say whether a list is one array, such as token ids, and not the fields of an example."""
    return all(isinstance(item, int | float) for item in example)


@dataclasses.dataclass(frozen=True)
class Collator:
    """A class, since a DataLoader's workers may need to pickle it."""

    function: Callable[[Any], Any] | None
    pad_token: int
    #: The names of the targets, and those of them that are kept as references.
    data_ids: Sequence[Any] = ()
    scored: Sequence[Any] = ()

    def rows(self, tensors: Sequence[torch.Tensor], indices: list[int]) -> Collated:
        """Make the batch of a TensorDataset's consecutive examples, without taking them apart."""
        data = [each[indices[0] : indices[-1] + 1].clone() for each in tensors]
        keys = {data_id: target_key(data, data_id) for data_id in self.scored}
        references = {i: on_host(data[key]) for i, key in keys.items() if isinstance(key, int)}
        return Collated(data, len(indices), Padding(), references)

    def __call__(self, examples: Sequence[Any]) -> Collated:
        if self.function is None:
            data, padding = collate(examples, self.pad_token, self.data_ids)
        else:
            data, padding = self.function(examples), Padding()
        references = {}
        for data_id in self.scored:
            if (key := target_key(_as_mapping(examples[0]), data_id)) is not None:
                references[data_id] = [on_host(_as_mapping(example)[key]) for example in examples]
            elif (key := target_key(data, data_id)) is not None:
                references[data_id] = on_host(data[key])
        return Collated(data, len(examples), padding, references)


def to_device(data: Any, device: torch.device | None) -> Any:
    """Return a batch with its tensors on `device`."""
    if isinstance(data, torch.Tensor):
        if device is None:
            return data
        return pinned.upload(data, device) if device.type == "cuda" else data.to(device)
    if data is None:
        return None
    if isinstance(data, Mapping):
        return {key: to_device(item, device) for key, item in data.items()}
    if isinstance(data, list | tuple):
        moved = [to_device(item, device) for item in data]
        return getattr(data, "_make", type(data))(moved)
    return data.to(device) if device is not None and hasattr(data, "to") else data

"""One session's side of a decoding: given the rows that go on and their tokens, the next logits.

A search never sees a model. It names, for each new row, the row that it continues and the token
that it adds, so rows can be dropped (an example has ended) or repeated (beams).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from steplog.runners.models import (
    arguments,
    bare,
    first_tensor,
    is_causal_lm,
    is_encoder_decoder,
    parameters_of,
    positions,
)

#: What Hugging Face models call their key-value cache, newest name first.
_CACHE_NAMES = ("cache", "past_key_values")


class Continuation(ABC):
    """The rows of one batch, as one model has seen them so far."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @abstractmethod
    def logits(self) -> torch.Tensor:
        """Run the model, and return each row's logits for its next token."""

    @abstractmethod
    def extend(self, parents: torch.Tensor | None, tokens: torch.Tensor) -> None:
        """Make row i the old row `parents[i]` plus `tokens[i]`. None keeps the rows."""

    def idle(self) -> None:
        """Pass through the same modules as `logits`, for the sake of other ranks."""
        self.logits()


def _prompts(model: Any, batch: Any, inputs: Any, mask: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the prompts with their padding on the left, and the mask of what is no padding."""
    args, named = arguments(model, batch, inputs)
    found = [named.get("input_ids"), *args, *named.values()]
    ids = next(each for each in found if each is not None)
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.is_floating_point():
        got = f"{ids.dtype} of shape {tuple(ids.shape)}" if hasattr(ids, "shape") else type(ids)
        raise TypeError(
            f"Decoding needs a batch of token ids as prompts, got {got}. For a model of a source "
            "and the tokens so far, pass start_token."
        )
    kept = torch.ones_like(ids) if mask is None else (mask != 0).long()
    lengths = kept.sum(1)
    if not lengths.min():
        raise ValueError("Decoding got an empty prompt. Give each at least a start token.")
    order = kept.argsort(dim=1, stable=True)[:, -int(lengths.max()) :]
    return ids.gather(1, order), kept.gather(1, order)


def _rows(tensor: torch.Tensor, parents: torch.Tensor | None) -> torch.Tensor:
    return tensor if parents is None else tensor.index_select(0, parents.to(tensor.device))


def _appended(rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return torch.cat([rows, tokens.to(rows.device).unsqueeze(1)], 1)


class _PlainPrompted(Continuation):
    """`model(tokens)`, causal and without a cache. It knows no mask, so padding goes last."""

    def __init__(self, model: Any, ids: Any, mask: Any, context_length: int | None) -> None:
        super().__init__(model)
        self._ids, self._lengths, self._limit = ids, mask.sum(1), context_length

    def logits(self) -> torch.Tensor:
        lengths, width = self._lengths.clamp(max=self._limit or 2**62), self._ids.shape[1]
        offsets = torch.arange(int(lengths.max()), device=lengths.device)
        window = self._ids.gather(1, (width - lengths[:, None] + offsets).clamp(max=width - 1))
        logits = first_tensor(self._model(window), "The model")
        return logits[torch.arange(len(logits)), lengths - 1]

    def extend(self, parents: torch.Tensor | None, tokens: torch.Tensor) -> None:
        self._ids = _appended(_rows(self._ids, parents), tokens)
        self._lengths = _rows(self._lengths, parents) + 1


class _PlainSourced(Continuation):
    """`model(*inputs, tokens)`, without a cache."""

    def __init__(self, model: Any, inputs: list[torch.Tensor], start_token: int) -> None:
        super().__init__(model)
        self._inputs = inputs
        self._ids = torch.full((len(inputs[0]), 1), start_token, device=inputs[0].device)

    def logits(self) -> torch.Tensor:
        return first_tensor(self._model(*self._inputs, self._ids), "The model")[:, -1]

    def extend(self, parents: torch.Tensor | None, tokens: torch.Tensor) -> None:
        self._inputs = [_rows(each, parents) for each in self._inputs]
        self._ids = _appended(_rows(self._ids, parents), tokens)


class _Cached(Continuation):
    """A Hugging Face model. If its cache cannot be reordered, it gets all tokens in each round."""

    def __init__(self, model: Any, ids: torch.Tensor) -> None:
        super().__init__(model)
        self._ids = ids
        self._takes = parameters_of(model)[0]
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._takes), None)
        self._cache: Any = None

    @abstractmethod
    def _call(self, ids: torch.Tensor, **options: Any) -> Any: ...

    def logits(self) -> torch.Tensor:
        options: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in self._takes else {}
        if self._cache_name is not None:
            options |= {self._cache_name: self._cache, "use_cache": True}
        output = self._call(self._ids if self._cache is None else self._ids[:, -1:], **options)
        cache = getattr(output, self._cache_name or "", None)
        self._cache = cache if hasattr(cache, "reorder_cache") else None
        return first_tensor(output, "The model")[:, -1]

    def extend(self, parents: torch.Tensor | None, tokens: torch.Tensor) -> None:
        self._ids = _appended(_rows(self._ids, parents), tokens)
        if parents is not None and self._cache is not None:
            self._cache.reorder_cache(parents)


class _Causal(_Cached):
    def __init__(self, model: Any, ids: torch.Tensor, mask: torch.Tensor) -> None:
        super().__init__(model, ids)
        self._mask = mask

    def _call(self, ids: torch.Tensor, **options: Any) -> Any:
        if "position_ids" in self._takes:
            options["position_ids"] = positions(self._mask)[:, -ids.shape[1] :]
            options["attention_mask"] = self._mask
        return self._model(input_ids=ids, **options)

    def extend(self, parents: torch.Tensor | None, tokens: torch.Tensor) -> None:
        super().extend(parents, tokens)
        self._mask = functional.pad(_rows(self._mask, parents), (0, 1), value=1)

    def idle(self) -> None:
        self._model(input_ids=self._ids[:1, -1:])


class _EncoderDecoder(_Cached):
    """The first round runs the encoder too, inside the model's own forward pass."""

    def __init__(self, model: Any, named: dict[str, Any], start_token: int) -> None:
        source = next(each for each in named.values() if isinstance(each, torch.Tensor))
        super().__init__(model, torch.full((len(source), 1), start_token, device=source.device))
        self._named = named
        self._mask = named.get("attention_mask")
        self._encoded: torch.Tensor | None = None

    def _call(self, ids: torch.Tensor, **options: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        if self._encoded is None:
            output = self._model(**self._named, decoder_input_ids=ids, **options)
            self._encoded = output.encoder_last_hidden_state
            return output
        if self._mask is not None:
            options["attention_mask"] = self._mask
        encoded: Any = self._encoded
        return self._model(
            encoder_outputs=BaseModelOutput(encoded), decoder_input_ids=ids, **options
        )

    def extend(self, parents: torch.Tensor | None, tokens: torch.Tensor) -> None:
        super().extend(parents, tokens)
        if self._encoded is not None:
            self._encoded = _rows(self._encoded, parents)
        if self._mask is not None:
            self._mask = _rows(self._mask, parents)

    def idle(self) -> None:
        self._call(self._ids[:, -1:])


def setting(model: Any, name: str) -> Any:
    """Return an item of a Hugging Face model's generation config, or None."""
    return getattr(getattr(bare(model), "generation_config", None), name, None)


def begin(
    model: Any,
    batch: Any,
    inputs: Any,
    mask: torch.Tensor | None,
    start_token: int | None,
    context_length: int | None,
) -> Continuation:
    """Return the kind of continuation that suits the model."""
    if context_length is not None and (is_causal_lm(model) or is_encoder_decoder(model)):
        raise ValueError("context_length is for a plain module. Shorten the prompts instead.")
    if is_encoder_decoder(model):
        found = (start_token, *(setting(model, f"{n}_token_id") for n in ("decoder_start", "bos")))
        if (start := next((each for each in found if each is not None), None)) is None:
            raise ValueError("The model's config names no first token. Pass start_token.")
        args, named = arguments(model, batch, inputs, mask)
        source = dict(zip([bare(model).main_input_name], args, strict=False)) | named
        for name in ("labels", "use_cache", "decoder_input_ids", "decoder_attention_mask"):
            source.pop(name, None)
        return _EncoderDecoder(model, source, start)
    if is_causal_lm(model):
        ids, kept = _prompts(model, batch, inputs, mask)
        # Only a model that is told each token's position can be trusted to skip left padding.
        if "position_ids" in parameters_of(model)[0] or kept.all():
            return _Causal(model, ids, kept)
        return _PlainPrompted(model, ids, kept, None)
    if start_token is None:
        return _PlainPrompted(model, *_prompts(model, batch, inputs, mask), context_length)
    args, named = arguments(model, batch, inputs)
    if isinstance(batch, Mapping) and inputs:
        return _PlainSourced(model, [batch[key] for key in inputs], start_token)
    named.pop("attention_mask", None)
    return _PlainSourced(model, [*args, *named.values()], start_token)

"""The decoders. They take a round for each token, so an ensemble averages its probabilities."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Collection
from typing import Any

import torch

from steplog.runners.common import Postprocess, Runner, mean_probability, widened
from steplog.runners.executors import BaseRunner, NextExecute
from steplog.runners.generation import continuations
from steplog.runners.generation.searches import Beam, Greedy, Move
from steplog.runners.parts import Context, GenericModelPart, value
from steplog.runtime.arguments import positive

#: Settings by which `generate` changes a model's scores, with the values that change nothing.
_UNAPPLIED = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "repetition_penalty": 1.0,
    "suppress_tokens": None,
}


class _Decoding:
    """One session's state, and the move that it has yet to make."""

    continuation: continuations.Continuation | None = None
    move: Move | None = None
    ends: Any = None


class _Decoder(Runner):
    class Executable(BaseRunner.Executable["_Decoder"]):
        def __init__(
            self, executor: _Decoder, compute_losses: bool, summaries: bool, num_sessions: int
        ) -> None:
            super().__init__(executor, compute_losses, summaries, num_sessions)
            self._feeds = [_Decoding() for _ in range(num_sessions)]
            self._search: Greedy | Beam | None = None

        def next_to_execute(self) -> NextExecute:
            return self.executor.fetches, [{self.executor: feed} for feed in self._feeds]

        def collect_results(self, results: list[dict[str, Any]]) -> None:
            runner, scores = self.executor, results[0]["logits"]
            if self._search is None:
                ends = self._feeds[0].ends
                ends = () if ends is None else [ends] if isinstance(ends, int) else ends
                self._search = runner._new_search(len(scores), frozenset(map(int, ends)))
            if len(results) > 1 or not isinstance(self._search, Greedy):
                scores = mean_probability([widened(r["logits"]).log_softmax(-1) for r in results])
            move = self._search.advance(scores)
            for feed in self._feeds:
                feed.move = move
            if move is None:
                outputs = runner.finished(runner._outputs(self._search))
                self.set_result(outputs, [], None, None, None)

    def __init__(
        self,
        output_series: str,
        decoder: GenericModelPart | None,
        max_new_tokens: int,
        end_token: int | Collection[int] | None,
        start_token: int | None,
        context_length: int | None,
        postprocess: Postprocess,
    ) -> None:
        super().__init__(output_series, decoder, postprocess)
        who = type(self).__name__
        self._max_new_tokens = positive(who, "max_new_tokens", max_new_tokens)
        self._end_token, self._start_token = end_token, start_token
        self._context_length = (
            None if context_length is None else positive(who, "context_length", context_length)
        )

    @property
    def fetches(self) -> dict[str, Any]:
        return {"logits": self._next_logits}

    @value
    def _next_logits(self, context: Context) -> torch.Tensor | None:
        feed: _Decoding = context.feed[self]
        if feed.continuation is None:
            feed.continuation = self._begin(feed, context)
        elif feed.move is None:  # This search has ended, and another rank's goes on.
            feed.continuation.idle()
            return None
        else:
            feed.continuation.extend(*feed.move)
        return feed.continuation.logits()

    def _begin(self, feed: _Decoding, context: Context) -> continuations.Continuation:
        model, setting = context.model, continuations.setting
        if unapplied := [k for k, v in _UNAPPLIED.items() if (setting(model, k) or v) != v]:
            warnings.warn(
                f"{type(self).__name__} decodes the model's own probabilities. It does not apply "
                f"{', '.join(unapplied)} of the generation config, so generate() may differ.",
                stacklevel=1,
            )
        feed.ends = setting(model, "eos_token_id") if self._end_token is None else self._end_token
        return continuations.begin(
            model,
            context.batch,
            self.decoder.forward.inputs,
            context[self.decoder.mask],
            self._start_token,
            self._context_length,
        )

    @abstractmethod
    def _new_search(self, examples: int, ends: frozenset[int]) -> Greedy | Beam: ...

    @abstractmethod
    def _outputs(self, search: Any) -> list[Any]: ...


class GreedyRunner(_Decoder):
    """Each example's new tokens, the likeliest at each step, with the end token if it came.

    Args:
        max_new_tokens: Where a sequence is cut.
        end_token: One id or several. By default a Hugging Face model's own.
        start_token: The first token of an encoder-decoder's output. With it, a plain module is
            called as `model(*inputs, tokens)`; without, as `model(tokens)` on the prompt.
        context_length: The most tokens that a plain module takes. It gets the last ones.
    """

    def __init__(
        self,
        output_series: str = "greedy",
        decoder: GenericModelPart | None = None,
        *,
        max_new_tokens: int = 64,
        end_token: int | Collection[int] | None = None,
        start_token: int | None = None,
        context_length: int | None = None,
        postprocess: Postprocess = None,
    ) -> None:
        options = max_new_tokens, end_token, start_token, context_length, postprocess
        super().__init__(output_series, decoder, *options)

    def _new_search(self, examples: int, ends: frozenset[int]) -> Greedy:
        return Greedy(examples, self._max_new_tokens, ends)

    def _outputs(self, search: Greedy) -> list[Any]:
        return search.sequences


class BeamSearchRunner(_Decoder):
    """Each example's best new tokens. It takes `GreedyRunner`'s arguments too.

    Args:
        beams: The sequences that are kept open for each example.
        n_best: Give so many `{"tokens": ..., "score": ...}` for each example, best first.
        length_penalty: A score is the log-probability over `length ** length_penalty`.
    """

    def __init__(
        self,
        output_series: str = "beam",
        decoder: GenericModelPart | None = None,
        *,
        beams: int = 4,
        n_best: int | None = None,
        length_penalty: float = 1.0,
        max_new_tokens: int = 64,
        end_token: int | Collection[int] | None = None,
        start_token: int | None = None,
        context_length: int | None = None,
        postprocess: Postprocess = None,
    ) -> None:
        options = max_new_tokens, end_token, start_token, context_length, postprocess
        super().__init__(output_series, decoder, *options)
        self._beams = positive("BeamSearchRunner", "beams", beams)
        if n_best is not None and positive("BeamSearchRunner", "n_best", n_best) > beams:
            raise ValueError(f"BeamSearchRunner: n_best={n_best} needs as many beams, got {beams}.")
        self._n_best, self._length_penalty = n_best, float(length_penalty)

    def _new_search(self, examples: int, ends: frozenset[int]) -> Beam:
        return Beam(examples, self._max_new_tokens, ends, self._beams, self._length_penalty)

    def _outputs(self, search: Beam) -> list[Any]:
        if self._n_best is None:
            return [ended[0].tokens if ended else [] for ended in search.ended]
        return [[each._asdict() for each in ended[: self._n_best]] for ended in search.ended]

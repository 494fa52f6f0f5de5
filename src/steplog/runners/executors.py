"""The base classes of runners and trainers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from steplog.runners.parts import GenericModelPart, reachable
from steplog.runners.results import ExecutionResult

E = TypeVar("E", bound="GraphExecutor")
R = TypeVar("R", bound="BaseRunner")
#: The values to fetch by name, and either one extra feed dict for each session or none.
NextExecute: TypeAlias = tuple[dict[str, Any], list[dict[Any, Any]]]


class GraphExecutor(GenericModelPart, ABC):
    """Fetches values from parts. Its nested class `Executable` does so for one batch."""

    class Executable(ABC, Generic[E]):
        """Takes rounds until it calls `set_result`."""

        def __init__(
            self, executor: E, compute_losses: bool, summaries: bool, num_sessions: int
        ) -> None:
            self._executor = executor
            self.compute_losses = compute_losses
            self.summaries = summaries
            self.num_sessions = num_sessions
            self._result: ExecutionResult | None = None

        @property
        def executor(self) -> E:
            return self._executor

        @property
        def result(self) -> ExecutionResult | None:
            """None until `set_result`."""
            return self._result

        def next_to_execute(self) -> NextExecute:
            """Return this round's fetches, and one extra feed dict for each session or `[]`."""
            return dict(self.executor.fetches), []

        @abstractmethod
        def collect_results(self, results: list[dict[str, Any]]) -> None:
            """Take the fetched values: one dict for each session."""

        def set_result(
            self,
            outputs: Any,
            losses: Sequence[Any],
            scalar_summaries: Mapping[str, Any] | None,
            histogram_summaries: Mapping[str, Any] | None,
            image_summaries: Mapping[str, Any] | None,
            weight: Any = None,
        ) -> None:
            """End this batch. `weight` is what the losses are means over, if not the outputs."""
            self._result = ExecutionResult(
                outputs, losses, scalar_summaries, histogram_summaries, image_summaries, weight
            )

    def __init__(self, dependencies: Iterable[GenericModelPart]) -> None:
        self._dependencies = set(dependencies)
        for part in self._dependencies:
            if not isinstance(part, GenericModelPart):
                raise TypeError(
                    f"{type(self).__name__} takes model parts, got {type(part).__name__}. Pass a "
                    "ModelPart() here, and the model itself to evaluate()."
                )

    @property
    def dependencies(self) -> list[str]:
        return ["_dependencies"]

    @property
    def feedables(self) -> set[GenericModelPart]:
        """All parts below this one that take input."""
        return {part for part in reachable([self]) if part.takes_input}

    @property
    def parameterizeds(self) -> set[GenericModelPart]:
        """All parts below this one that have weights."""
        return {part for part in reachable([self]) if part.has_weights}

    @property
    @abstractmethod
    def fetches(self) -> dict[str, Any]:
        """The handles of the values that it needs, by name."""

    def get_executable(
        self, compute_losses: bool, summaries: bool, num_sessions: int
    ) -> GraphExecutor.Executable[Any]:
        """Return the subclass's `Executable` for one batch."""
        executable: Callable[..., GraphExecutor.Executable[Any]] = type(self).Executable
        return executable(self, compute_losses, summaries, num_sessions)


class BaseRunner(GraphExecutor):
    """Makes the series `output_series` from a part's values, and never changes weights."""

    class Executable(GraphExecutor.Executable[R]):
        """Without `compute_losses` it fetches nothing that `loss_names` names."""

        def next_to_execute(self) -> NextExecute:
            fetches, feeds = super().next_to_execute()
            if not self.compute_losses:
                for name in self.executor.loss_names:
                    fetches.pop(name, None)
            return fetches, feeds

    def __init__(self, output_series: str, decoder: GenericModelPart) -> None:
        if not isinstance(output_series, str) or not output_series:
            raise TypeError(
                f"{type(self).__name__}: name the series first, got {output_series!r:.60}."
            )
        super().__init__([decoder])
        self.output_series = output_series
        self.decoder: Any = decoder

    @property
    def decoder_data_id(self) -> Any:
        """The key of the targets in a batch, if the decoder names one."""
        return getattr(self.decoder, "data_id", None)

    @property
    def loss_names(self) -> list[str]:
        """The names of the result's losses, in order."""
        return []

    def _counted(self, outputs: Any, references: Any, model: Any) -> tuple[Any, Any]:
        """Return what a library's score is given."""
        return outputs, references

    def derive(self, losses: dict[str, float]) -> dict[str, float]:
        """Return more figures from the whole set's losses, such as a perplexity."""
        return {}

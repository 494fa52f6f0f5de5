"""Planted faults that are found at the right step, layer and rank, and false alarms.

Each case is a real training from `trainings`, which logs its loss and gradient norm to a `Run` and
is watched. Two ranks use DDP over gloo. `--repeats` is the number of seeds, which begin at
`FIRST_SEED`. The detector's thresholds were chosen on seeds below that.

A fault is planted at a random step, in a random layer where it has one. It counts as found if the
run's first finding has the right kind, step, layer and ranks, and no later one names another layer.
Every finding in a healthy training is a false alarm, even if the curve does jump there. "Stored"
judges the series again, as `steplog check` does. These figures are counts, so they do not depend on
the machine's load.
"""

import random
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import steplog as sl
from benchmarks.processes import Figures, host_store, join_store, together
from benchmarks.table import Row

FIRST_SEED, HEALTHY_STEPS = 200, 1500


class Case(NamedTuple):
    work: str
    training: str
    fault: str = ""
    ranks: int = 1
    log_every: int = 1


FAULTS = [
    Case(f"{work}, {training}", training, fault, ranks, log_every)
    for work, fault in (
        ("a bad batch", "batch"),
        ("a learning rate 1,000 times too high", "rate"),
        ("the same in one layer", "layer_rate"),
        ("an overflow in one layer", "overflow"),
        ("a NaN in backward only", "backward"),
    )
    for training in ("classifier", "language")
    for ranks, log_every in ((1, 1), (2, 1), (2, 100))
]
HEALTHY = [
    Case("warm-up, language", "language"),
    Case("learning-rate drops", "classifier"),
    Case("the same on 2 ranks, log_every=100", "classifier", ranks=2, log_every=100),
    Case("a resume", "classifier", "resume"),
    Case("a GradScaler's skipped steps", "scaled"),
    Case("a loss near zero", "near_zero"),
    Case("a negative loss", "negative"),
    Case("batches of two", "small_batches"),
    Case("A2C", "actor_critic"),
    Case("DQN", "q_learning"),
]


class Planted:
    """A fault in one training, and what should be said of it."""

    def __init__(self, case: Case, model: Any, rank: int, seed: int) -> None:
        import torch

        choice = random.Random(f"{case} {seed}")
        self._case, self._step, self.at = case, 0, choice.randrange(110, 160)
        self._is_mine = rank == (guilty := choice.randrange(case.ranks))
        layers = {n: m for n, m in model.named_modules() if list(m.parameters(recurse=False))}
        name = choice.choice([n for n, m in layers.items() if isinstance(m, torch.nn.Linear)])
        self.layer, (first, *_, last) = layers[name], layers
        everyone = list(range(case.ranks))
        self.expected = {
            "batch": ["spike", self.at, first if case.training == "classifier" else last, [guilty]],
            # The update of one step shows in the loss of the next.
            "rate": ["spike", self.at + 1, first, everyone],
            "layer_rate": ["spike", self.at + 1, name, everyone],
            "overflow": ["nonfinite", self.at, name, [guilty]],
            "backward": ["nonfinite", self.at, name, [guilty]],
        }.get(case.fault)
        self.layer.register_forward_hook(self._spoil)

    def _is_now(self, fault: str) -> bool:
        return self._case.fault == fault and self._step == self.at and self._is_mine

    def _spoil(self, _: Any, __: Any, output: Any) -> Any:
        if self._is_now("backward"):
            output.register_hook(lambda gradient: gradient * float("nan"))
        return output * 1e30 * 1e30 if self._is_now("overflow") else output

    def batch(self, step: int, x: Any, y: Any) -> tuple[Any, Any]:
        """A bad one has inputs in the wrong unit, or targets that are no text."""
        self._step = step
        if not self._is_now("batch"):
            return x, y
        return (x * 100, y) if x.is_floating_point() else (x, y.clone().random_(32))

    def rate(self, is_its_layer: bool) -> float:
        is_hit = self._case.fault == "rate" or (self._case.fault == "layer_rate" and is_its_layer)
        return 1000.0 if is_hit and self._step >= self.at else 1.0


def train(case: Case, rank: int, seed: int, folder: str) -> Figures:
    import torch

    from benchmarks import trainings

    torch.manual_seed(seed)
    training = getattr(trainings, case.training)()
    torch.manual_seed(1000 * seed + rank)
    model, planted = training.model, Planted(case, training.model, rank, seed)
    parameters, own = list(model.parameters()), list(planted.layer.parameters())
    optimizer = training.optimizer
    optimizer.param_groups[0]["params"] = [p for p in parameters if all(p is not q for q in own)]
    optimizer.add_param_group({"params": own})
    if case.ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    scaler = torch.amp.GradScaler("cpu", growth_interval=50, enabled=training.half)
    steps, skipped, state = planted.at + 25 if planted.expected else HEALTHY_STEPS, 0, None
    for stop in (steps // 2, steps) if case.fault == "resume" else (steps,):
        run = sl.Run(folder, loggers=[], log_every=case.log_every)
        with run, sl.watch(model, optimizer, scaler=scaler):
            if state is not None:
                run.load_state_dict(state)
            for step in range(run.global_step + 1, stop + 1):
                x, y = planted.batch(step, *training.batch())
                rate = optimizer.defaults["lr"] * training.schedule(step / max(steps, 600))
                for index, group in enumerate(optimizer.param_groups):
                    group["lr"] = rate * planted.rate(index == 1)
                with torch.autocast("cpu", torch.float16, enabled=training.half):
                    loss = training.loss(model(x), y)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                norm = torch.nn.utils.clip_grad_norm_(parameters, training.clip, foreach=True)
                skipped += training.half and not norm.isfinite()
                scaler.step(optimizer)
                scaler.update()
                sl.log_dict({"loss": loss, "grad_norm": norm})
                run.step()
            state = run.state_dict()
    return {"expected": planted.expected, "steps": steps, "skipped": skipped}


def _said(events: list[Any]) -> list[list[Any]]:
    kinds = ("spike", "diverged", "nonfinite")
    return [[e.kind, e.step, e.layer, list(e.ranks), e.message] for e in events if e.kind in kinds]


def on_rank(rank: int, cases: list[list[Any]], seed: int) -> Figures:
    """Train each case, and return by its number what was found."""
    import torch.distributed as dist

    from steplog.analysis.findings import stored
    from steplog.store.format.files import open_folder
    from steplog.store.read.snapshot import StoredRun

    if (size := Case(*cases[0]).ranks) > 1:
        store = join_store() if rank else host_store()
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    figures = {}
    for number, case in enumerate(cases):
        result = train(Case(*case), rank, seed, folder := f"run-{number}")
        if rank == 0:
            result["live"] = _said(sl.open_run(folder).events())
            for file in Path(folder).glob("*/event-*"):
                file.write_text("")
            run = StoredRun(open_folder(folder), warns=False).snapshot()
            figures[str(number)] = result | {"stored": _said(stored.findings(run))}
    return figures


def results(cases: list[Case], seeds: range) -> dict[Case, list[Figures]]:
    found: dict[Case, list[Figures]] = {case: [] for case in cases}
    for seed in seeds:
        for size in (1, 2):
            some = [case for case in cases if case.ranks == size]
            figures = together(*(partial(on_rank, rank, some, seed) for rank in range(size)))
            for number, case in enumerate(some):
                found[case].append(figures[str(number)])
    return found


def is_right(result: Figures) -> bool:
    layers = {None, result["expected"][2]}
    live = result["live"]
    return bool(live) and live[0][:4] == result["expected"] and all(e[2] in layers for e in live)


def rows(options: Namespace) -> Iterator[Row]:
    seeds = range(FIRST_SEED, FIRST_SEED + options.repeats)
    by_work: dict[str, list[Figures]] = {}
    for case, its in results(FAULTS, seeds).items():
        by_work.setdefault(case.work, []).extend(its)
    for work, its in by_work.items():
        missed = [each for each in its if not is_right(each)]
        yield Row(f"{work}: not right, of {len(its)}", len(missed), at_most=0)
        for each in missed:
            yield Row(f"  expected {each['expected']}", f"{[e[:4] for e in each['live'][:2]]}")
    healthy = results(HEALTHY, seeds)
    for case, its in healthy.items():
        steps, skipped = (sum(each[key] for each in its) for key in ("steps", "skipped"))
        live, again = (sum(len(each[key]) for each in its) for key in ("live", "stored"))
        said = f"{live} live and {again} stored, in {steps:,} steps, {skipped} skipped"
        yield Row(f"false alarms: {case.work}", said)
    everything = [each for its in healthy.values() for each in its]
    steps = sum(each["steps"] for each in everything)
    for key in ("live", "stored"):
        alarms = sum(len(each[key]) for each in everything)
        yield Row(f"false alarms in 10,000 steps, {key}", 1e4 * alarms / steps, at_most=1)

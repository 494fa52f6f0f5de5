"""What `watch` adds to a training step of a 6-layer, 128-wide transformer, on one CPU thread.

A step is 16 sequences of 64 tokens, with clipping and AdamW. The ways share a process and a model,
and take turns in blocks of 10 steps, in rotating order. A block's figure is the CPU time of the
whole process, so steplog's worker and store count. Each way is compared with the plain block of
its round, which logs only the loss, and the median of those ratios is shown. glibc is told to keep
freed memory, since page faults would otherwise drown a few percent.

The hand-written way takes the same four statistics with forward hooks and `_foreach_norm`, and
stores nothing. `wandb.watch` runs offline with `log="all"`; the time of its service process is not
counted.
"""

import contextlib
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import steplog as sl
from benchmarks.processes import Figures, fresh, keep_freed_memory
from benchmarks.table import Row

DEPTH, WIDTH, BATCH, LENGTH, WORDS, STEPS = 6, 128, 16, 64, 256, 10
#: Each way's label, and its target as a ratio.
WAYS = {
    "watch 1": ("watch, every=1", 1.06),
    "watch 10": ("watch, every=10", 1.01),
    "update 1": ('watch, every=1, with "update"', None),
    "hand 1": ("hand-written hooks, each step", None),
    "wandb 1": ("wandb.watch, log_freq=1", None),
    "wandb 10": ("wandb.watch, log_freq=10", None),
}


def transformer() -> Any:
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
            self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
            self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

        def forward(self, x: Any) -> Any:
            heads = self.qkv(self.norm1(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
            mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + self.out(mixed.transpose(1, 2).flatten(2))
            return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))

    torch.manual_seed(0)
    blocks = [Block() for _ in range(DEPTH)]
    return nn.Sequential(
        nn.Embedding(WORDS, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)
    )


@contextlib.contextmanager
def _by_hand(model: Any) -> Iterator[Callable[[], Any]]:
    import torch

    def hook(module: Any, args: Any, output: Any) -> None:
        found.extend((torch.linalg.vector_norm(output.detach()), *torch.aminmax(output.detach())))

    @torch.no_grad()
    def after_backward() -> None:
        weights = list(model.parameters())
        torch.stack([*found, *torch._foreach_norm(weights + [each.grad for each in weights])])
        found.clear()

    found: list[Any] = []
    layers = [module for module in model.modules() if list(module.parameters(recurse=False))]
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(hook))
        yield after_backward


@contextlib.contextmanager
def _watching(way: str, model: Any, optimizer: Any) -> Iterator[Callable[[], Any]]:
    """Yields what to call after the backward pass."""
    tool, every = way.split()
    if tool == "hand":
        with _by_hand(model) as after_backward:
            yield after_backward
    elif tool == "wandb":
        import wandb

        wandb.watch(model, log="all", log_freq=int(every))
        yield lambda: wandb.log({})
        wandb.unwatch(model)
    elif tool == "plain":
        yield lambda: None
    else:
        stats = ["grad", "weight", "activation"] + ["update"] * (tool == "update")
        with sl.watch(model, optimizer, every=int(every), stats=stats):
            yield lambda: None


def training(ways: list[str], rounds: int) -> Figures:
    import torch

    keep_freed_memory()
    model, tokens = transformer(), torch.randint(WORDS, (BATCH, LENGTH + 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    if any("wandb" in way for way in ways):
        import wandb

        wandb.init(mode="offline")

    def steps(count: int, after_backward: Callable[[], Any]) -> float:
        start = time.process_time()
        for _ in range(count):
            logits = model(tokens[:, :-1]).flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
            loss.backward()
            after_backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            sl.log_averaged("loss", loss)
            run.step()
        run.flush()
        return (time.process_time() - start) / count

    ways, times = ["plain 0", *ways], []
    with sl.Run(loggers=[]) as run:
        for turn in range(-1, rounds):  # The first round only warms up.
            times.append({})
            for way in ways[turn % len(ways) :] + ways[: turn % len(ways)]:
                with _watching(way, model, optimizer) as after_backward:
                    times[-1][way] = steps(STEPS, after_backward)
    reader, name = sl.open_run(run.model_dir), "layers/grad_norm/6.down"
    stored = len(reader.series(name).steps) if name in reader.names() else 0
    measured = sum(
        STEPS // int(way.split()[1]) for way in ways if way.startswith(("watch", "update"))
    )
    if stored != measured * (rounds + 1):
        raise AssertionError(f"{stored} of {measured * (rounds + 1)} measured steps are stored.")
    plain = statistics.median(each["plain 0"] for each in times[1:]) * 1e3
    return {
        way: plain * statistics.median(each[way] / each["plain 0"] for each in times[1:])
        for way in ways
    }


def rows(options: Namespace) -> Iterator[Row]:
    ours = [way for way in WAYS if "wandb" not in way]
    theirs = [way for way in WAYS if "wandb" in way and find_spec("wandb")]
    for ways, rounds in ((ours, 7 * options.repeats), (theirs, 2 * options.repeats)):
        got = fresh(training, ways, min(rounds, 25))() if ways else {}
        for way in ways:
            label, target = WAYS[way]
            yield Row(label, got[way], "ms", ("without", got["plain 0"]), ratio_at_most=target)

"""`evaluate` beside a hand-written loop and beside `generate`, on one thread.

The classifiers have random weights, and get 2,048 examples in batches of 64, from a TensorDataset
or a list. The hand-written loop reads a DataLoader, and keeps the labels, the loss and the
accuracy. Decoding uses models of distilgpt2's and t5-small's shapes with random weights: 8 prompts
of 16 tokens, and 24 new tokens each. The ways take turns in one process, their results must be
equal, and the figure is the least CPU time of several rounds. glibc is told to keep freed memory,
since otherwise page faults take up to half of either way's time, at random.
"""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.processes import Figures, fresh, keep_freed_memory, medians
from benchmarks.table import Row

EXAMPLES, BATCH, NEW_TOKENS = 2048, 64, 24


def _timed(ways: dict[str, Callable[[], Any]], rounds: int) -> Figures:
    keep_freed_memory()
    least = dict.fromkeys(ways, float("inf"))
    for _ in range(rounds):
        results = []
        for name, way in ways.items():
            start = time.process_time()
            results.append(way())
            least[name] = min(least[name], time.process_time() - start)
        assert all(each == results[0] for each in results), "the ways disagree"
    return least


def classifying(kind: str, holder: str) -> Figures:
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    from steplog.runners import ClassificationRunner, LogitsRunner, TensorRunner, evaluate

    torch.manual_seed(0)
    if kind == "convolutional":
        layers = [nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()]
        layers += [nn.Conv2d(64, 128, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        inputs = torch.randn(EXAMPLES, 3, 32, 32)
    else:
        layers, inputs = [nn.Linear(64, 128), nn.ReLU()], torch.randn(EXAMPLES, 64)
    model = nn.Sequential(*layers, nn.Linear(128, 10)).eval()
    dataset = TensorDataset(inputs, torch.arange(EXAMPLES) % 10)
    if holder == "list":
        dataset = list(dataset)

    @torch.no_grad()
    def by_hand() -> Any:
        labels, loss, hits = [], 0.0, 0
        for x, y in DataLoader(dataset, BATCH):
            logits = model(x)
            labels.append(logits.argmax(1))
            loss += nn.functional.cross_entropy(logits, y, reduction="sum").item()
            hits += (labels[-1] == y).sum().item()
        return torch.cat(labels).tolist(), round(loss / EXAMPLES, 4), hits / EXAMPLES

    def with_runners(*more: Any) -> Any:
        found = evaluate(model, dataset, [ClassificationRunner(), *more], batch_size=BATCH)
        loss, accuracy = found.losses.values()
        return found.outputs["labels"].tolist(), round(loss, 4), accuracy

    more = LogitsRunner(), TensorRunner("features", str(len(layers) - 1))
    return _timed({"hand": by_hand, "one": with_runners, "three": lambda: with_runners(*more)}, 9)


def decoding(kind: str, beams: int) -> Figures:
    import torch
    import transformers

    from steplog.runners import BeamSearchRunner, GreedyRunner, evaluate

    torch.manual_seed(0)
    if kind == "distilgpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    else:
        config = transformers.T5Config(decoder_start_token_id=0)
        model = transformers.T5ForConditionalGeneration(config)
    model.eval().generation_config.eos_token_id = None
    prompts = torch.randint(2, 30_000, (8, 16))
    runner = GreedyRunner("out", max_new_tokens=NEW_TOKENS)
    if beams > 1:
        runner = BeamSearchRunner("out", beams=beams, max_new_tokens=NEW_TOKENS)

    def generate() -> Any:
        options = {"max_new_tokens": NEW_TOKENS, "num_beams": beams, "do_sample": False}
        rows = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
        return rows[:, -NEW_TOKENS:].tolist()

    ways = {"generate": generate, "ours": lambda: evaluate(model, prompts, runner).outputs["out"]}
    return _timed(ways, 3)


def rows(options: Namespace) -> Iterator[Row]:
    cases = [(k, holder) for k in ("convolutional", "two-layer") for holder in ("tensors", "list")]
    ways = {f"{kind}, from {holder}": fresh(classifying, kind, holder) for kind, holder in cases}
    for kind, got in medians(ways, options.repeats).items():
        hand, one, three = (got[way] * 1e3 for way in ("hand", "one", "three"))
        yield Row(f"{kind}, one runner", one, "ms", ("by hand", hand), ratio_at_most=1.05)
        yield Row(f"{kind}, three runners", three, "ms", ("one", one), ratio_at_most=1.15)
    ways = {
        (k, beams): fresh(decoding, k, beams)
        for k in ("distilgpt2", "t5-small")
        for beams in (1, 4)
    }
    for (kind, beams), got in medians(ways, 1).items():
        work = f"{kind}, {'greedy' if beams == 1 else f'{beams} beams'}"
        yield Row(work, got["ours"], "s", ("generate", got["generate"]), ratio_at_most=1.1)

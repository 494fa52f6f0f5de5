"""On real ranks, the stored values equal those computed by hand in one process."""

import contextlib
import math
from functools import partial

import launch
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from versions import has_version
from watched import (
    ALL,
    FORWARD_ORDER,
    Model,
    assert_equal,
    batch,
    by_hand,
    finish,
    layers_in,
    loss_of,
    sgd,
    stored_layers,
)

import steplog as sl

HAS_FSDP2 = has_version("torch", "2.6")
CASES = ["ddp", "ddp views", "ddp checkpoint", "ddp compiled"]
CASES += ["fsdp", "fsdp unsynced", "fsdp after watch"] * HAS_FSDP2
FAULTS = ["ddp", "ddp views"] + ["fsdp"] * HAS_FSDP2


class Operators(TorchDispatchMode):
    """Counts collectives, and reads of a tensor's value."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += "c10d" in str(function) or "_local_scalar_dense" in str(function)
        return function(*args, **kwargs or {})


def wrapped(model, case):
    if "checkpoint" in case:
        model.through = partial(checkpoint, use_reentrant=False)
    if "fsdp" in case:
        from torch.distributed.fsdp import fully_shard

        for module in (*model.blocks, model.twice, model):
            fully_shard(module)
        return model
    options = {"find_unused_parameters": True, "gradient_as_bucket_view": "views" in case}
    model = nn.parallel.DistributedDataParallel(model, **options)
    return torch.compile(model, backend="aot_eager") if "compiled" in case else model


def train(rank, folder, case, watched=True, fault=None):
    """Rank 0 has 4 examples and rank 1 has 8, each in two micro-batches."""
    model, early = Model(), "after watch" in case
    if fault and rank == 1:
        model.blocks[0].up.register_forward_hook(lambda _, __, out: fault(out, run.global_step + 1))
    with sl.Run(folder, loggers=[], log_every=3 if fault else 1) as run:
        handle = sl.watch(model) if early else None
        optimizer = sgd(model := wrapped(model, case))
        if watched and not early:
            handle = sl.watch(model, optimizer, stats=ALL)
        for step in (1, 2, 3):
            for index, part in enumerate(batch(step).split([4, 8])[rank].chunk(2)):
                if case == "fsdp unsynced":
                    model.set_requires_gradient_sync(index == 1)
                    model.set_reshard_after_backward(index == 1)
                is_local = case == "ddp" and index == 0
                with model.no_sync() if is_local else contextlib.nullcontext():
                    (loss_of(model, part) * 2).backward()
            finish(model, optimizer)
            run.step()
    if handle:
        handle.remove()
    return [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]


def in_last_backward(factor):
    def fault(output, step):
        if step == 3:
            output.grad_fn.register_prehook(lambda gradients: (gradients[0] * factor,))
            return output.clone()
        return None

    return fault


def all_cases(rank, folder):
    for case in CASES:
        train(rank, folder / case, case)
    for case in FAULTS:
        train(rank, folder / f"{case} nan", case, fault=in_last_backward(math.nan))
        train(rank, folder / f"{case} spike", case, fault=in_last_backward(1e4))
        train(rank, folder / f"{case} big", case, fault=lambda out, step: out * 1e3 ** (step == 2))
    same = {}
    for case in ("ddp", "fsdp")[: 1 + HAS_FSDP2]:
        counts, weights = [], []
        for watched in (False, True):
            with Operators() as seen:
                weights.append(train(rank, folder / f"{case} {watched}", case, watched))
            counts.append(seen.count)
        same[case] = counts, all(map(torch.equal, *weights))
    dist.barrier()
    return same


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    return folder, launch.model_ranks(2, all_cases, folder, timeout=280)


@pytest.mark.parametrize("case", CASES)
def test_the_values_are_those_of_the_whole_batch_in_one_process(job, case):
    found, expected = stored_layers(job[0] / case), by_hand()[0]
    if "after watch" in case:
        expected = {name: points for name, points in expected.items() if "update" not in name}
    assert_equal(found, expected)
    assert layers_in(found, "weight_norm") == FORWARD_ORDER


def test_it_adds_no_collective_and_no_read_and_leaves_the_weights_alone(job):
    for outcome in job[1]:
        for (without, with_watch), same_weights in outcome.value.values():
            assert without == with_watch > 0
            assert same_weights


@pytest.mark.parametrize("case", FAULTS)
def test_a_row_names_the_rank_behind_a_fault_that_reduction_spread_to_all(job, case):
    def point(fault, name):
        series = sl.open_run(job[0] / f"{case} {fault}").series(f"layers/{name}")
        return series.values.item(), series.high_rank.item()

    value, rank = point("nan", "grad_norm/blocks.0.up")
    assert (math.isnan(value), rank) == (True, 1)
    assert math.isfinite(point("nan", "grad_norm/blocks.0.down")[0])
    for fault, name in [
        ("spike", "grad_norm/blocks.0.up"),
        ("big", "activation_rms/blocks.0.down"),
        ("big", "activation_max/blocks.0.down"),
    ]:
        value, rank = point(fault, name)
        assert (value > 50, rank) == (True, 1)

"""How a checkpoint's weights reach the other ranks."""

import functools
import pickle

import pytest
import torch
import torch.distributed as dist
from launch import model_ranks, quiet
from torch import nn
from versions import has_version

import steplog as sl
from steplog.runners import Trainer

WIDTH = 201  # Odd, so that the shards are uneven.
OPTIMIZERS = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}


class Network(nn.Module):
    """It has tied, frozen and unused parameters, and a buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.second.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.register_buffer("scale", torch.rand(WIDTH))

    def forward(self, x):
        return self.second(self.first(x * self.scale).tanh())


def whole(state):
    if isinstance(state, dict):
        return {key: whole(item) for key, item in state.items()}
    return (state.full_tensor() if hasattr(state, "full_tensor") else state).cpu()


def fit(folder, steps, seed, shards, kind):
    from torch.distributed._composable.fsdp import fully_shard

    torch.manual_seed(seed)
    model = Network().to(sl.get_device())
    model = fully_shard(model) if shards else model
    optimizer = OPTIMIZERS[kind](model.parameters(), 0.01)
    if not seed:
        optimizer.param_groups[0]["added"] = 7
    examples = torch.linspace(0, 1, 8 * WIDTH).reshape(8, WIDTH)
    with sl.Run(folder, loggers=[], health=False) as run:
        trainer = Trainer(run, model, optimizer, lambda model, x: model(x).square().mean())
        trainer.fit(examples, steps=steps, batch_size=4)
    states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}
    return whole(states), optimizer.param_groups[0]["added"]


def resume_and_compare(rank, folder, shards, kind):
    sl.initialize_distributed_training()
    train = functools.partial(fit, shards=shards, kind=kind)
    sizes, real = [], dist.broadcast_object_list

    def measuring(objects, *arguments, **options):
        real(objects, *arguments, **options)
        sizes.append(len(pickle.dumps(objects)))

    straight = train(folder / "straight", 4, seed=0)
    train(folder / "resumed", 2, seed=0)
    dist.broadcast_object_list = measuring
    torch.testing.assert_close(train(folder / "resumed", 4, seed=1), straight, rtol=0, atol=0)
    return max(sizes)


@pytest.mark.parametrize(("shards", "kind"), [(True, "adamw"), (True, "sgd"), (False, "adamw")])
def test_a_resume_is_exact_and_broadcasts_no_weights_as_objects(tmp_path, shards, kind):
    if shards and not has_version("torch", "2.6"):
        pytest.skip("this torch shards only on GPUs")
    sizes = quiet(model_ranks(2, resume_and_compare, tmp_path, shards, kind))
    assert max(sizes) < 4 * WIDTH * WIDTH  # The bytes of one matrix.


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("shards", [True, False])
def test_a_resume_under_nccl_is_exact_and_broadcasts_no_weights_as_objects(tmp_path, shards):
    outcomes = model_ranks(2, resume_and_compare, tmp_path, shards, "adamw", init=False)
    assert max(each.value for each in outcomes) < 4 * WIDTH * WIDTH

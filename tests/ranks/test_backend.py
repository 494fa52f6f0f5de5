"""The choice of NCCL or gloo, on real ranks with stand-ins for their GPUs."""

import os
from types import SimpleNamespace

import launch
import pytest
from versions import has_version

import steplog as sl


def chosen_backend(rank, visible):
    """`visible` has a string for each rank, with a letter for each GPU that it sees."""
    import torch
    import torch.distributed as dist

    gpus, chosen, real = visible[rank], [], dist.init_process_group

    def init_process_group(backend, device_id, **options):
        chosen.append(backend)
        real("gloo", **options)

    if len(gpus) == 1:
        os.environ["LOCAL_RANK"] = "0"  # As under `torchrun --virtual-local-rank`.
    torch.cuda.is_available = lambda: bool(gpus)
    torch.cuda.device_count = lambda: len(gpus)
    torch.cuda.set_device = lambda device: None
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(uuid=gpus[device.index])
    if not has_version("torch", "2.5"):
        torch.cuda.get_device_properties = lambda device: SimpleNamespace()
        torch.cuda._raw_device_uuid_nvml = lambda: [f"GPU-{gpu}" for gpu in gpus]
    dist.is_nccl_available = lambda: True
    dist.init_process_group = init_process_group
    sl.initialize_distributed_training()
    dist.all_reduce(torch.zeros(1))
    return chosen


@pytest.mark.parametrize(
    ("visible", "backend", "reason"),
    [
        (["a", "b", "c"], "nccl", None),
        (["ab", "ab"], "nccl", None),
        (["a", "a"], "gloo", "2 ranks share GPU a"),
        (["ab", "ab", "c"], "nccl", None),
        (["ab", "ab", "ab"], "gloo", "2 ranks share GPU a"),
        (["a", ""], "gloo", "rank 1 sees no GPU"),
        (["", ""], "gloo", None),
    ],
)
def test_all_ranks_use_nccl_if_each_has_a_gpu_and_else_hear_once_why_not(visible, backend, reason):
    outcomes = launch.ranks(len(visible), chosen_backend, visible, init=False)
    assert [each.value for each in outcomes] == [[backend]] * len(visible)
    said = "".join(each.stderr for each in outcomes).splitlines()
    assert [reason in line for line in said] == ([True] if reason else [])


@pytest.mark.gpu
def test_ranks_that_see_only_their_own_gpu_use_nccl():
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    source = """
        import torch
        import steplog as sl

        sl.initialize_distributed_training()
        total = torch.ones((), device=sl.get_device())
        torch.distributed.all_reduce(total)
        assert (torch.distributed.get_backend(), total.item()) == ("nccl", 2)
    """
    result = launch.script(source, nproc=2, torchrun_args=["--virtual-local-rank"])
    assert result.returncode == 0, result.stderr

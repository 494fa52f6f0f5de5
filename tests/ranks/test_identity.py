import os
import shlex
import subprocess
import sys

import launch
import pytest

import steplog as sl
from steplog import ranks
from steplog.ranks import launchers

SRUN = {"SLURM_PROCID": "2", "SLURM_NTASKS": "8", "SLURM_STEP_ID": "0"}
LIGHTNING = {"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "16", "MASTER_ADDR": "127.0.0.1"}


@pytest.fixture
def environment(monkeypatch):
    def replace(variables):
        monkeypatch.setattr(os, "environ", variables)

    return replace


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1)),
        ({"RANK": "3"}, (0, 1)),
        ({"RANK": "3", "WORLD_SIZE": "4"}, (3, 4)),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, (1, 2)),
        (SRUN, (2, 8)),
        (SRUN | {"ENVIRONMENT": "BATCH", "SLURM_STEP_NUM_TASKS": "4"}, (2, 4)),
        (SRUN | {"RANK": "17", "WORLD_SIZE": "64"}, (17, 64)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "ENVIRONMENT": "BATCH"}, (0, 1)),
        (SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_ID": "4294967290"}, (0, 1)),
        (LIGHTNING, (1, 16)),
        (LIGHTNING | {"NODE_RANK": "1"}, (8 + 1, 16)),
        (LIGHTNING | {"NODE_RANK": "2"}, (2 * 4 + 1, 16)),
        (LIGHTNING | {"NODE_RANK": "1", "LOCAL_WORLD_SIZE": "4"}, (4 + 1, 16)),
        (LIGHTNING | {"NODE_RANK": "16"}, (0, 1)),
        (LIGHTNING | SRUN | {"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, (1, 16)),
        (LIGHTNING | SRUN | {"WORLD_SIZE": "8"}, (2, 8)),
    ],
)
def test_the_launcher_names_the_rank(environment, variables, expected):
    environment(dict(variables))
    assert (ranks.get_rank(), ranks.get_world_size()) == expected


@pytest.mark.parametrize("rank", ["one", "-1", "1.5", "4"])
def test_a_malformed_rank_is_shown(environment, rank):
    environment({"RANK": rank, "WORLD_SIZE": "4"})
    with pytest.raises(ValueError, match=f"RANK='?{rank}"):
        ranks.get_rank()


@pytest.mark.parametrize(
    ("nodes", "host"),
    [
        ("solo", "solo"),
        ("a1,b[2-3]", "a1"),
        ("gpu[007-009,012],big1", "gpu007"),
        ("r[1,3]n[08-11].ib", "r1n08.ib"),
    ],
)
def test_slurm_ranks_meet_on_the_first_node(environment, nodes, host):
    environment(SRUN | {"SLURM_JOB_NODELIST": nodes, "SLURM_JOB_ID": "30007"})
    assert launchers.master_address(launchers.find_placement()) == (host, 15007)


def test_a_missing_master_address_names_the_cure(environment):
    environment({"RANK": "1", "WORLD_SIZE": "2"})
    with pytest.raises(ValueError, match=r"MASTER_ADDR=None.*torchrun"):
        launchers.master_address(launchers.find_placement())


@pytest.mark.parametrize("launcher", ["torchrun", "srun", "none"])
def test_initializing_makes_a_working_group_and_exits_cleanly(launcher):
    def work(rank):
        import torch

        if launcher != "torchrun":
            for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
                del os.environ[name]
        if launcher == "srun":
            os.environ.update(SLURM_PROCID=str(rank), SLURM_NTASKS="2", SLURM_STEP_ID="0")
            os.environ.update(SLURM_LOCALID=str(rank), SLURM_TASKS_PER_NODE="2")
            os.environ["SLURM_JOB_NODELIST"] = "127.0.0.[1-2]"
        ranks.initialize_distributed_training()
        ranks.initialize_distributed_training()
        total = torch.tensor(rank + 1, device=ranks.get_device())
        torch.distributed.all_reduce(total)
        return ranks.get_rank(), ranks.get_world_size(), total.item()

    expected = [(0, 1, 1)] if launcher == "none" else [(0, 2, 3), (1, 2, 3)]
    outcomes = launch.ranks(len(expected), work, init=False)
    assert [o.value for o in outcomes] == expected
    assert not any(o.stdout + o.stderr for o in outcomes)


def test_a_spawned_child_is_unsure_of_its_rank_until_it_has_a_group():
    def work(rank):
        import multiprocessing

        import torch.distributed as dist

        def child():
            assert not ranks.identity_may_change()
            del os.environ["RANK"], os.environ["WORLD_SIZE"]
            assert ranks.identity_may_change()
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            assert not ranks.identity_may_change()

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        return process.exitcode, ranks.identity_may_change()

    (outcome,) = launch.ranks(1, work, init=False)
    assert outcome.value == (0, False), outcome.stderr


def test_groups_meshes_and_lists_give_global_ranks():
    def work(rank):
        import torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        with pytest.raises(ValueError, match="one dimension"):
            ranks.ranks_of(mesh)
        odd = dist.new_group([3, 1])
        if rank % 2 == 0:
            with pytest.raises(ValueError, match="not a member"):
                ranks.ranks_of(odd)
        for bad, error in (("01", TypeError), (3, TypeError), ([], ValueError), ([4], ValueError)):
            with pytest.raises(error, match="Expected"):
                ranks.ranks_of(bad)
        dist.barrier()
        groups = (None, [2, 0, 2], mesh["tp"], mesh["dp"].get_group())
        return [ranks.ranks_of(group) for group in groups]

    assert launch.ranks(4, work)[3].value == [(0, 1, 2, 3), (0, 2), (2, 3), (1, 3)]


@pytest.mark.parametrize("size", [0, 2, 5, 6])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_shards_cover_each_sample_exactly_once(size, world_size):
    shards = [
        ranks.ShardSampler(range(size), rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    assert sorted(index for shard in shards for index in shard) == list(range(size))
    assert [len(shard) for shard in shards] == [len(list(shard)) for shard in shards]


def test_the_sampler_refuses_streams_and_impossible_ranks():
    with pytest.raises(TypeError, match="length"):
        ranks.ShardSampler(iter([]))
    with pytest.raises(ValueError, match="rank=2 and world_size=2"):
        ranks.ShardSampler([], rank=2, world_size=2)


def test_asking_who_we_are_does_not_import_torch():
    source = """
        import sys
        from steplog.ranks import ShardSampler, find_link, identity_may_change
        print(list(ShardSampler("abcde")), find_link(), identity_may_change())
        print("torch" in sys.modules)
    """
    result = launch.script(source, env={"RANK": 1, "WORLD_SIZE": 2})
    assert result.stdout == "[1, 3] None False\nFalse\n", result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs setsid")
def test_only_the_commands_of_an_srun_shell_are_single_processes(tmp_path):
    source = "import steplog as sl; print(sl.get_rank(), sl.get_world_size())"
    ask = shlex.join([sys.executable, "-c", source])
    commands = {
        f"{ask} </dev/null": "0 4",  # srun --pty with a script that starts the ranks' program
        f"set -m; {ask}": "0 1",  # Job control, as in an interactive shell.
        f"{ask} </dev/null 2>&1 | cat": "0 1",
        f"RANK=0 WORLD_SIZE=2 {ask}": "0 2",
        f"SLURM_PROCID=1 {ask}": "1 4",
        f"setsid -w {ask} </dev/null": "0 4",  # A further srun's task has no terminal.
    }
    lines = "".join(f"{command} >>answers\n" for command in commands)
    shell = SRUN | {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_PTY_PORT": "40000"}
    ours, theirs = os.openpty()
    with open(ours), open(theirs):
        subprocess.run(
            ["setsid", "-wc", "bash", "-c", f"export SLURM_TASK_PID=$$\n{lines}"],
            env=os.environ | shell,
            cwd=tmp_path,
            stdin=theirs,
            stderr=theirs,
            check=True,
            timeout=120,
        )
    assert (tmp_path / "answers").read_text().splitlines() == list(commands.values())


def test_the_children_of_lightning_know_their_rank_at_the_top_of_the_script(tmp_path):
    source = """
        import steplog as sl

        sl.log("starting")
        early = sl.get_rank()

        from lightning.fabric import Fabric

        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        assert early == fabric.global_rank == sl.get_rank()
        fabric.barrier()
    """
    result = launch.script(source, env={"STEPLOG_DIR": tmp_path})
    assert result.returncode == 0, result.stderr
    assert (result.stdout + result.stderr).count("starting") == 1
    assert len(sl.list_runs(tmp_path)) == 1

"""What the launcher's environment variables say about this process."""

import os
import re
from typing import NamedTuple

# SLURM numbers its batch, extern and interactive pseudo-steps from here up.
_FIRST_PSEUDO_STEP = 0xFFFFFFF0


class Placement(NamedTuple):
    launcher: str
    rank: int
    world_size: int


def find_placement() -> Placement | None:
    """The innermost launcher's word: torchrun under srun is torchrun."""
    if os.environ.get("RANK") and os.environ.get("WORLD_SIZE"):
        return _placement("torchrun", "RANK", "WORLD_SIZE")
    task, child = _cluster_task(), _lightning_child()
    # A job's script may export Lightning's variables too. If the tasks are all the ranks, they
    # have started none themselves.
    return task if child is None or (task and task.world_size == child.world_size) else child


def _lightning_child() -> Placement | None:
    """Lightning's own launcher runs the script again for each local rank, and sets no RANK."""
    names = "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE"
    if not all(map(os.environ.get, (*names, "MASTER_ADDR"))):
        return None
    local, node, size = (_integer(name, 0) for name in names)
    # Its nodes are equal, but it does not tell their number. Take the fewest that fit, which is
    # exact on the first node, on the last, and so on any of two.
    per_node = _integer("LOCAL_WORLD_SIZE", 0) or next(
        (count for count in range(size // (node + 1), local, -1) if size % count == 0), size
    )
    rank = node * per_node + local
    return Placement("lightning", rank, size) if rank < size else None


def _cluster_task() -> Placement | None:
    env = os.environ
    # mpirun starts its daemons with srun, so its ranks inherit the daemons' SLURM variables.
    if env.get("OMPI_COMM_WORLD_RANK") and env.get("OMPI_COMM_WORLD_SIZE"):
        return _placement("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    size = "SLURM_STEP_NUM_TASKS" if env.get("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    if env.get("SLURM_PROCID") and env.get(size) and _started_by_srun() and not _in_srun_shell():
        placement = _placement("srun", "SLURM_PROCID", size)
        # A lone task often starts its own ranks, and they all inherit its variables.
        return placement if placement.world_size > 1 else None
    return None


def local_rank(placement: Placement) -> int:
    name = {
        "torchrun": "LOCAL_RANK",
        "lightning": "LOCAL_RANK",
        "mpirun": "OMPI_COMM_WORLD_LOCAL_RANK",
        "srun": "SLURM_LOCALID",
    }[placement.launcher]
    return _integer(name, placement.rank)


def local_world_size(placement: Placement) -> int | None:
    """Ranks on this node (under SLURM, on the fullest node), if the launcher tells."""
    if placement.launcher == "srun":
        # Such as "8(x3),4".
        layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get(
            "SLURM_TASKS_PER_NODE", ""
        )
        return max(map(int, re.findall(r"(?:^|,)(\d+)", layout)), default=None)
    name = "OMPI_COMM_WORLD_LOCAL_SIZE" if placement.launcher == "mpirun" else "LOCAL_WORLD_SIZE"
    return _integer(name, 0) or None


def master_address(placement: Placement) -> tuple[str, int]:
    """Where rank 0 listens. Every rank derives the same answer."""
    env = os.environ
    host = env.get("MASTER_ADDR")
    port = _integer("MASTER_PORT", -1)
    if placement.launcher == "srun":
        nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
        if not host and nodes:
            host = first_host(nodes)
        if port < 0 and env.get("SLURM_JOB_ID"):
            # Below Linux's ephemeral range, and apart for jobs and steps that share a node.
            slot = _integer("SLURM_JOB_ID", 0) + 997 * _integer("SLURM_STEP_ID", 0)
            port = 15000 + slot % 15000
    if not host or not 0 <= port < 2**16:
        raise ValueError(
            f"Rank {placement.rank} of {placement.world_size} cannot find rank 0: "
            f"MASTER_ADDR={env.get('MASTER_ADDR')!r}, MASTER_PORT={env.get('MASTER_PORT')!r}. "
            "Set them to rank 0's host and a free port, or start the script with torchrun."
        )
    return host, port


def first_host(nodes: str) -> str:
    """The first name of a SLURM node list: "gpu[07-09,12],big1" gives "gpu07"."""
    first = re.sub(r"\[(\d+)[\d,-]*\]", r"\1", nodes).split(",")[0]
    if not re.fullmatch(r"[\w.-]+", first):
        raise ValueError(
            f"Cannot read the SLURM node list {nodes!r}. Set MASTER_ADDR to rank 0's host."
        )
    return first


def _started_by_srun() -> bool:
    # The shells of sbatch and salloc carry the allocation's task count, yet are one process.
    step = os.environ.get("SLURM_STEP_ID")
    if not step:
        return os.environ.get("ENVIRONMENT") != "BATCH"
    return not step.startswith("-") and _integer("SLURM_STEP_ID", 0) < _FIRST_PSEUDO_STEP


def _in_srun_shell() -> bool:
    """Whether this was typed into the shell of `srun --pty bash`, whose other tasks have ended."""
    env = os.environ
    if not env.get("SLURM_PTY_PORT") or env["SLURM_PROCID"] != "0":
        return False
    # `srun --pty python train.py` does start ranks. A shell gives each command a group of its own.
    if env.get("SLURM_TASK_PID") == str(os.getpgrp()):
        return False
    # The tasks of a further srun inherit the variable, but not the terminal. Their output does not
    # tell: `srun --unbuffered` makes it a terminal.
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return os.isatty(0)
    return True


def _placement(launcher: str, rank_name: str, size_name: str) -> Placement:
    rank, size = _integer(rank_name, 0), _integer(size_name, 1)
    if rank >= size:
        raise ValueError(
            f"The environment has {rank_name}={rank} and {size_name}={size}, but ranks count "
            f"from 0 to {size_name} - 1. Correct them, or unset both to run as one process."
        )
    return Placement(launcher, rank, size)


def _integer(name: str, default: int) -> int:
    text = os.environ.get(name)
    if not text:
        return default
    if not text.strip().isdecimal():
        raise ValueError(
            f"The environment has {name}={text!r}, but a whole number from 0 up is expected. "
            "Correct it, or unset it."
        )
    return int(text)

"""Run test code on real ranks: `ranks` for a function, `script` for a file or source text.

`ranks` forks from a single-threaded server that has imported torch but not steplog. Each rank then
leaves through the interpreter's normal exit, as a script does.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import cloudpickle
from versions import has_version

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "SLURM_", "OMPI_", "TORCHELASTIC")
_GRACE_SECONDS = 5  # For the other ranks, once one has failed a checked launch.
_servers = {}  # By the modules that they have imported.


@dataclass
class Outcome:
    value: object  # None if the function did not return.
    stdout: str
    stderr: str
    exitcode: int  # Negative for a signal.


def ranks(world_size, function, *args, init=True, timeout=120, check=True, preload=()):
    """Run `function(rank, *args)` in `world_size` processes and return an Outcome for each.

    Launcher variables are set and rank 0 hosts the store. With `init=False` the function may make
    the process group itself. A timeout always fails the test; a failed rank does if `check`.
    `preload` names slow imports, which a server of their own makes once for all such launches.
    """
    _pickle_test_modules_by_value()
    with tempfile.TemporaryDirectory(prefix="ranks-") as name:
        folder = Path(name)
        job = {
            "call": cloudpickle.dumps((function, args)),
            "world_size": world_size,
            "init": init,
            "timeout": timeout,
            "check": check,
            "folder": folder,
            "env": _environment(),
            "cwd": os.getcwd(),
            "path": sys.path,
        }
        try:
            connection = _connection(tuple(preload))
            connection.send(job)
            exitcodes, timed_out = connection.recv()
        except BaseException:
            _stop_servers()
            raise
        outcomes = [_outcome(folder, rank, code) for rank, code in enumerate(exitcodes)]
    if timed_out or (check and any(exitcodes)):
        report = [f"timed out after {timeout} s" if timed_out else "a rank failed"]
        for rank, outcome in enumerate(outcomes):
            report.append(f"--- rank {rank}, exit code {outcome.exitcode}")
            report.append(outcome.stdout + outcome.stderr)
        raise AssertionError("\n".join(report))
    return outcomes


#: `ranks`, for code that makes an optimizer, wraps a model, or uses the libraries of evaluation.
model_ranks = functools.partial(
    ranks,
    preload=(
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "sklearn.metrics",
        "torchmetrics",
        "transformers.models.llama.modeling_llama",
        "transformers.models.t5.modeling_t5",
    ),
)


def script(path_or_source, *args, nproc=None, torchrun_args=(), env=None, cwd=None, timeout=120):
    """Run a Path, a name ending in .py, or source text: with python, or torchrun if `nproc`.

    `env` adds to the environment. The caller checks `returncode`.
    """
    with tempfile.TemporaryDirectory(prefix="script-") as folder:
        path = path_or_source
        if isinstance(path, str) and ("\n" in path or not path.endswith(".py")):
            path = Path(folder, "script.py")
            path.write_text(textwrap.dedent(path_or_source), encoding="utf-8")
        command = [sys.executable]
        if nproc is not None:
            command += ["-m", "torch.distributed.run", f"--nproc-per-node={nproc}"]
            command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
            command += ["--local-addr=127.0.0.1", *torchrun_args]
        command += [str(path), *map(str, args)]
        with subprocess.Popen(
            command,
            env=_environment() | {key: str(value) for key, value in (env or {}).items()},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                stdout, stderr = process.communicate(timeout=timeout)
            except BaseException as error:
                output = _end_script(process)
                if isinstance(error, subprocess.TimeoutExpired):
                    raise AssertionError(f"timed out after {timeout} s\n{output}") from None
                raise
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def until(condition, timeout=60):
    """Return the first true result of `condition()`. What it looks for may not exist yet."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with contextlib.suppress(KeyError, FileNotFoundError):
            if result := condition():
                return result
        time.sleep(0.02)
    raise AssertionError(f"still false after {timeout} s")


def quiet(outcomes):
    """Return the ranks' values, given that none of them wrote to stderr."""
    assert not any(each.stderr for each in outcomes), [each.stderr for each in outcomes]
    return [each.value for each in outcomes]


def stored(folder):
    """Return the series that a run's user logged, as {name: {step: value}}."""
    import steplog

    reader = steplog.open_run(folder)
    found = (reader.series(name) for name in reader.names() if not name.startswith("system/"))
    return {s.name: dict(zip(s.steps.tolist(), s.values.tolist(), strict=True)) for s in found}


def _end_script(process):
    # SIGTERM first: only torchrun can end its workers, which have sessions of their own.
    for number, patience in ((signal.SIGTERM, 35), (signal.SIGKILL, 5)):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return "".join(process.communicate(timeout=patience))
    return ""


def _environment():
    env = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHER_VARIABLES)}
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return env | {
        "GLOO_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def _pickle_test_modules_by_value():
    # A rank cannot import the modules that pytest loaded by path.
    tests = os.path.dirname(__file__) + os.sep
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        if file.startswith(tests) and name == module.__name__ != __name__:
            cloudpickle.register_pickle_by_value(module)


def _outcome(folder, rank, exitcode):
    def text(stream):
        path = folder / f"{rank}.{stream}"
        return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""

    result = folder / f"{rank}.value"
    value = pickle.loads(result.read_bytes()) if result.exists() else None
    return Outcome(value, text("stdout"), text("stderr"), exitcode)


def _connection(preload):
    if preload not in _servers:
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, __file__, str(theirs.fileno()), *preload],
                env=_environment(),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        _servers[preload] = process, ours
    return _servers[preload][1]


@atexit.register
def _stop_servers():
    while _servers:
        _, (process, connection) = _servers.popitem()
        connection.close()
        process.wait()


def _serve(connection):
    """Fork ranks for each job. Returns only in a rank, with the arguments of `_be_rank`."""
    import msgspec  # noqa: F401
    import numpy.random  # noqa: F401
    import pytest  # noqa: F401
    import torch.distributed  # noqa: F401

    for name in sys.argv[2:]:
        importlib.import_module(name)
    takes_listener = has_version("torch", "2.8")  # An older torch's store makes its own socket.
    gc.freeze()  # Or each rank's exit would walk, and so copy, all of torch's objects.
    while True:
        try:
            job = connection.recv()
        except (EOFError, OSError):
            os._exit(0)
        # `reserved` keeps the port ours even after rank 0 has closed `listener`.
        with socket.socket() as reserved, socket.socket() as listener:
            for each in (reserved, listener):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            port = reserved.getsockname()[1]
            if sys.platform != "linux":  # Elsewhere two sockets cannot share an address.
                reserved.close()
            if takes_listener:
                listener.bind(("127.0.0.1", port))
                listener.listen(128)
            pids = []
            for rank in range(job["world_size"]):
                if (pid := os.fork()) == 0:
                    os.setpgid(0, 0)
                    connection.close()
                    hosts = rank == 0 and takes_listener
                    return job, rank, port, listener.detach() if hosts else None
                pids.append(pid)
            listener.close()
            result = _wait(pids, job, connection)
        with contextlib.suppress(OSError):
            connection.send(result)


def _wait(pids, job, connection):
    exitcodes = {}
    deadline = time.monotonic() + job["timeout"]
    failed = False
    # The connection turns readable only when the test process has gone away.
    while len(exitcodes) < len(pids) and time.monotonic() < deadline and not connection.poll(0.005):
        for pid in set(pids) - set(exitcodes):
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                exitcodes[pid] = os.waitstatus_to_exitcode(status)
        if job["check"] and not failed and any(exitcodes.values()):
            failed = True
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    running = set(pids) - set(exitcodes)
    for pid in running:
        os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        exitcodes[pid] = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return [exitcodes[pid] for pid in pids], bool(running) and not failed


def _be_rank(job, rank, port, listener):
    import numpy
    import torch
    import torch.distributed as dist

    for descriptor, stream in ((1, "stdout"), (2, "stderr")):
        with open(job["folder"] / f"{rank}.{stream}", "ab") as file:
            os.dup2(file.fileno(), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(job["cwd"])
    sys.path[:] = job["path"]
    del sys.argv[1:]
    os.environ.clear()
    os.environ.update(job["env"], MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(job["world_size"]))
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(job["world_size"]))
    numpy.random.seed()
    torch.default_generator.seed()
    if listener is not None:
        _host_store_on(listener)
    if job["init"]:
        if rank:
            until(lambda: _is_open(port))
        dist.init_process_group("gloo")
        dist.barrier()  # Or a quick rank could exit while another is still connecting to it.
    function, args = pickle.loads(job["call"])
    value = cloudpickle.dumps(function(rank, *args))
    partial = job["folder"] / f"{rank}.partial"
    partial.write_bytes(value)
    partial.rename(job["folder"] / f"{rank}.value")


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _host_store_on(listener):
    """Give the first env:// store an open socket, so that no rank has to redial and back off."""
    rendezvous = sys.modules["torch.distributed.rendezvous"]
    real = rendezvous.TCPStore

    def first_store(*args, **kwargs):
        rendezvous.TCPStore = real
        return real(*args, **kwargs, master_listen_fd=listener)

    rendezvous.TCPStore = first_store


if __name__ == "__main__":
    _be_rank(*_serve(Connection(int(sys.argv[1]))))

"""Real compiles, with torch imported before and after `configure_logging`."""

import pytest
from launch import script

import steplog as sl

SCRIPT = """
import logging, sys, steplog as sl
logging.basicConfig(level="DEBUG")
if sys.argv[1] == "before":
    import torch
sl.configure_logging("DEBUG", file="log")
import torch
log = logging.getLogger(__name__)

def broken(graph, inputs):
    raise RuntimeError("no kernel today")

@torch.compile(backend="eager", dynamic=False)
def double(x):
    return x * 2

@torch.compile(backend="eager")
def talks(x):
    log.debug("mine")
    return x + 1

with sl.Run("r", loggers=[]):
    talks(torch.ones(1))
    torch._dynamo.config.recompile_limit = 2
    for size in (2, 3, 4):
        double(torch.ones(size))
    with torch._dynamo.config.patch(suppress_errors=True):
        torch.compile(lambda x: x - 1, backend=broken)(torch.ones(1))
    if sys.argv[1] == "before":
        torch._logging.set_logs(graph_code=True)
        torch.compile(lambda x: x.cos(), backend="eager")(torch.ones(1))
    logging.getLogger("torch._inductor.graph").error("lowering failed")
"""


@pytest.mark.parametrize(
    ("order", "env", "detail", "artifact"),
    [
        ("before", {}, "x.cos()", "__graph_code"),
        ("after", {"TORCH_LOGS": "recompiles"}, "Recompiling function double", "__recompiles"),
    ],
)
def test_the_compiler_shows_only_problems_and_what_was_asked(
    order, env, detail, artifact, tmp_path
):
    done = script(SCRIPT, order, cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    records = sl.open_run(tmp_path / "r").logs()
    stored = "\n".join(record.message for record in records)
    console, file = done.stdout + done.stderr, (tmp_path / "log").read_text()
    for text in ("mine", "hit config.recompile_limit", "WON'T CONVERT", "lowering failed"):
        assert [place.count(text) for place in (console, file, stored)] == [1, 1, 1], text
    assert "WON'T CONVERT" in done.stdout
    assert "lowering failed" in done.stderr
    assert console.count(detail) == file.count(detail) == stored.count(detail) > 0
    quiet = {r.logger.rpartition(".")[2] for r in records if r.level in ("DEBUG", "INFO")}
    assert quiet == {"__main__", artifact}
    assert done.stdout.count(" DEBUG ") + done.stdout.count(" INFO ") == 1

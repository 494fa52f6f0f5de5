"""`capture_output`, and the transcript that it keeps of each stream."""

import contextlib
import io
import os
import pty
import random
import subprocess
import sys

import pyte
import pytest
from launch import ranks, until
from rich.console import Console
from rich.progress import Progress
from single import python, start
from tqdm import tqdm
from versions import needs

import steplog as sl
from steplog.text.lines import MAX_CHARACTERS
from steplog.text.transcript import REST, Transcript


def transcribed(pieces):
    lines = []
    transcript = Transcript(lambda time, step, text: lines.append(text))
    for piece in pieces:
        transcript.write(piece, 0.0, 0)
    transcript.close()
    return lines


def printed(folder):
    return [(line.logger, line.message) for line in sl.open_run(folder).logs()]


def test_a_transcript_has_the_lines_that_a_terminal_emulator_is_left_with():
    pieces = ["\rbar 1", "\r\x1b[Kbar 22", "\r   \r", "\b\bxy", "\x1b[31mred\x1b[0m", "\n", "ab"]
    pieces += ["\r\n", "\router\n\rinner\x1b[A", "\x1b[2K\x1b[1Gz"]
    for seed in range(200):
        chosen = random.Random(seed).choices(pieces, k=15)
        screen = pyte.Screen(120, 40)
        pyte.Stream(screen).feed("".join(chosen).replace("\n", "\r\n"))
        assert transcribed(chosen) == [*filter(None, map(str.rstrip, screen.display))], chosen


def test_nested_bars_leave_only_their_last_states():
    out = io.StringIO()
    options = {"file": out, "mininterval": 0, "bar_format": "{desc} {n}/{total}"}
    for epoch in tqdm(range(3), "epochs", **options):
        for _ in tqdm(range(20), "batches", leave=False, **options):
            pass
        tqdm.write(f"epoch {epoch}", out)
    assert transcribed([out.getvalue()]) == ["epoch 0", "epoch 1", "epoch 2", "epochs 3/3"]


def test_a_live_display_of_several_lines_leaves_its_first_frame_and_its_last():
    out = io.StringIO()
    console = Console(file=out, force_terminal=True, _environ={"TERM": "xterm"})
    progress = Progress("{task.description} {task.completed}", console=console, auto_refresh=False)
    tasks = [progress.add_task(name) for name in "ab"]
    with progress:
        for task in tasks * 50:
            progress.update(task, advance=1, refresh=True)
    assert transcribed([out.getvalue()]) == ["a 0", "a 50", "b 50"]


def test_a_finished_bar_is_given_out_once_it_rests_with_the_step_of_its_last_state():
    lines = []
    transcript = Transcript(lambda *line: lines.append(line))
    transcript.write("\r50%", 10.0, 5)
    transcript.write("\r100%\n\rnext 0%", 11.0, 9)
    transcript.settle(11.0 + REST / 2)
    assert lines == []
    transcript.settle(11.0 + 10 * REST)
    assert lines == [(11.0, 9, "100%")]


def test_a_line_that_never_ends_is_stored_in_parts():
    lines = transcribed(["." * 1024] * 100)
    assert len(lines) == 4
    assert max(map(len, lines)) < MAX_CHARACTERS + 100


def test_prints_are_stored_with_their_step_and_steplogs_own_lines_only_once(tmp_path, capsys):
    with sl.configure_logging(), start(tmp_path, capture_output=True) as run:
        print("before", 1)
        run.step()
        print("trouble", file=sys.stderr)
        sl.get_logger("train").info("logged")
        sl.log("said")
        sys.stdout.writelines(["no ", "newline"])
    print("after")
    lines = [(line.step, line.logger, line.message) for line in sl.open_run(tmp_path).logs()]
    assert lines == [
        (0, "stdout", "before 1"),
        (1, "stderr", "trouble"),
        (1, "train", "logged"),
        (1, "steplog", "said"),
        (1, "stdout", "no newline"),
    ]
    assert capsys.readouterr().out.endswith("said\nno newlineafter\n")
    assert "write" not in vars(sys.stdout)


def test_two_runs_may_close_in_either_order(tmp_path, capsys):
    first, second = (start(tmp_path / name, capture_output=True) for name in "ab")
    print("both")
    first.close()
    print("second")
    second.close()
    assert printed(tmp_path / "a") == [("stdout", "both")]
    assert printed(tmp_path / "b") == [("stdout", "both"), ("stdout", "second")]
    assert "write" not in vars(sys.stdout)


def test_each_rank_stores_its_own_lines(tmp_path):
    def work(rank):
        with sl.Run(tmp_path, loggers=[], capture_output=True) as run:
            run.step()
            print("I am", rank)

    assert [each.stdout for each in ranks(2, work)] == ["I am 0\n", "I am 1\n"]
    lines = sorted((line.rank, line.message) for line in sl.open_run(tmp_path).logs())
    assert lines == [(0, "I am 0"), (1, "I am 1")]


def test_a_line_is_on_disk_without_a_step_or_a_flush(tmp_path):
    with start(tmp_path, capture_output=True):
        print("loading")
        assert until(lambda: printed(tmp_path)) == [("stdout", "loading")]


@needs("torch", "2.8")  # An older one also looks at two functions of the standard library.
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_print_in_a_compiled_function_is_stored_and_compiles_nothing_of_steplogs(tmp_path):
    import torch

    def noisy(x):
        print("shape", len(x))
        return x + 1

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    with start(tmp_path, capture_output=True):
        compiled = torch.compile(noisy, backend="eager")
        for _ in range(3):
            compiled(torch.ones(2))
    assert printed(tmp_path) == [("stdout", "shape 2")] * 3
    assert torch._dynamo.utils.counters["frames"]["total"] == 2  # Before the print, and after.


TERMINAL = """
import os, subprocess, sys, steplog as sl
before = sys.stdout
with sl.Run("r", loggers=[], capture_output=sys.argv[1] == "on"):
    print("tty", sys.stdout.isatty(), os.isatty(2), sys.stdout is before, flush=True)
    subprocess.run([sys.executable, "-S", "-c", "import os; print('child', os.isatty(1))"])
    if not os.fork():
        print("forked", flush=True)
        os._exit(0)
    os.wait()
    answer = 6 * 7
    breakpoint()
    print("done")
"""


def test_the_terminal_pdb_and_children_behave_as_without_it(tmp_path):
    shown = {}
    for switch in ("off", "on"):
        ours, theirs = pty.openpty()
        command, data = [sys.executable, "-c", TERMINAL, switch], b""
        ends = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TERM": "dumb"}, **ends):
            os.close(theirs)
            typed = [b"p answer\n", b"c\n"]
            with contextlib.suppress(OSError):
                while chunk := os.read(ours, 65536):
                    if (data := data + chunk).endswith(b"(Pdb) ") and typed:
                        os.write(ours, typed.pop(0))
        os.close(ours)
        shown[switch] = data.decode().splitlines()
    assert shown["on"] == shown["off"]
    assert shown["on"][:3] == ["tty True True True", "child True", "forked"]
    assert shown["on"][-3:] == ["42", "(Pdb) c", "done"]
    assert [printed(tmp_path / "r")[i][1] for i in (0, -1)] == ["tty True True True", "done"]


def test_the_last_bar_of_a_script_that_raises_is_kept(tmp_path):
    script = """
        import sys, steplog as sl
        sl.Run("r", loggers=[], capture_output=True)
        for done in range(5):
            sys.stdout.write(f"\\r{done}/9")
        raise ValueError("broken")
    """
    python(script, tmp_path, code=1)
    assert [text for stream, text in printed(tmp_path / "r") if stream == "stdout"] == ["4/9"]

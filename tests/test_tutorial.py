"""The tutorial's script does on two ranks what the page says."""

import pytest
from launch import script, stored
from markdown_files import ROOT, blocks

import steplog as sl


def test_a_resumed_run_on_two_ranks_has_the_curves_of_one_process(tmp_path):
    *_, (_, source) = blocks(ROOT / "docs/tutorial.md", "python")
    source = source.replace("time.sleep(0.02)", "pass")
    stopped = source.replace("pass", "assert run.global_step < 235")
    assert script(stopped, nproc=2, cwd=tmp_path).returncode == 1
    done = script(source, nproc=2, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("validation loss") == 3
    folder = (tmp_path / "runs/second").rename(tmp_path / "runs/two-ranks")
    assert len(sl.open_run(folder).attempts) == 2

    assert script(source, cwd=tmp_path).returncode == 0
    alone = stored(tmp_path / "runs/second")
    assert alone["train/samples"] == {step: 32 * step for step in range(10, 501, 10)}
    assert stored(folder) == {name: pytest.approx(each, rel=1e-4) for name, each in alone.items()}

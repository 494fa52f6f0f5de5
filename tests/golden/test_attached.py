"""attached-2/ is a run with attaches, in format 2. Never regenerate it. What is hidden is 100.

1. A trainer takes two steps. 2. "old" attaches and closes. 3. "living" attaches, and the trainer
ends. 4. "actor/0" attaches and is killed. 5. A trainer starts afresh and takes four steps, while
"living" goes on. 6. An unnamed attach writes at steps 2 and 4. 7. The trainer resumes from step 2,
and the unnamed attach writes at step 3. 8. "actor/0" restarts and fails.
"""

import shutil
from pathlib import Path

from launch import stored

import steplog as sl

RUN = Path(__file__).parent / "attached-2" / "run"


def test_the_visible_points_and_the_status_follow_the_rules():
    assert stored(RUN) == {
        "loss": {1: 9, 2: 8, 3: 7},
        "living/return": {2: 3},
        "actor/0/return": {0: 1, 1: 2, 2: 3},
        "test": {2: 1, 3: 2},
    }
    run = sl.open_run(RUN)
    assert (run.status, run.error, run.config, run.damage) == ("finished", None, {"lr": 7}, [])
    assert run.logs("ERROR")[0].message == "In actor/0:\nRuntimeError: broken"


def test_the_counters_go_on(tmp_path):
    folder = shutil.copytree(RUN, tmp_path / "run")
    names = "actor/0", "living", "old", None
    assert [sl.attach(folder, name).global_step for name in names] == [3, 3, 0, 3]

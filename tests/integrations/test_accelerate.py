"""Sample i has the value i. On 2 ranks with 2 micro-batches of 1, step s sees 4s-4 to 4s-1."""

import os

from launch import ranks, stored

import steplog as sl


def train(rank, folder, resume):
    os.chdir(folder)
    import torch
    from accelerate import Accelerator

    from steplog.integrations import track_accelerate

    class Model(torch.nn.Linear):
        def forward(self, x):
            sl.log_averaged("x", x.mean())
            return super().forward(x).sum()

    def data(start, stop):
        return torch.utils.data.DataLoader(torch.arange(start, stop).float())

    def track():
        return track_accelerate(accelerator, "run", log_every=2, loggers=[])

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    run = None if resume else track()  # It works before `prepare`, and after.
    model = Model(1, 1)
    model, optimizer, batches, held_out = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=0.1), data(0, 22), data(100, 104)
    )
    run = run or track()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    accelerator.init_trackers("project", config={"lr": 0.1})
    assert accelerator.get_tracker("steplog", unwrap=True) is run
    if resume:
        accelerator.load_state("checkpoint")
        batches = accelerator.skip_first_batches(batches, 2 * run.global_step)
    try:
        for x in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(x))
                optimizer.step()
                sl.log_summed("seen", len(x), reset=False)  # after the update, yet in its step
            if not accelerator.sync_gradients:
                accelerator.log({"first": x})
            else:
                scheduler.step()
                accelerator.log({"x": x})
                if run.global_step == 3:  # in the middle of a window
                    accelerator.save_state("checkpoint")
                if run.global_step == 5 and not resume:
                    raise ZeroDivisionError("on purpose")
        accelerator.backward(model(torch.tensor([50.0])))
        optimizer.step()  # a step without `accumulate`
        held_out = list(held_out)
    finally:
        accelerator.end_training()
    with sl.group("val"), torch.no_grad():
        for x in held_out:
            accelerator.unwrap_model(model)(x)
    accelerator.log({"best": {"x": 9}}, step=2)


def test_two_ranks_fail_resume_and_evaluate_with_exact_numbers(tmp_path):
    failed = ranks(2, train, tmp_path, False, init=False, check=False)
    assert "ZeroDivisionError: on purpose" in failed[0].stderr
    assert sl.open_run(tmp_path / "run").status == "failed"

    resumed = ranks(2, train, tmp_path, True, init=False)
    assert resumed[0].stderr.count("steplog") == resumed[0].stderr.count("resumes from step 3") == 1
    # The data ends after the first micro-batch of step 6.
    assert stored(tmp_path / "run") == {
        "x": {2: 3.5, 4: 11.5, 6: 18.5, 7: 50},
        "seen": {2: 8, 4: 16, 6: 22},
        "val/x": {7: 101.5},
        "accelerate/x": {1: 2, 2: 6, 3: 10, 4: 14, 5: 18, 6: 20},  # rank 0's last micro-batch
        "accelerate/first": {1: 0, 2: 4, 3: 8, 4: 12, 5: 16},
        "accelerate/best/x": {2: 9},
    }
    reader = sl.open_run(tmp_path / "run")
    assert (reader.status, reader.config) == ("finished", {"lr": 0.1})

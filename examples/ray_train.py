"""Fit a line on two Ray Train workers, and resume after a failure: python examples/ray_train.py"""

import tempfile
from pathlib import Path

import ray.train
import torch
from ray.train.torch import TorchTrainer, prepare_model

import steplog as sl

EPOCHS, SAMPLES, BATCH = 3, 64, 8


def train(config):
    inputs = torch.linspace(-1, 1, SAMPLES)[:, None]
    batches = torch.utils.data.DataLoader(inputs, BATCH, sampler=sl.ShardSampler(inputs))
    line = torch.nn.Linear(1, 1)
    model = prepare_model(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

    # Ray kills its workers without running exit hooks, so close the run before returning.
    with sl.Run(config["dir"], log_every=4) as run:
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as folder:
                saved = torch.load(Path(folder, "state.pt"))
            line.load_state_dict(saved["model"])
            run.load_state_dict(saved["run"])

        for _ in range(run.global_step // len(batches), EPOCHS):
            for x in batches:
                x = x.to(line.weight.device)
                loss = torch.nn.functional.mse_loss(model(x), 2 * x + 1)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                sl.log_averaged("train/loss", loss, weight=len(x))
                sl.log_summed("train/samples", len(x), reset=False)
                run.step()

            with tempfile.TemporaryDirectory() as folder:
                checkpoint = None
                if sl.get_rank() == 0:
                    saved = {"model": line.state_dict(), "run": run.state_dict()}
                    torch.save(saved, Path(folder, "state.pt"))
                    checkpoint = ray.train.Checkpoint.from_directory(folder)
                ray.train.report(run.compute(), checkpoint)


def main(train):
    folder = Path("runs/ray").resolve()  # Workers have a working folder of their own.
    TorchTrainer(
        train,
        train_loop_config={"dir": folder},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(failure_config=ray.train.FailureConfig(max_failures=1)),
    ).fit()
    print(sl.open_run(folder))


if __name__ == "__main__":
    main(train)

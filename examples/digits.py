"""Train a small network on scikit-learn's handwritten digits, on any number of ranks.

Run `make demo`, or `torchrun --standalone --nproc-per-node=2 examples/digits.py`.
"""

import argparse
import os
import shlex
import shutil
import sys

import torch
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import steplog as sl

VAL_SIZE = 359  # A prime, so no number of ranks gets equal shards.


def main(args):
    sl.initialize_distributed_training()
    device = sl.get_device()
    torch.manual_seed(0)

    pixels, digits = load_digits(return_X_y=True)
    pixels, digits = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    train_set = TensorDataset(pixels[:-VAL_SIZE], digits[:-VAL_SIZE])
    val_set = TensorDataset(pixels[-VAL_SIZE:], digits[-VAL_SIZE:])
    shuffler = DistributedSampler(train_set)
    train_loader = DataLoader(train_set, batch_size=16, sampler=shuffler)
    # DistributedSampler would pad the shorter shard, and count a sample twice.
    val_loader = DataLoader(val_set, batch_size=64, sampler=sl.ShardSampler(val_set))

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=args.lr)
    progress = sl.ProgressLogger(total=args.epochs * len(train_loader))

    with sl.Run(name="digits", config=args, log_every=15, loggers=[progress]) as run:
        for epoch in range(args.epochs):
            shuffler.set_epoch(epoch)
            for x, y in train_loader:
                loss = nn.functional.cross_entropy(ddp(x.to(device)), y.to(device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                sl.log_averaged("train/loss", loss, weight=len(y))  # No .item(), no all-reduce.
                sl.log_summed("train/samples", len(y), reset=False)
                run.step()

            # Ranks may run different numbers of batches here, so bypass DDP and its collectives.
            with sl.group("val") as val, torch.no_grad():
                for x, y in val_loader:
                    hits = model(x.to(device)).argmax(dim=1) == y.to(device)
                    sl.log_averaged("accuracy", hits.double().mean(), weight=len(y))
                    sl.log_summed("samples", len(y))

        if sl.get_rank() == 0:
            torch.save(model.state_dict(), run.model_dir / "weights.pt")
            accuracy = val.compute()["accuracy"]

    if sl.get_rank() == 0:
        x, y = val_set.tensors
        expected = accuracy_score(y, model(x.to(device)).argmax(dim=1).cpu())
        print(f"\nValidation accuracy on {len(val_set)} samples ({device.type})")
        print(f"  {accuracy:.6f}  steplog, merged from {sl.get_world_size()} rank(s)")
        print(f"  {expected:.6f}  scikit-learn, same weights, whole set\n")
        print(sl.open_run(run.model_dir))
        # `make demo` does not activate its environment, so steplog may not be on the PATH.
        python = os.path.relpath(sys.executable)
        steplog = ["steplog"] if shutil.which("steplog") else [python, "-m", "steplog"]
        command = shlex.join([*steplog, "view", os.path.relpath(run.model_dir)])
        print(f"\nTo see its charts, run: {command}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--lr", type=float, default=3e-3)
    main(parser.parse_args())

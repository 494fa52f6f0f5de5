"""Break a training run, find where it broke, and train on from before that.

Run `torchrun --standalone --nproc-per-node=2 examples/diagnose.py`. A small language model learns
the source of Python's standard library, until one bit of one weight flips on the last rank, as
faulty memory would flip it. `steplog check` names the step, the rank and the layer, and a fork
goes on from the last checkpoint before it. docs/diagnosing.md walks through the result.
"""

import argparse
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from language_model import Transformer, windows
from torch import distributed
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import steplog as sl

STEPS, SAVE_EVERY, BATCH_SIZE = 150, 50, 8
FAULTY_STEP, FAULTY_LAYER = 123, "blocks.1.linear1"


def flip_a_bit(weight):
    """Set a bit in the exponent of the largest weight, which makes it 2**128 times as large."""
    weights = weight.detach().view(-1)
    weights.view(torch.int32)[weights.abs().argmax()] ^= 1 << 30


def train(folder, examples, *, faulty=False, parent=None, checkpoint=None):
    rank, last_rank = sl.get_rank(), sl.get_world_size() - 1
    torch.manual_seed(0)
    model = Transformer(width=64, layers=4).to(sl.get_device())
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    wrapped = DistributedDataParallel(model)

    config = {"faulty_memory": faulty}
    with sl.Run(folder, config=config, parent=parent) as run, sl.watch(wrapped, optimizer):
        if checkpoint is not None:
            state = torch.load(checkpoint, map_location=sl.get_device())
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            run.load_state_dict(state["run"])

        for step in range(run.global_step + 1, STEPS + 1):
            if faulty and step == FAULTY_STEP and rank == last_rank:
                flip_a_bit(model.get_submodule(FAULTY_LAYER).weight)
            draw = torch.Generator().manual_seed(step * (last_rank + 1) + rank)
            batch = examples[torch.randint(len(examples), (BATCH_SIZE,), generator=draw)]
            tokens, following = (each.to(sl.get_device()) for each in batch)
            loss = functional.cross_entropy(wrapped(tokens).flatten(0, 1), following.flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            sl.log_averaged("train/loss", loss, weight=tokens.numel())
            sl.log_summed("train/tokens", tokens.numel(), reset=False)
            run.step()

            if step % SAVE_EVERY == 0 and rank == 0:
                state = {"model": model, "optimizer": optimizer, "run": run}
                path = run.model_dir / f"checkpoint-{step}.pt"
                torch.save({key: each.state_dict() for key, each in state.items()}, path)
                sl.log(f"Saved {path.name}")
    distributed.barrier()  # Rank 0 has closed the run.


def steplog(*arguments):
    if sl.get_rank() == 0:
        print("\n$ steplog", *arguments, flush=True)
        subprocess.run([sys.executable, "-m", "steplog", *arguments], check=False)


def main(args):
    sl.initialize_distributed_training()
    examples = windows(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    broken, fork = args.dir / "broken", args.dir / "fork"

    train(broken, examples, faulty=True)
    steplog("check", broken)

    first = min(event.step for event in sl.open_run(broken).events() if not event.abandoned)
    checkpoint = broken / f"checkpoint-{(first - 1) // SAVE_EVERY * SAVE_EVERY}.pt"
    train(fork, examples, parent=broken, checkpoint=checkpoint)
    steplog("check", fork)
    steplog("diff", broken, fork)
    if sl.get_rank() == 0:
        print(f"\nTo see the heat maps, run: steplog view {args.dir}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/diagnose"))
    main(parser.parse_args())

"""Train a small character-level transformer on the source of Python's standard library.

Run `torchrun --standalone --nproc-per-node=2 examples/language_model.py`. Kill it at any time: the
same command goes on from the last checkpoint. Watch it with `steplog view runs/language_model`.
"""

import argparse
import math
import sysconfig
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import steplog as sl
from steplog.runners import PerplexityRunner, Trainer

CONTEXT, VOCABULARY = 64, 128  # ASCII
PROMPT = "def read(self"


class Transformer(nn.Module):
    def __init__(self, width=96, layers=2):
        super().__init__()
        self.characters = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens):
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        x = self.characters(tokens) + self.positions.weight[:length]
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def windows(files):
    """Cut the files' text into examples: characters, and the characters that follow them."""
    text = "".join(file.read_text("ascii", "ignore") for file in files)
    rows = torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8).long()
    rows = rows.unfold(0, CONTEXT + 1, CONTEXT)
    return TensorDataset(rows[:, :-1], rows[:, 1:])


def loss(model, batch):
    tokens, following = batch
    mean = functional.cross_entropy(model(tokens).flatten(0, 1), following.flatten())
    sl.log_rate("train/tokens_per_second", tokens.numel())
    sl.log_averaged_exponent("train/perplexity", mean, weight=tokens.numel())
    return mean, tokens.numel()


class Watch(sl.Callback):
    def on_train_batch_end(self, trainer, outputs, batch, batch_idx):
        if sl.get_rank() == 0:  # All ranks hold the same gradients.
            for name, module in trainer.model.named_children():
                # A callable is evaluated only in the last step of a window.
                sl.log_distribution(f"gradients/{name}", lambda module=module: gradients(module))

    def on_validate_end(self, trainer):
        if sl.get_rank() == 0:
            trainer.run.write({"sample": sample(trainer.model, trainer.device)})


def gradients(module):
    return torch.cat([each.grad.flatten() for each in module.parameters()])


@torch.no_grad()
def sample(model, device, length=200):
    tokens, generator = list(PROMPT.encode()), torch.Generator().manual_seed(0)
    for _ in range(length):
        logits = model(torch.tensor([tokens[-CONTEXT:]], device=device))[0, -1].cpu()
        tokens.append(torch.multinomial((logits / 0.7).softmax(0), 1, generator=generator).item())
    return bytes(tokens).decode()


def main(args):
    sl.initialize_distributed_training()
    sl.configure_logging()
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    held_out = files[::20]
    train_set = windows(file for file in files if file not in held_out)
    val_set = TensorDataset(*windows(held_out)[::4])

    torch.manual_seed(0)
    model = Transformer().to(sl.get_device())
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, math.cos(step / args.steps * 1.5))
    )
    with sl.Run(args.dir, config=args, log_every=10) as run:
        trainer = Trainer(
            run, model, optimizer, loss, scheduler=scheduler, max_grad_norm=1.0, callbacks=[Watch()]
        )
        trainer.fit(
            train_set,
            steps=args.steps,
            batch_size=32,
            accumulate=2,
            val_set=val_set,
            runners=PerplexityRunner(),
            validate_every=250,
            minimize="tokens/perplexity",
        )
    if sl.get_rank() == 0:
        print(sample(model, trainer.device))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default="runs/language_model")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--lr", type=float, default=5e-3)
    main(parser.parse_args())

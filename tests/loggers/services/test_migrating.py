"""Runs both columns of the tables in docs/migrating.md, and compares what they give."""

import re

import pytest
import torch
import torchmetrics
from markdown_files import ROOT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import steplog as sl


def table(title):
    page = (ROOT / "docs/migrating.md").read_text()
    section = page.partition(f"\n### From {title}\n")[2].partition("\n#")[0]
    rows = re.findall(r"^\| `([^`]+)` \| `([^`]+)` \|$", section, re.MULTILINE)
    assert rows
    return rows


def blocks(title):
    """Each column as one `with` block."""
    return ["\n    ".join(column) for column in zip(*table(title), strict=True)]


def batch(n):
    random = {"generator": torch.Generator().manual_seed(n)}
    return {
        "sl": sl,
        "F": torch.nn.functional,
        "n": n,
        "loss": torch.rand((), **random),
        "logits": torch.randn(n, 5, **random),
        "guess": torch.randn(n, **random),
        "y": torch.randint(5, (n,), **random),
    }


def test_the_summary_writer_lines_give_the_same_events():
    given = batch(3) | {"step": 1, "lr": 0.1, "bleu": 31.5, "text": "hi"}
    given |= {"weights": given["guess"], "pixels": torch.ones(3, 2, 5)}
    ours, theirs = dict(given), given | {"SummaryWriter": SummaryWriter}
    before, after = blocks("SummaryWriter")
    exec(before.replace("runs/a", "theirs"), theirs)
    exec(after, ours)

    def shown(folder, text_tag):
        events = EventAccumulator(folder).Reload()
        [spread], [picture] = events.Histograms("weights"), events.Images("input")
        return (
            [(e.step, e.value) for tag in ("loss", "lr", "bleu") for e in events.Scalars(tag)],
            (spread.step, spread.histogram_value.num, round(spread.histogram_value.sum, 4)),
            (picture.height, picture.width),
            list(events.Tensors(text_tag)[0].tensor_proto.string_val),
        )

    assert shown("runs/a", "sample") == shown("theirs", "sample/text_summary")


def test_the_wandb_lines_store_their_values(caplog):
    names = batch(3) | {"config": {"lr": 0.1}, "lr": 0.1, "bleu": 31.5}
    names["pixels"] = torch.ones(3, 2, 5)
    exec(blocks("wandb")[1], names)
    stored = sl.open_run("runs/a")
    assert (stored.config, stored.status) == ({"lr": 0.1, "seed": 1}, "finished")
    assert stored.series("loss").values.tolist() == [names["loss"].item()]
    assert stored.series("bleu").steps.tolist() == [7]
    assert stored.series("input").values[0].width == 5
    assert "WandbLogger" not in caplog.text


@pytest.mark.parametrize(("before", "after"), table("torchmetrics"))
def test_a_torchmetrics_line_gives_the_same_number_over_uneven_batches(before, after):
    make, _, update = before.partition(".update")
    packages = torchmetrics, torchmetrics.classification, torchmetrics.text
    metric = eval(make, {name: each for p in packages for name, each in vars(p).items()})
    with sl.group("val") as val:
        for n in (3, 40, 11):
            exec(f"metric.update{update}; {after}", batch(n) | {"metric": metric})
    assert val.compute()["x"] == pytest.approx(metric.compute().item(), rel=1e-5)


def test_only_torchmetrics_drops_a_nan():
    with sl.group("val") as val:
        sl.log_averaged("x", torch.nan)
    with pytest.warns(UserWarning, match="nan"):
        assert torchmetrics.MeanMetric()(torch.tensor([1, torch.nan])) == 1
    assert val.compute()["x"] != val.compute()["x"]


def test_windows_and_an_epoch_group_stand_for_average_meters():
    [(_, update)] = table("AverageMeter")
    with sl.Run(log_every=2, loggers=[], health=False) as run:
        with sl.group("epoch", divert=False) as epoch:
            for loss, n in [(2, 10), (1, 30), (4, 10), (0, 30)]:
                exec(update, {"sl": sl, "loss": torch.tensor(loss), "n": n})
                run.step()
        assert epoch.compute()["loss"] == 90 / 80
        run.flush()
        assert run.latest["loss"] == 1
    assert sl.open_run(run.model_dir).series("loss").values.tolist() == [1.25, 1]

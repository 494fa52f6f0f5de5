"""Other tools' logs on the page, as the real `SummaryWriter` writes them."""

from torch.utils.tensorboard import SummaryWriter
from viewer.page_kit import card, eventually, expect, ink, press


def test_a_writer_that_starts_under_the_open_page_is_followed(visit, tmp_path):
    page = visit(tmp_path)
    row = page.locator(".run")
    with SummaryWriter(tmp_path / "late") as writer:
        writer.flush()
        expect(row.locator(".status")).to_have_text(["running"])
        for step in range(1, 6):
            writer.add_scalar("loss", step, step)
        writer.flush()
        eventually(page, lambda: ink(card(page, "loss")).any())
        writer.add_scalar("loss", 77, 6)
        writer.add_scalars("acc", {"val": 0.5}, 6)
        writer.flush()
        expect(row.locator(".detail")).to_have_text(["runningstep 6"])
        card(page, "acc/val")
        eventually(page, lambda: "77" in press(page, "loss", "End").inner_text())


def test_a_link_filters_by_config_and_damage_shows_before_anything_is_charted(visit, tmp_path):
    for i in range(12):
        with SummaryWriter(tmp_path / f"r{i:02}") as writer:
            for step in range(20):
                writer.add_scalar("loss", step, step)
            writer.add_hparams({"lr": i % 6}, {})
    (path,) = (tmp_path / "r00").glob("events*")
    data = bytearray(path.read_bytes())
    data[-200] ^= 1
    path.write_bytes(data)
    page = visit(tmp_path, "find=lr%3D0&picked=1&run=r06")
    expect(page.locator(".run .name")).to_have_text(["r06", "r00"])
    expect(page.locator(".run .status")).to_have_text(["damaged"])

import numpy as np
import PIL.Image
import pytest
from single import start, stored

from steplog import Image

PIXELS = np.arange(5 * 6 * 3, dtype=np.uint8).reshape(5, 6, 3)


def test_every_kind_of_picture_gives_the_same_pixels(tmp_path):
    import torch

    PIL.Image.fromarray(PIXELS).save(tmp_path / "a.png")
    tensor = torch.tensor(PIXELS / 255, requires_grad=True).permute(2, 0, 1)
    kinds = [PIXELS / 255, PIXELS.transpose(2, 0, 1), PIXELS.tolist(), tensor, tmp_path / "a.png"]
    for data in [*kinds, PIL.Image.fromarray(PIXELS)]:
        np.testing.assert_array_equal(Image(data).to_numpy(), PIXELS)
    assert Image(torch.ones(1, 5, 6, dtype=torch.bfloat16)).to_numpy().tolist() == [[255] * 6] * 5


@pytest.mark.parametrize(
    ("data", "complaint"),
    [(np.zeros((2, 3, 8, 8)), r"\(2, 3, 8, 8\)"), (PIXELS * 1.0, "0 to 89"), ([[300]], "300")],
)
def test_a_bad_picture_is_refused(data, complaint):
    with pytest.raises(ValueError, match=complaint):
        Image(data)


def test_a_figure_is_drawn_at_the_call():
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2, 1), dpi=50, facecolor="red")
    axes = figure.add_axes((0.5, 0, 0.5, 1), facecolor="blue", xticks=[], yticks=[])
    images = Image(figure), Image(axes)
    figure.clear()
    for image in images:
        assert (image.width, image.height) == (100, 50)
        assert image.to_numpy()[25, [25, 75], :3].tolist() == [[255, 0, 0], [0, 0, 255]]


def test_a_list_of_images_reads_back_as_a_list(tmp_path):
    run, listed = start(tmp_path), [Image(PIXELS, "a"), Image(PIXELS[:2], "b")]
    for step, value in enumerate([listed, tuple(listed[:1]), [], listed[1]]):
        run.write({"samples": value}, step=step)
    listed[0].caption = "changed"
    listed.clear()
    with pytest.raises(ValueError, match="1,000 images"):
        run.write({"samples": [Image(PIXELS)] * 1001})
    *lists, single = stored(run)["samples"].values()
    assert {type(each) for each in lists} == {list}
    assert [[image.caption for image in each] for each in lists] == [["a", "b"], ["a"], []]
    np.testing.assert_array_equal(lists[0][1].to_numpy(), single.to_numpy())

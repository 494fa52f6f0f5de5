import numpy as np
import PIL.Image
import pytest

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

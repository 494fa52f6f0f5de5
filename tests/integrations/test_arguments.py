import shutil
from pathlib import Path

import pytest
from launch import script, stored

import steplog as sl
from steplog.integrations.adapter import Adapter


def test_a_missing_framework_names_its_extra():
    result = script("""
        import sys
        sys.modules.update(lightning=None, pytorch_lightning=None)
        sys.modules.update(transformers=None, accelerate=None)
        from steplog import integrations

        assert "torch" not in sys.modules
        for name in integrations.__all__:
            try:
                getattr(integrations, name)
            except ImportError as error:
                print(str(error).split()[-1])
    """)
    extras = ("lightning", "accelerate", "transformers")
    assert result.stdout.split() == [f"'steplog[{name}]'." for name in extras], result.stderr


def test_pytorch_lightning_needs_no_lightning_beside_it(tmp_path):
    code = """
        import sys
        sys.modules["lightning"] = None
        import pytorch_lightning as L, torch, steplog as sl
        from steplog.integrations import LightningCallback

        class Model(L.LightningModule):
            def training_step(self, x):
                sl.log_summed("n", len(x))
                self.log("x", x.sum())

            def configure_optimizers(self):
                return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1)

        options = {"max_epochs": 1, "log_every_n_steps": 1, "logger": False, "accelerator": "cpu"}
        trainer = L.Trainer(callbacks=[LightningCallback("r")], **options)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.arange(4.0), batch_size=2))
    """
    result = script(code, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    found = stored(tmp_path / "r")
    assert (found["n"], found["lightning/x"]) == ({1: 2, 2: 2}, {1: 1, 2: 5})


@pytest.mark.parametrize(
    ("dir", "prefix", "options", "said"),
    [
        (object(), "", {}, "dir must be a path"),
        ("run", None, {}, "prefix must be a str"),
        ("run", "", {"logevery": 2}, "logevery"),
    ],
)
def test_a_wrong_argument_raises_before_any_run_opens(dir, prefix, options, said):
    with pytest.raises(TypeError, match=f"^LightningCallback: .*{said}"):
        Adapter("LightningCallback", dir, prefix, options)


def test_a_callback_that_the_first_release_pickled_still_records(tmp_path):
    """It was `LightningCallback("lit")`."""
    shutil.copy(Path(__file__).with_name("released_callback.pickle"), tmp_path / "callback")
    code = """
        import pickle, lightning as L, torch, steplog as sl

        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def training_step(self, batch):
                sl.log_summed("seen", len(batch), reset=False)
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        callback = pickle.load(open("callback", "rb"))
        trainer = L.Trainer(max_epochs=1, callbacks=[callback], logger=False, accelerator="cpu")
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(6, 1), 2))
    """
    done = script(code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert sl.open_run(tmp_path / "lit").series("seen").values.tolist() == [2, 4, 6]

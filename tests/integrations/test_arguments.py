import shutil
from pathlib import Path

import pytest
from launch import script

import steplog as sl
from steplog.integrations.adapter import Adapter


def test_a_missing_framework_names_its_extra():
    result = script("""
        import sys
        sys.modules.update(lightning=None, transformers=None, accelerate=None)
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

"""Sample i has the value i. On 2 ranks with 2 micro-batches of 1, step s sees 4s-4 to 4s-1."""

import json
import os
import re
from pathlib import Path

import pytest
from launch import ranks, stored
from versions import has_version

import steplog as sl


def test_two_ranks_fail_resume_and_evaluate_with_exact_numbers(tmp_path):
    def work(rank):
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        os.chdir(tmp_path)
        import torch
        import transformers

        from steplog.integrations import track_transformers

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.w = torch.nn.Parameter(torch.zeros(1))

            def forward(self, labels):
                sl.log_summed("seen", len(labels), reset=False)
                return {"loss": labels.mean() + 0 * self.w.sum()}

        class Trainer(transformers.Trainer):
            fail_at = None

            def compute_loss(self, model, inputs, *args, **kwargs):
                sl.log_averaged("loss", inputs["labels"].mean())  # before the model is called
                if self.state.global_step + 1 == self.fail_at:
                    raise ZeroDivisionError("on purpose")
                return super().compute_loss(model, inputs, *args, **kwargs)

            def _get_train_sampler(self, dataset=None):
                return torch.utils.data.SequentialSampler(self.train_dataset)

        def data(start, stop):
            return [{"labels": float(value)} for value in range(start, stop)]

        def make(**options):
            args = transformers.TrainingArguments(
                "out",
                use_cpu=True,
                report_to=[],
                disable_tqdm=True,
                num_train_epochs=1,
                per_device_train_batch_size=1,
                per_device_eval_batch_size=1,
                gradient_accumulation_steps=2,
                logging_steps=1,
                eval_strategy="steps",
                eval_steps=3,
                save_steps=3,
                # transformers loads no optimizer's state on an older torch.
                save_only_model=not has_version("torch", "2.6"),
                **options,
            )
            return Trainer(Model(), args, train_dataset=data(0, 24), eval_dataset=data(100, 104))

        trainer = make(restore_callback_states_from_checkpoint=True)
        track_transformers(trainer, "run", log_every=2)
        with pytest.raises(ValueError, match="tracked already"):
            track_transformers(trainer)
        trainer.fail_at = 6
        with pytest.raises(ZeroDivisionError):
            trainer.train()
        status = None if rank else sl.open_run("run").status
        torch.distributed.barrier()
        trainer.fail_at = None
        trainer.evaluate(metric_key_prefix="failed")  # in a new attempt, yet at the weights' step
        track_transformers(make(), "bystander")  # The newest run is not the trainer's.
        trainer.train(resume_from_checkpoint="out/checkpoint-3")  # in the middle of a window
        trainer.log({"odd": [1, 2], "kept": 1})
        trainer.evaluate({"a": data(200, 204)})
        trainer.predict(data(300, 304))

        torch.distributed.barrier()
        if rank == 0:  # Make it a checkpoint from before steplog was adopted.
            path = Path("out/checkpoint-3/trainer_state.json")
            state = json.loads(path.read_text())
            del state["stateful_callbacks"]["SteplogCallback"]
            path.write_text(json.dumps(state))
        torch.distributed.barrier()
        trainer = make()
        track_transformers(trainer, "adopted", prefix="")
        trainer.train(resume_from_checkpoint="out/checkpoint-3")
        return status

    outcomes = ranks(2, work, init=False)
    assert outcomes[0].value == "failed"
    assert stored(tmp_path / "bystander") == {}
    series = stored(tmp_path / "run")
    assert {name: each for name, each in series.items() if "transformers/" not in name} == {
        "loss": {2: 3.5, 4: 11.5, 6: 19.5},
        "seen": {2: 8, 4: 16, 6: 24},
        "eval/loss": {3: 101.5, 6: 101.5},
        "eval/seen": {3: 4, 6: 4},
        "eval_a/loss": {6: 201.5},
        "eval_a/seen": {6: 4},
        "test/loss": {6: 301.5},
        "test/seen": {6: 4},
    }
    assert series["transformers/loss"] == {step: 4 * step - 2.5 for step in range(1, 7)}
    assert series["transformers/eval_loss"] == {3: 101.5, 6: 101.5}
    assert series["transformers/test_loss"] == {6: 301.5}
    assert series["transformers/kept"] == {6: 1}
    assert outcomes[0].stderr.count('"transformers/odd"') == 1
    reader = sl.open_run(tmp_path / "run")
    # The resume from step 3 has hidden the evaluation of the abandoned weights.
    hidden = [reader.series(f"failed/{name}", attempt=2) for name in ("loss", "seen")]
    assert [(*each.steps, *each.values) for each in hidden] == [(5, 101.5), (5, 4)]
    assert reader.status == "finished"
    assert reader.config["training_args"]["gradient_accumulation_steps"] == 2

    adopted = stored(tmp_path / "adopted")
    assert adopted["seen"] == {4: 4, 5: 8, 6: 12}
    assert re.findall(r"restart from nothing after step (\d)", outcomes[0].stderr) == ["3"]
    assert adopted["eval_loss"] == {6: 101.5}
    assert outcomes[0].stderr.count('"loss" already comes from a log_* call') == 1

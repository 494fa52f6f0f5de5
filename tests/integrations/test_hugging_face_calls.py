"""The `Trainer` and Accelerate in one process, which plays all scenes. `w` counts the steps."""

import pytest
from launch import script, stored
from versions import has_version

SCENES = """
import copy, io, threading
import accelerate, torch, transformers
import steplog as sl
from steplog.integrations import track_accelerate, track_transformers

class Model(torch.nn.Module):
    def __init__(self, logs=True):
        super().__init__()
        self.w, self.logs = torch.nn.Parameter(torch.zeros(())), logs

    def forward(self, labels):
        if self.logs:
            sl.log_averaged("w", self.w)
            sl.log_summed("seen", len(labels))
        return {"loss": -self.w if self.training else self.w + 0}

def make(model, kind=transformers.Trainer, **options):
    args = transformers.TrainingArguments(
        "out", use_cpu=True, report_to=[], disable_tqdm=True, max_steps=4, optim="sgd",
        learning_rate=1.0, lr_scheduler_type="constant", max_grad_norm=0, eval_strategy="steps",
        eval_steps=2, save_steps=2, per_device_train_batch_size=2, **options,
    )
    data = [{"labels": 0.0}] * 8
    return kind(model, args, train_dataset=data, eval_dataset=data[:6])

def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

# First, since Accelerate's global state cannot be pickled once any loader has been used.
accelerator = accelerate.Accelerator(cpu=True)
run = track_accelerate(accelerator, "accelerated", loggers=[])
model = Model(logs=False)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))
# A deep copy of an Accelerator is that Accelerator.
deep = copy.copy(accelerator), *copy.deepcopy((model, optimizer))
for other, twin, its_optimizer in (deep, saved((accelerator, model, optimizer))):
    with other.accumulate(twin):
        other.backward(twin(None)["loss"])
        its_optimizer.step()
    other.log({"twin": 1})
    other.save_state("twin")
    print("accelerator:", twin.w.item(), model.w.item(), run.global_step)
copy.copy(optimizer).step()
optimizer.step()
accelerator.log({"own": 1})

trainer = make(Model(logs=False), logging_steps=1)
track_transformers(trainer, "copied")
for make_copy in (saved, copy.deepcopy, copy.copy):
    twin = make_copy(trainer)
    twin.model = twin.model_wrapped = make_copy(copy.deepcopy(trainer.model))
    twin.train()
    make_copy(trainer.args), make_copy(trainer.callback_handler.callbacks)
    print("trainer:", twin.model.w.item(), trainer.model.w.item(), trainer.state.global_step)
trainer.log({"own": 1})

trainer = make(Model(), load_best_model_at_end=True)
track_transformers(trainer, "best")
trainer.train()
trainer.evaluate()
trainer.predict(trainer.eval_dataset)

class Replicas(torch.nn.DataParallel):
    "Without GPUs, this does what `parallel_apply` does: it starts a thread for each part."

    def forward(self, labels):
        results = []
        def work(part):
            results.append(self.module(part))
        for thread in [threading.Thread(target=work, args=[part]) for part in labels.chunk(2)]:
            thread.start()
            thread.join()
        return results[0]

class Parallel(transformers.Trainer):
    def _wrap_model(self, model, *args, **kwargs):
        return model if isinstance(model, Replicas) else Replicas(model)

def beside():
    evaluating.wait()
    sl.log_summed("beside", 1)

evaluating, older = threading.Event(), threading.Thread(target=beside, daemon=True)
older.start()

class Waiting(transformers.TrainerCallback):
    def on_prediction_step(self, *args, **kwargs):
        evaluating.set()
        older.join()

trainer = make(Model(), Parallel)
trainer.add_callback(Waiting)
track_transformers(trainer, "threads")
trainer.train()
"""


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    result = script(SCENES, cwd=folder, env=offline, timeout=240)
    assert result.returncode == 0, result.stderr
    assert "steplog:" not in result.stderr
    return folder, result.stdout.splitlines()


def test_the_best_weights_are_evaluated_at_their_step(played):
    series = stored(played[0] / "best")
    assert series["eval/w"] == series["transformers/eval_loss"] == {2: 2, 4: 4}
    assert series["test/w"] == series["transformers/test_loss"] == {2: 2}
    assert series["transformers/epoch"] == {2: 0.5, 4: 1}


def test_an_evaluations_threads_log_into_its_group_and_older_threads_do_not(played):
    series = stored(played[0] / "threads")
    assert {name: each for name, each in series.items() if "transformers/" not in name} == {
        "w": {1: 0, 2: 1, 3: 2, 4: 3},
        "seen": {1: 2, 2: 2, 3: 2, 4: 2},
        "eval/w": {2: 2, 4: 4},
        "eval/seen": {2: 6, 4: 6},
        "beside": {3: 1},
    }


def test_a_copy_of_a_trainer_trains_by_itself_and_leaves_the_run_alone(played):
    assert played[1].count("trainer: 4.0 0.0 0") == 3
    epoch = {"transformers/epoch": {0: 0}} if has_version("transformers", "5") else {}
    assert stored(played[0] / "copied") == {"transformers/own": {0: 1}} | epoch


def test_copies_of_an_accelerator_and_its_optimizer_leave_the_run_alone(played):
    assert played[1].count("accelerator: 1.0 0.0 0") == 2
    assert stored(played[0] / "accelerated") == {"accelerate/own": {1: 1}}
    assert not (played[0] / "twin/steplog.json").exists()

import io
import re
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from steplog import meters as m


class Confusion(m.BaseMeter):
    def __init__(self, n, kind="numpy"):
        zeros = {"numpy": np.zeros, "torch": torch.zeros, "jax": jnp.zeros}[kind]
        self.matrix = zeros((n, n))

    def log(self, row):
        self.matrix += self.matrix * 0 + row

    def compute(self):
        return self.matrix.tolist()

    def merge(self, other_state):
        self.matrix += other_state["matrix"]


class OwnState(Confusion):
    def state_dict(self):
        return {"matrix": self.matrix}

    def load_state_dict(self, state_dict):
        self.matrix = state_dict["matrix"]


class ExtendedState(Confusion):
    def state_dict(self):
        return {**super().state_dict(), "version": 1}


class Words(m.BaseMeter):
    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.seen = set()
        self.recent = deque(maxlen=2)
        self.length = m.AverageMeter()
        self.by_initial = defaultdict(m.SummedMeter)

    def log(self, word):
        self.counts[word] += 1
        self.seen.add(word)
        self.recent.append(word)
        self.length.log(len(word))
        self.by_initial[word[0]].log(1)

    def compute(self):
        initials = {key: meter.compute() for key, meter in self.by_initial.items()}
        return self.counts.most_common(1), self.seen, self.recent, self.length.compute(), initials

    def merge(self, other_state):
        self.counts = self.counts + other_state["counts"]
        self.seen |= other_state["seen"]
        self.recent += other_state["recent"]
        self.length.merge(other_state["length"])
        for key, state in other_state["by_initial"].items():
            self.by_initial[key].merge(state)


class Holder(m.SummedMeter):
    def __init__(self, held):
        super().__init__()
        self.held = held


def sent(data):
    return m.from_json(m.to_json(data))


def across_ranks(factory, *ranks):
    target = m.build(sent(m.blueprint(factory())))
    for values in ranks:
        meter = factory()
        for value in values:
            meter.log(value)
        m.merge_into(target, sent(meter.state_dict()), over_time=False)
    return target


def checkpointed(meter):
    file = io.BytesIO()
    torch.save(meter.state_dict(), file)
    file.seek(0)
    return type(meter).from_state_dict(torch.load(file, weights_only=True))


@pytest.mark.parametrize("kind", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("cls", [Confusion, OwnState, ExtendedState])
def test_a_meter_with_a_constructor_argument_merges(cls, kind):
    meter = across_ranks(lambda: cls(2, kind=kind), [1, 2], [], [4])
    assert meter.compute() == [[7, 7], [7, 7]]


@pytest.mark.parametrize("kind", ["numpy", "torch", "jax"])
def test_a_checkpoint_restores_the_array_type(kind):
    meter = Confusion(2, kind)
    meter.log(3)
    loaded = checkpointed(meter)
    assert (type(loaded.matrix), loaded.matrix.dtype) == (type(meter.matrix), meter.matrix.dtype)
    assert loaded.compute() == [[3, 3], [3, 3]]


def test_a_state_without_the_constructor_argument_loads():
    assert OwnState.from_state_dict(OwnState(1).state_dict()).compute() == [[0]]


def test_collections_and_nested_meters_merge_and_checkpoint():
    meter = checkpointed(across_ranks(Words, ["a", "bbbb"], ["a"]))
    meter.log("aa")
    expected = [("a", 2)], {"a", "aa", "bbbb"}, deque(["a", "aa"]), 2, {"a": 3, "b": 1}
    assert meter.compute() == expected
    assert "_init" not in meter.state_dict()


@pytest.mark.parametrize(
    "argument",
    [np.ones(2, np.float16), torch.ones(2, dtype=torch.int8), {1}, (1, 2), Counter("a")],
    ids=repr,
)
def test_an_argument_keeps_its_type(argument):
    assert repr(m.build(sent(m.blueprint(Holder(argument)))).held) == repr(argument)


def test_an_argument_may_be_a_meter():
    assert checkpointed(Holder(Confusion(1))).held.compute() == [[0]]


def test_an_integer_array_that_became_fractional_is_not_truncated():
    meter = Holder(np.zeros(1, int))
    meter.held = meter.held + 0.5
    assert checkpointed(meter).held.tolist() == [0.5]


def test_a_dataclass_with_slots_merges():
    @dataclass(slots=True)
    class Scaled(m.BaseMeter):
        scale: int
        total: int = 0

        def log(self, value):
            self.total += value

        def compute(self):
            return self.total * self.scale

        def merge(self, other_state):
            self.total += other_state["total"]

    assert checkpointed(across_ranks(lambda: Scaled(10), [1], [2])).compute() == 30


def test_what_cannot_be_rebuilt_is_named():
    with pytest.raises(TypeError, match=r"Holder .* argument 'held'.* inside __init__"):
        m.blueprint(Holder(len))
    meter = Holder(1)
    meter.scorer = len
    with pytest.raises(TypeError, match=r"attribute 'scorer'.* define state_dict"):
        m.blueprint(meter)


def test_an_unknown_class_is_never_imported():
    with pytest.raises(m.UnknownMeter, match="every rank"):
        m.build({**m.blueprint(m.SummedMeter()), "class": "collections.Counter"})


def test_a_spawned_child_names_a_class_as_its_parent_does():
    assert m.class_name(type("Mine", (), {"__module__": "__mp_main__"})) == "__main__.Mine"


def test_the_manuals_examples_run():
    page = (Path(__file__).parents[2] / "docs" / "meters.md").read_text(encoding="utf-8")
    scope = {"__name__": "manual"}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, scope)
    assert scope["a"].compute() == 0.375
    assert across_ranks(lambda: scope["Recall"](2), [(0, 0), (1, 0)], [(1, 1)]).compute() == 0.75

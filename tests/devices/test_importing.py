"""Logging where a framework is half imported, or the system cannot fork."""

import sys
from types import ModuleType

import pytest
import torch
from single import python

import steplog as sl
from steplog import devices


def test_a_type_that_was_met_during_torchs_import_is_known_after_it(monkeypatch):
    class Loss(torch.Tensor):
        pass

    value = torch.tensor(3.0).as_subclass(Loss)
    with monkeypatch.context() as importing:
        importing.setitem(sys.modules, "torch", ModuleType("torch"))
        assert not devices.is_array(value)
    assert devices.is_array(value)


@pytest.mark.parametrize("module", ["torch", "torch._C", "torch._C._autograd", "jax"])
def test_plain_values_are_logged_while_a_framework_is_half_imported(monkeypatch, module):
    class Number(float):
        pass

    monkeypatch.setitem(sys.modules, module, ModuleType(module))
    with sl.group("val") as val, sl.timed("block", "cpu"):
        sl.log_summed("n", lambda: Number(2))
    assert val.compute()["n"] == 2


def test_tensors_are_captured_on_a_system_without_fork(tmp_path):
    script = """
        import os, torch
        from steplog import devices

        del os.register_at_fork
        assert devices.capture_scalar(torch.tensor(2.0)).result() == 2
    """
    python(script, tmp_path)

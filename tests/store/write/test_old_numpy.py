"""NumPy 1 beside a pyarrow that refuses it. pyarrow goes by the version that NumPy states."""

from single import python
from versions import needs

import steplog as sl


@needs("pyarrow", "26")
def test_each_use_of_pyarrow_names_the_cure_and_no_number_is_lost(tmp_path):
    sealed = """
        import steplog as sl

        with sl.Run("run", loggers=[]) as run:
            for step in range(1, 5001):
                run.write({f"x{i}": step / 7 for i in range(10)}, step=step)
    """
    python(sealed, tmp_path)
    assert list(tmp_path.glob("run/*/*.parquet"))
    script = """
        import numpy
        numpy.__version__ = "1.26.4"
        import pytest, steplog as sl

        with sl.Run("run", loggers=[]) as run:
            run.rewind(5000)
            run.write({"x0": -1}, step=5001)
        for use in (lambda: sl.open_run("run").series("x0"), lambda: sl.load_table("run")):
            with pytest.raises(ImportError, match="pip install 'pyarrow<26'"):
                use()
    """
    assert "pip install 'pyarrow<26'" in python(script, tmp_path).stderr
    assert sl.open_run(tmp_path / "run").series("x0").values[-2:].tolist() == [5000 / 7, -1]

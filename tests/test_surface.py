from single import python

import steplog as sl

PUBLIC = """
    Audio Table Video CSVLogger JSONLLogger MLflowLogger TensorBoardLogger WandbLogger
    AverageMeter AveragedExponentMeter BaseMeter CachedLambda Callback DelayedScalar
    DistributionMeter FrequencyMeter GatherMeter Histogram Image LastMeter Logger MaxMeter MinMeter
    ProgressLogger RateMeter Run ShardSampler ShardedNormMeter StdMeter StopwatchMeter SummedMeter
    attach
    cached_lambda get_device get_rank get_world_size group initialize_distributed_training list_runs
    log logAccuracy log_accuracy log_averaged log_averaged_exponent log_dict log_distribution
    log_event_end log_event_occurence log_event_occurrence log_event_start log_gathered log_last
    log_max log_meter log_min log_rate log_sharded_norm log_std log_summed open_run replicated
    safe_round timed configure_logging get_logger load_table watch
"""


def test_the_public_names_are_exactly_these():
    assert sorted(sl.__all__) == sorted(PUBLIC.split())
    assert [name for name in sl.__all__ if not hasattr(sl, name)] == []


def test_importing_has_no_side_effects(tmp_path):
    script = """
        import logging, os, sys, threading

        def state():
            root = logging.root
            return root.level, root.handlers[:], {*root.manager.loggerDict}, sys.excepthook

        def watch(event, arguments):
            if event == "os.mkdir" or event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
                written.append(arguments[0])

        written, before = [], state()
        sys.dont_write_bytecode = True
        sys.addaudithook(watch)
        import steplog

        heavy = "torch jax pyarrow rich PIL fsspec psutil starlette uvicorn bokeh typer".split()
        heavy += ["tensorboard", "google.protobuf", "google_crc32c"]
        assert not (loaded := sys.modules.keys() & heavy), loaded
        assert threading.active_count() == 1
        assert not written, written
        assert state() == before, state()
    """
    done = python(script, tmp_path)
    assert done.stdout + done.stderr == ""


def test_a_run_works_without_any_framework(tmp_path):
    script = """
        import sys
        sys.modules.update(torch=None, jax=None)
        import steplog as sl

        with sl.Run("r") as run:
            for index in sl.ShardSampler(range(2)):
                with sl.timed("time"), sl.replicated(None):
                    sl.log_averaged("loss", index)
                sl.log_distribution("spread", [1, 2])
                run.step()
            with sl.group("val") as val:
                sl.log_gathered("rank", sl.get_rank())
            assert val.compute() == {"rank": [0]}
            assert str(run.device) == "cpu"
    """
    assert "loss" in python(script, tmp_path).stdout
    assert sl.open_run(tmp_path / "r").series("loss").values.tolist() == [0, 1]

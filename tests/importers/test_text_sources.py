import json

import numpy as np
import pytest
import typer
from versions import cli_runner

import steplog as sl
from steplog.cli.importing import import_
from steplog.importers import SourceError, convert, find_sources
from steplog.importers.text import textfiles

CLEAN = "step,loss,acc\n1,1234.5,\n2,nan,0.25\n"
LINES = '{"step": 1, "loss": 1234.5}\n{"step": 2, "loss": NaN, "acc": 0.25}\n'


def load(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    convert(*find_sources(tmp_path / name), tmp_path / "out/run", **options)
    return sl.open_run(tmp_path / "out/run")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.csv", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.txt", CLEAN.replace(",", "\t").encode("utf-16")),
        ("a.csv", "My run;;\n\nStep;loss;acc\n1;1.234,5;N/A\n;;\n2;NaN;0,25"),
        ("a.csv", 'sep=,\nstep, loss, acc,\n1.0, "1,234.5",,\nstep, loss, acc,\n2, nan, 25%,\n3,1'),
        ("a.csv", "step,name,value\n1,loss,1234.5\n2,loss,NaN\n2,acc,0.25\n"),
        ("a.csv", "step,loss,acc\n2,nan,0.25\n1,tensor(1234.5),\n"),
        ("a.csv", CLEAN.replace("0.25", "\uff10\uff0e\uff12\uff15")),
        ("a.jsonl", LINES),
        ("a.jsonl", "\ufeff" + LINES.replace("NaN", '"NaN"') + '\n{"step": 3, "lo'),
        ("a.json", "[" + LINES.replace("\n", ",", 1).replace("step", "Step", 1) + "]"),
    ],
)
def test_files_as_people_save_them_give_the_same_run(tmp_path, name, content):
    run = load(tmp_path, name, content)
    assert run.names() == ["loss", "acc"]
    assert run.series("loss").steps.tolist() == [1, 2]
    np.testing.assert_array_equal(run.series("loss").values, [1234.5, np.nan])
    assert (run.series("acc").steps.tolist(), run.series("acc").values.tolist()) == ([2], [0.25])


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("name", ["loss", "größe", "R²±€", "“é”"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_a_name_is_the_same_in_every_encoding(tmp_path, encoding, name, rows):
    text = f"step,{name}\n" + "".join(f"{step},{step / 4}\n" for step in range(rows))
    run = load(tmp_path, "a.csv", text.encode(encoding))
    assert run.names() == [name]
    assert run.series(name).values.tolist() == [step / 4 for step in range(rows)]


@pytest.mark.parametrize(("encoding", "notes"), [("utf-8", 0), ("cp1252", 1)])
def test_one_accent_at_the_end_of_a_long_file_settles_the_encoding(tmp_path, encoding, notes):
    text = "step,loss,note\n" + "".join(f"{step},1,\n" for step in range(20_000)) + "20000,1,25°"
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    result = convert(*find_sources(tmp_path / "a.csv"), tmp_path / "run")
    assert list(sl.open_run(result.dest).series("note").values) == ["25°"]
    assert ["Windows-1252" in note for note in result.notes] == [True] * notes


@pytest.mark.parametrize("zeros", [0, 4096])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_a_torn_last_character_costs_only_its_line(tmp_path, encoding, zeros):
    text = '{"step": 1, "损失": 2}\n{"step": 2, "损'
    run = load(tmp_path, "a.jsonl", text.encode(encoding)[: None if zeros else -1] + bytes(zeros))
    assert (run.names(), run.series("损失").values.tolist()) == (["损失"], [2])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "step;loss\n1;1,234\n", "line 2: .*'1,234'.*--decimal"),
        ("a.csv", "step;loss\n1;1,5\n2;1.5\n", "line 3: .*another decimal mark"),
        ("a.csv", "step,loss\n1,1,5\n", "line 2: 3 cells"),
        ("a.csv", "step,loss\n1,1\n2,#DIV/0!\n", "line 3: .*#DIV/0!"),
        ("a.csv", "step,loss\n1.5,1\n", "line 2: .*whole number"),
        ("a.csv", 'step,loss\n1,"1\n2,3\n', "line 2: .*never closed"),
        ("a.csv", "step,loss,loss\n1,1,2\n", "line 1: 2 columns"),
        ("a.csv", "n,loss\n1,1\n", "line 1: .*--step"),
        ("a.jsonl", '{"step": 1, "a": nan}\n' + LINES, "line 1: this is not JSON"),
        ("a.jsonl", LINES + "{'step': 3, 'loss': 1}\n", "line 3: this is not JSON"),
        ("a.jsonl", LINES + "Traceback\n" + LINES, "line 3: this is not JSON"),
        ("a.jsonl", '{\n  "step": 1,\n  "a": oops\n}\n', "line 3: this is not JSON"),
        ("a.jsonl", '{"step": 1, "a\n' * 2, "holds no values.*A torn line"),
        pytest.param("a.jsonl", LINES + '{"st\n' * 1001, "line 1003: this is not JSON", id="torn"),
        ("a.jsonl", '{"step": 1, "a": 1, "a": 2}\n', "line 1: .*'a' twice"),
        pytest.param("a.jsonl", '{"a":' * 40 + "1" + "}" * 40, "32 levels", id="deep"),
        pytest.param("a.jsonl", "[" * 10**6, "32 levels", id="very deep"),
        ("a.csv", "step,loss\n1,1\n2,\0\0\n", "line 3: .*binary"),
        ("a.jsonl", "", "holds no values"),
    ],
)
def test_a_doubtful_file_is_refused_and_leaves_nothing(tmp_path, name, content, message):
    with pytest.raises(SourceError, match=f"{name}.*{message}"):
        load(tmp_path, name, content)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("between", ["", "\n"])
def test_a_line_that_is_torn_anywhere_costs_only_itself(tmp_path, between):
    torn = json.dumps({"step": 3, "loss": -1.5e-9, "ok": True, "say": 'é, "}', "in": {"a": [1]}})
    for cut in range(1, len(torn)):
        (path := tmp_path / "a.jsonl").write_text(
            LINES + torn[:cut] + between + '{"step": 3, "loss": 7}\n{"step": 4, "loss": 8}\n'
        )
        result = convert(*find_sources(path), tmp_path / str(cut))
        assert (result.scalars, result.skipped[0]) == (5, "A torn line (line 3)."), cut
    assert sl.open_run(result.dest).series("loss").values.tolist()[2:] == [7, 8]


def test_an_oversized_file_is_refused(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(textfiles.MAX_BYTES + 1)
    with pytest.raises(SourceError, match="limit is 256 MiB"):
        convert(*find_sources(tmp_path / "a.csv"), tmp_path / "run")


def test_options_settle_the_step_and_the_decimal_mark(tmp_path):
    run = load(tmp_path, "a.csv", "n;loss;Wall time\n7;1,234;1800000000\n", step="n", decimal=",")
    loss = run.series("loss")
    assert (loss.steps[0], loss.values[0], loss.times[0]) == (7, 1.234, 1.8e9)


def test_a_resumed_file_hides_its_abandoned_steps(tmp_path):
    run = load(tmp_path, "a.csv", "step,loss\n1,1\n2,1\n3,1\n4,1\n2,5\n3,5\n")
    assert run.series("loss").values.tolist() == [1, 5, 5]
    assert run.series("loss", attempt=1).values.tolist() == [1] * 4


def test_the_command_imports_the_sound_logs_and_never_overwrites(tmp_path):
    load(tmp_path, "good.csv", CLEAN)
    (tmp_path / "out/run/export.csv").write_text(CLEAN)
    (tmp_path / "bad.csv").write_text("step,loss\n1,1,5\n")
    (tmp_path / "data.jsonl").write_text('{"text": "a step"}\n')
    app = typer.Typer()
    app.command()(import_)
    first = cli_runner().invoke(app, [str(tmp_path), str(tmp_path / "new"), "--json"])
    found = [(r["name"], r.get("scalars")) for r in json.loads(first.stdout)]
    assert (first.exit_code, found) == (1, [("bad", None), ("good", 3)])
    again = cli_runner().invoke(app, [str(tmp_path / "good.csv"), str(tmp_path / "new/good")])
    assert again.exit_code == 1
    assert "already holds a run" in again.stderr


@pytest.mark.parametrize(
    "text",
    [
        "2024-03-05T12:30:45.5Z",
        "2024-03-05 13:30:45.500000000+0100",
        "2024-03-05 07:30:45.50 -05",
        "20240305T180045.5+0530",
        "2024-W10-2T12:30:45.5+00:00",
    ],
)
def test_a_time_is_read_alike_on_every_python(tmp_path, text):
    run = load(tmp_path, "a.jsonl", json.dumps({"step": 1, "time": text, "loss": 2}) + "\n")
    assert run.series("loss").times.tolist() == [19_787 * 86_400 + 12 * 3600 + 30 * 60 + 45.5]

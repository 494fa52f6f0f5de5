"""`steplog sync`. The app imports this module at start, so the work is imported late."""

import contextlib
import os
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


class Service(str, Enum):
    tensorboard = "tensorboard"
    wandb = "wandb"
    mlflow = "mlflow"


def sync(
    run: Annotated[str, Argument(metavar="RUN", help="A run's folder or URL.")],
    to: Annotated[Service, Option("--to", help="Where to send it.")],
    project: Annotated[
        str | None, Option(metavar="NAME", help="The W&B project or MLflow experiment.")
    ] = None,
    id: Annotated[
        str | None, Option("--id", metavar="ID", help="The W&B or MLflow run to add to.")
    ] = None,
    dir: Annotated[
        str | None,
        Option(metavar="FOLDER", help="For event files, or the remote run's id. [default: RUN]"),
    ] = None,
    running: Annotated[
        bool, Option("--running", help="Sync a run that goes on, and has no such logger itself.")
    ] = False,
) -> None:
    """Send TensorBoard, W&B or MLflow what it lacks of a run."""
    from steplog._base.secrets import describe_masking, mask_config
    from steplog.cli.arguments import find_run, place
    from steplog.cli.errors import say
    from steplog.cli.screen import Printer
    from steplog.loggers import Logger, MLflowLogger, WandbLogger
    from steplog.reading import RunReader
    from steplog.sync.replay import replay
    from steplog.sync.tensorboard import TensorBoardTarget

    if to is Service.tensorboard and (project or id):
        raise typer.BadParameter("TensorBoard has no --project or --id. Pass --dir.")
    reader = RunReader(find_run(run, or_newest=False).run)
    shown = place(reader.path)
    if dir is None and "://" in reader.path:
        raise ValueError(
            f"{shown} is a URL. Pass --dir FOLDER for the files that a sync keeps, and the "
            "same folder each time."
        )
    if reader.status == "running" and not running:
        raise ValueError(
            f"{shown} is still running, so a logger of its own may be sending the same "
            f"rows to {to.value}. If it has none, pass --running."
        )
    folder = Path(dir or reader.path).expanduser().absolute()
    if folder.exists() and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(
            f"{folder} is not a folder that can be written. Pass --dir FOLDER for the files that a "
            "sync keeps, and the same folder each time."
        )
    config, masked = mask_config(reader.config)
    if masked and to is not Service.tensorboard:  # which is sent no config
        say(describe_masking(masked))
    # The status is read before the points, so that a run never looks finished without its end.
    status = reader.status
    if to is Service.tensorboard:
        logger: Logger = TensorBoardTarget(folder)
    elif to is Service.wandb:
        logger = WandbLogger(project, id=id, settings={"finish_timeout": 0})  # Backlogs take time.
    else:
        logger = MLflowLogger(project, run_id=id)
    # MLflow prints links of its own, and only the result belongs on stdout.
    with contextlib.redirect_stdout(sys.stderr):
        where = logger.begin_sync(folder, reader.name, config)
        sent = replay(reader, logger, status, by_point=to is Service.mlflow)
    print(Printer().clean(f"{shown}: sent {sent:,} point{'s' * (sent != 1)} to {where}"))

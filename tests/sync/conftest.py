from loggers.services.conftest import (  # noqa: F401
    _in_a_folder_of_its_own,
    _stop_wandb,
    media,
    sync,
    train,
)

"""Starting W&B's client, in the ways that its releases from 0.19 on allow."""

import contextlib
import importlib
import inspect
import io
import os
import sys
from typing import Any


def start_process(wandb: Any) -> None:
    """W&B's exception hook prints a traceback, and then calls the hook before it for another."""
    before, sys.excepthook = sys.excepthook, sys.__excepthook__
    try:
        wandb.setup()
    finally:
        theirs, sys.excepthook = sys.excepthook, before

    def hook(*error: Any) -> None:
        with contextlib.redirect_stderr(io.StringIO()):
            theirs(*error)  # It notes the exit code for the user's own W&B runs.
        before(*error)

    if theirs is not sys.__excepthook__:
        sys.excepthook = hook


def has_login(host: str, settings: Any) -> bool:
    """`wandb.login` would say no beside a run of the user's, and save its host as their default."""
    find = getattr(sys.modules.get("wandb.sdk.lib.wbauth"), "authenticate_session", None)
    quietly = {"source": "steplog", "prompt": False, "update_session": False}
    if find is not None and quietly.keys() <= inspect.signature(find).parameters.keys():
        return bool(find(host=host, **quietly))
    # An older client cannot be asked without a prompt. These are the places where it looks.
    in_netrc = importlib.import_module("requests.utils").get_netrc_auth(host)
    given = os.environ.get("WANDB_API_KEY") or settings.api_key or settings.identity_token_file
    return bool(given or in_netrc)


def ask_for_own_run(wandb: Any) -> dict[str, Any]:
    """The arguments with which `wandb.init` neither returns nor ends a run that is open."""
    if "create_new" in str(wandb.Settings.model_fields["reinit"].annotation):
        return {"reinit": "create_new"}
    if wandb.run is not None:
        raise ValueError(
            f"wandb {wandb.__version__} allows one run in a process, and one is open. Finish that "
            "one first, or upgrade with: pip install 'wandb>=0.19.10'"
        )
    return {}


def forget_start(wandb: Any, id: str) -> None:
    """W&B's process keeps the id of a failed start, and would refuse it as "in use"."""
    with contextlib.suppress(Exception):
        session = wandb.setup()
        service = session.service if hasattr(session, "service") else session.assert_service()
        service.inform_finish(id)

"""What several packages must know about older releases of NumPy and PyTorch."""

from typing import Any

import numpy as np


def check_pyarrow() -> None:
    """Raise ImportError, with the cure, if pyarrow will refuse this NumPy. It does not import it.

    pyarrow does not declare which NumPy it needs, so pip installs such a pair without a word.
    """
    if not np.__version__.startswith("1."):
        return
    from importlib import metadata

    try:
        found = metadata.version("pyarrow")
    except metadata.PackageNotFoundError:
        return
    if int(found.partition(".")[0]) >= 26:
        raise ImportError(
            f"pyarrow {found} does not work with NumPy {np.__version__}. "
            "Run: pip install 'pyarrow<26' (or upgrade to NumPy 2).",
            name="pyarrow",
        )


def gpu_uuid(cuda: Any, device: Any) -> str:
    """The UUID of one of `torch.cuda`'s devices, without "GPU-". Failing that, its index."""
    if (uuid := getattr(cuda.get_device_properties(device), "uuid", None)) is not None:
        return str(uuid)
    # torch 2.4 has it only from NVIDIA's management library.
    index = cuda._get_nvml_device_index(device)
    try:
        uuids = cuda._raw_device_uuid_nvml()
    except OSError:
        uuids = None
    return uuids[index].removeprefix("GPU-") if uuids else str(index)

"""Where work runs when the user names no device."""

import torch

from fastmlr._core import checks


def choose_device(device: str | torch.device | None, argument: str = "device") -> torch.device:
    """The named device, if this machine has it. For None, a GPU where there is one."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return checks.device(argument, device)

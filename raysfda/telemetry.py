"""Disables the telemetry of the Hugging Face Hub client, which timm uses."""

import os
import sys

_TELEMETRY_SETTING = "HF_HUB_DISABLE_TELEMETRY"
_TIMEOUT_SETTING = "HF_HUB_ETAG_TIMEOUT"
_MAX_TIMEOUT_SECONDS = 86400


def disable_hub_telemetry() -> None:
    settings: dict[str, int] = {_TELEMETRY_SETTING: True}
    # Without telemetry, the metadata request opens the connection, and a connect timeout of weeks overflows.
    timeout = os.environ.get(_TIMEOUT_SETTING, "")
    if timeout.isdecimal() and int(timeout) > _MAX_TIMEOUT_SECONDS:
        settings[_TIMEOUT_SETTING] = _MAX_TIMEOUT_SECONDS
    os.environ.update({name: str(value) for name, value in settings.items()})
    if constants := sys.modules.get("huggingface_hub.constants"):  # It reads the environment on import.
        vars(constants).update(settings)

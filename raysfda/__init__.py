"""Source-free domain adaptation. The Python interface is `raysfda.api`."""

from raysfda.telemetry import disable_hub_telemetry

__version__ = "0.1.0"

disable_hub_telemetry()

"""Libraries' telemetry is off unless the user has set it on."""

import os

_OFF = {
    "DO_NOT_TRACK": "1",
    "GX_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


def switch_off_telemetry() -> None:
    """Call it before Prefect or Great Expectations is imported."""
    for name, value in _OFF.items():
        os.environ.setdefault(name, value)

"""Finds a Gaudi card through its driver's entries in sysfs, which leaves the card free."""

import contextlib
from pathlib import Path

GENERATIONS = "gaudi2", "gaudi3"


def detect_gaudi(root: Path = Path("/")) -> str | None:
    """The generation of this machine's cards. The driver also names variants, such as GAUDI2C."""
    for path in sorted(root.glob("sys/class/accel/accel*/device/device_type")):
        with contextlib.suppress(OSError):
            name = path.read_text().lower()
            for generation in GENERATIONS:
                if name.startswith(generation):
                    return generation
    return None

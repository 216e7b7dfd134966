"""The `openvino` back end: an optimum-intel export, with OpenVINO's paged attention."""

import importlib.util
import sys

from octavo.diagnostics.errors import OctavoError

# openvino and nncf report usage through this package, starting at import, and do without if it is
# missing. Hiding it needs no consent file in the user's home.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def require(*modules: str) -> None:
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise OctavoError(
            f"This model or setting needs the openvino back end, which lacks {missing[0]}. "
            'In Octavo\'s folder, run: pip install ".[openvino]"'
        )


require("openvino")

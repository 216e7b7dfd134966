"""What INC's files do not record: the model, card and layout that they were measured on."""

from pathlib import Path

import msgspec

from octavo.diagnostics.errors import OctavoError

FORMAT = 1  # raise it only for a change that earlier releases would misread; keep reading the old


class _Versioned(msgspec.Struct):
    format: int


class Manifest(_Versioned):
    model: str
    shape: dict[str, str | int | None]
    weights_digest: str
    device: str
    prompts: int = 0
    tokens: int = 0
    # Release 0.2.0 recorded neither.
    tensor_parallel_size: int | None = None
    expert_parallel: bool | None = None


def manifest_path(dump_stats_path: str) -> Path:
    """It shares the files' prefix, so that INC moves it away with them if it measures there."""
    return Path(f"{dump_stats_path}_manifest.json")


def read_manifest(path: Path) -> Manifest | None:
    try:
        content = path.read_bytes()
        if msgspec.json.decode(content, type=_Versioned).format > FORMAT:
            raise OctavoError(f"{path} was written by a later Octavo. Upgrade, or calibrate again.")
        return msgspec.json.decode(content, type=Manifest)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise OctavoError(f"Cannot read {path}: {error}. Run `octavo calibrate` again.") from error

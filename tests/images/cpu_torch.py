"""Stands in for PyTorch's index of CPU builds, so that the tests need no registry but PyPI.

The image installs a wheel that has only that build's name and dependencies. Its containers are lent
the code, from PyPI's build for CUDA.
"""

import importlib.metadata
import sys
import zipfile

from containers import output_of

_TORCH = importlib.metadata.distribution("torch")


def make_index(folder):
    """The options with which a build uses it."""
    version = f"{_TORCH.version}+cpu"
    needs = [each for each in _TORCH.requires if not each.startswith(("nvidia", "cuda", "triton"))]
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {each}\n" for each in needs),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    (page := folder / "torch").mkdir(parents=True)
    with zipfile.ZipFile(path := page / f"torch-{version}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(f"torch-{version}.dist-info/{name}", text)
    (page / "index.html").write_text(f'<a href="{path.name}"></a>')
    return f"--volume={folder}:/index:ro", "--build-arg=TORCH_INDEX=file:///index"


def fetch_code(folder, python_version):
    """The packages to lend."""
    output_of(
        *(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder),
        *(f"--python-version={python_version}", f"torch=={_TORCH.version}"),
    )
    # It does not import without NVIDIA's libraries, which are the same for any Python.
    return [
        folder / "torch",
        folder / "torchgen",
        folder / "functorch",
        _TORCH.locate_file("nvidia"),
    ]

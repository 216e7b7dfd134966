"""llama.cpp's converter and vocabularies, from the source that `make test-slow` unpacks.

Run as a script, this converts a folder for each line of input, with the converter's own `gguf`.
"""

import contextlib
import subprocess
import sys
import traceback
from pathlib import Path

SOURCE = Path(__file__).parents[2] / ".venv/makers/llama.cpp"


@contextlib.contextmanager
def converter(log):
    """Yields a function that takes the converter's arguments."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-P", __file__]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, **options) as process:

        def convert(*arguments):
            print(*arguments, sep="\t", file=process.stdin, flush=True)
            assert process.stdout.readline() == "done\n", log.read_text()[-600:]

        yield convert


if __name__ == "__main__":
    sys.path[:0] = str(SOURCE), str(SOURCE / "gguf-py")
    import conversion
    import convert_hf_to_gguf

    def with_tiny_tokenizer(architecture, **options):
        """It knows tokenizers by a hash, and takes each family to have its usual kind."""
        kind = conversion.get_model_class(architecture.replace("Unified", ""), **options)
        conversion.base.TextModel.set_vocab = kind.set_vocab = (
            conversion.base.TextModel._set_vocab_gpt2
        )
        return kind

    conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    convert_hf_to_gguf.get_model_class = with_tiny_tokenizer
    for line in sys.stdin:
        sys.argv[1:] = line.rstrip().split("\t")
        try:
            convert_hf_to_gguf.main()
            print("done", flush=True)
        except Exception:
            traceback.print_exc()
            print("failed", flush=True)

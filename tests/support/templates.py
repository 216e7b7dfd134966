"""The gateway's view of a model that has only a tokenizer and a chat template."""

import msgspec

from octavo.gateway.served_model import ServedModel
from octavo.models.description import Description
from octavo.protocol.messages import Capacity, Ready
from support import models


def served_model(folder, template, tokenizer):
    tokenizer.save(str(folder / "tokenizer.json"))
    description = Description(
        config={},
        context_tokens=1 << 20,
        vocab_size=tokenizer.get_vocab_size(),
        eos_token_ids=[models.EOS],
        sampling_defaults={},
        chat_templates={"default": template},
        special_tokens={"bos_token": "<s>", "eos_token": "</s>"},
    )
    (folder / "description.json").write_bytes(msgspec.json.encode(description))
    return ServedModel(Ready(str(folder), Capacity(1 << 20, 16, 1 << 16), "", "", "", 1), None)

"""A one-layer Llama that recites set replies, to carry any format through a real server.

Each piece of a reply is a token of its own, from which the head predicts the next piece. Any other
token predicts a reply's first piece. Attention looks for cues in the prompt, and picks the reply.
"""

import re

import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from support import models

_HEAD_DIM = 64
_BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def _cut(reply, markers, used):
    """Into pieces that no reply has used. A marker is its real token only the first time."""
    pieces, piece = [], ""
    for unit in re.findall("|".join([*map(re.escape, markers), "(?s:.)"]), reply):
        if unit in markers and unit not in used and piece and pieces and pieces[-1] not in markers:
            pieces[-1], piece = pieces[-1] + piece, ""
            used.add(pieces[-1])
        piece += unit
        if len(piece) >= 3 and piece not in used:
            pieces.append(piece)
            used.add(piece)
            piece = ""
    if piece:
        pieces.append(pieces.pop() + piece if pieces else piece)
        used.add(pieces[-1])
    return pieces


def save(folder, replies, template=models.TEMPLATE, markers=(), context=131072):
    """`replies` maps a cue to a reply. The last cue that is in the prompt wins, or else "".

    `markers` become special tokens. Prompts take a token for each byte. A grammar that forces
    other tokens than the reply's throws the model off.
    """
    used, cues = set(), [cue for cue in replies if cue]
    chains = {cue: _cut(reply, markers, used) for cue, reply in replies.items()}
    pieces = [piece for chain in chains.values() for piece in chain]
    assert len(set(pieces)) == len(pieces) and min(map(len, pieces)) > 1, "Use longer replies."

    def spelled(piece):
        return piece if piece in markers else _BYTE_LEVEL.pre_tokenize_str(piece)[0][0]

    names = [*sorted(_BYTE_LEVEL.alphabet()), "<s>", "</s>", *map(spelled, pieces)]
    tokenizer = Tokenizer(BPE({name: n for n, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = _BYTE_LEVEL, decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *markers])
    tokenizer.add_tokens(cues)

    # The residual stream: one place for "no piece", each piece, each cue, and each cue found.
    first_cue = 1 + len(pieces)
    first_found = first_cue + len(cues)
    width = -(-(first_found + len(cues)) // 64) * 64
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=width,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=_HEAD_DIM,
        max_position_embeddings=context,
        rope_parameters={"rope_type": "default", "rope_theta": 1e12},
        bos_token_id=models.BOS,
        eos_token_id=models.EOS,
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 2:
            parameter.zero_()
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    attention, unit = model.model.layers[0].self_attn, width**-0.5  # norms scale a 1 to 1 / unit
    embedding[:, 0] = 1
    still = _HEAD_DIM // 2 - 1  # the place in a head that RoPE hardly turns
    attention.q_proj.weight[still, 0] = 16 * unit
    for n, cue in enumerate(cues):
        embedding[tokenizer.token_to_id(cue)] = torch.eye(width)[first_cue + n]
        attention.k_proj.weight[still, first_cue + n] = 12 * (n + 1) * unit
        attention.v_proj.weight[n, first_cue + n] = unit
        attention.o_proj.weight[first_found + n, n] = 1
    for cue, chain in chains.items():
        ids = [tokenizer.token_to_id(spelled(piece)) for piece in chain]
        head[ids[0], first_found + cues.index(cue) if cue else 0] = (120 if cue else 60) * unit
        for piece, token, following in zip(chain, ids, [*ids[1:], models.EOS], strict=True):
            place = 1 + pieces.index(piece)
            embedding[token] = torch.eye(width)[place]
            head[following, place] = 240 * unit
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    return folder

"""Which unknown fields to refuse: misspellings, and other APIs' fields that would change the reply.

Clients add harmless fields every month, so any other is accepted.
"""

import functools
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher
from typing import Any

# Each line has one meaning's names in our APIs, then in llama-server's, vLLM's and others'.
_SYNONYMS = [
    line.split()
    for line in """
    max_tokens max_output_tokens max_completion_tokens n_predict num_predict max_new_tokens
    messages input prompt content text input_prefix
    instructions system messages
    stop stop_sequences
    suffix input_suffix
    repetition_penalty repeat_penalty
    n n_cmpl
    top_logprobs logprobs n_probs
    tools functions
    tool_choice function_call
    parameters input_schema
    response_format text.format output_config.format output_format format json_schema schema
    schema properties
    structured_outputs.grammar grammar
    structured_outputs guided_json guided_regex guided_choice guided_grammar
    reasoning_effort reasoning.effort thinking enable_thinking think
    thinking_token_budget thinking.budget_tokens thinking_budget_tokens thinking_budget
    thinking_token_budget thinking.budget_tokens reasoning_budget_tokens reasoning_budget
    add_special_tokens add_special
    return_token_strs with_pieces
    """.strip().splitlines()
]

# Fields that change the reply unless they are off: empty, false, zero or the value given here.
_OFF: dict[str, object] = {
    name: value
    for value, names in {
        1: "n n_cmpl best_of repetition_penalty repeat_penalty typical_p typ_p tfs_z",
        -1: "top_n_sigma n_predict num_predict t_max_predict_ms adaptive_target",
        "auto": "reasoning_format",
        "left": "truncation_side",
        None: """
        presence_penalty frequency_penalty logit_bias min_tokens stop_token_ids echo ignore_eos
        include_stop_str_in_output prompt_logprobs truncate_prompt_tokens continue_final_message
        chat_template_kwargs previous_response_id conversation background

        mirostat dynatemp_range dry_multiplier xtc_probability n_indent lora input_extra
        post_sampling_probs return_tokens response_fields top_a options

        use_beam_search allowed_token_ids bad_words logits_processors logprob_token_ids
        prompt_embeds chat_template documents return_token_ids return_tokens_as_token_ids
        return_token_offsets return_prompt_text repetition_detection structural_tag
        whitespace_pattern guided_whitespace_pattern previous_input_messages watermarking

        audio web_search_options moderation mcp_servers container compaction thread
        """,
    }.items()
    for name in names.split()
}
_ON_BY_DEFAULT = {"skip_special_tokens", "add_generation_prompt", "include_reasoning"}
_NAMES = {name.partition(".")[0] for names in _SYNONYMS for name in names}
_SWITCHES = {"thinking", "enable_thinking", "think", "add_special"}  # false says something too
_IDLE = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"}
_LOOK_ALIKES = {"speed"}  # real and harmless, though a slip away from one of ours


def objection(name: str, given: Mapping[str, Any], known: Collection[str]) -> str | None:
    """Why to refuse `name`, which is in the object `given` but not among its `known` fields."""
    value = given[name]
    if name in _ON_BY_DEFAULT:
        return None if value is True else "This field is not supported here"
    if name not in _OFF and name not in _NAMES:
        # Nothing is lost with a misspelt field that has no effect.
        return None if name in _LOOK_ALIKES else misspelling(name, set(known) - _IDLE)
    if value == _OFF.get(name) or not (value or name in _SWITCHES):
        return None
    for names in _SYNONYMS:
        fields = {spelling.partition(".")[0]: spelling for spelling in names}
        if name in fields and (ours := next((field for field in fields if field in known), None)):
            return None if given.get(ours) == value else f"Use `{fields[ours]}` here"
    return "This field is not supported here"


def misspelling(name: str, known: Collection[str]) -> str | None:
    """Names the known one that differs only in case, in punctuation or by a slip of the keys."""
    if len(name) > 64:
        return None
    slips = {field: _slips(name, field) for field in known}
    meant = min(slips, key=slips.__getitem__, default="")
    allowed = 0 if min(len(name), len(meant)) < 4 else 1 if len(meant) < 10 else 2
    return f"Did you mean `{meant}`?" if meant and slips[meant] <= allowed else None


@functools.lru_cache(4096)
def _slips(typed: str, field: str) -> int:
    typed, field = (name.lower().replace("_", "").replace("-", "") for name in (typed, field))
    if (least := max(abs(len(typed) - len(field)), len(set(typed) ^ set(field)) // 2)) > 2:
        return least  # matching is slow
    matches = SequenceMatcher(None, typed, field).get_matching_blocks()
    return max(len(typed), len(field)) - sum(match.size for match in matches)

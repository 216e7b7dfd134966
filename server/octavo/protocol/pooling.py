"""How a model that generates nothing makes a vector of a text, or a score of a pair."""

from typing import Literal

from msgspec import Struct

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Function = Literal["Identity", "Tanh", "ReLU", "Sigmoid"]  # by torch's names


class Dense(Struct, frozen=True, tag=True):
    weights_file: str
    activation: Function


class Normalize(Struct, frozen=True, tag=True):
    pass


class Pooling(Struct, frozen=True):
    task: Literal["embed", "rerank"]
    modes: list[Mode] = []  # whose results are concatenated; none if the model has a classifier
    modules: list[Dense | Normalize] = []  # then, in turn
    answer_ids: list[int] = []  # the score is the first's logit, less the second's if there is one
    score_activation: Function = "Identity"
    prompts: dict[str, str] = {}  # by name
    default_prompt: str = ""
    pools_prompt: bool = True
    lowercases: bool = False
    strips: bool = False  # spaces around a text
    template: str = ""  # a chat template that lays out a query and a document

"""How a model is split among cards. INC's files are named by the number of cards alone."""

from dataclasses import dataclass
from typing import Any, Self

from octavo.backends.hpu.measurements import Nodes, mixtures_in
from octavo.diagnostics.errors import OctavoError
from octavo.models.description import Model

_EXPERT_COUNT_KEYS = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"


@dataclass(frozen=True)
class Layout:
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    expert_parallel: bool = False  # each card has some whole experts, and not a slice of all

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> Self:
        return cls(
            arguments["tensor_parallel_size"],
            arguments.get("data_parallel_size", 1),
            bool(arguments.get("enable_expert_parallel")),
        )

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size


def expert_count(model: Model) -> int | None:
    """In each mixture."""
    config = model.description.config
    config = config.get("text_config") or config
    return next((config[key] for key in _EXPERT_COUNT_KEYS if config.get(key)), None)


def check_layout(
    ranks: list[Nodes], was_expert_parallel: bool | None, layout: Layout, experts: int | None
) -> None:
    """`was_expert_parallel` is None if no manifest says, and then the files may show it."""
    mixtures = mixtures_in(ranks[0])
    held = max((len(ranks[0][name].outputs) - 1 for name in mixtures), default=experts)
    if was_expert_parallel is None:
        was_expert_parallel = bool(held and experts and held < experts)
    if layout.world_size > 1 and was_expert_parallel != layout.expert_parallel:
        raise OctavoError(
            f"The measurements were made {'with' if was_expert_parallel else 'without'} "
            "enable_expert_parallel, so experts would get other experts' scales. "
            "Give `octavo calibrate` and `octavo serve` the same --vllm-args."
        )
    share = layout.world_size if layout.expert_parallel else 1
    if mixtures and experts and held != experts / share:
        raise OctavoError(
            f"The measurements have {held} experts for each card, not {experts / share:g}. "
            "Run `octavo calibrate` for this number of cards."
        )
    if layout.data_parallel_size > 1 and not (layout.expert_parallel and _are_expanded(ranks)):
        raise OctavoError(
            "Each rank's measurements are of its slice of the model, and data_parallel_size slices "
            "it otherwise. Run several replicas, or calibrate with enable_expert_parallel and "
            f"--expand-to {layout.world_size}."
        )


def _are_expanded(ranks: list[Nodes]) -> bool:
    """Then each rank has the whole model's ranges, apart from the experts."""
    experts = tuple(mixtures_in(ranks[0]))
    shared = [name for name in ranks[0] if not name.startswith(experts)]
    return all(nodes.get(name) == ranks[0][name] for nodes in ranks for name in shared)

"""One memory budget for several models. Each then plans within its share as if it were alone."""

from pydantic import ByteSize

from octavo.backends.choice import choose_backend
from octavo.backends.plan import MemoryNeeds, size_text
from octavo.config.host import Host, inspect_host
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.diagnostics.logs import about_model
from octavo.models.source import OPENVINO_WEIGHTS


def share_memory(models: list[Settings], may_download: bool) -> list[Settings]:
    """The same settings, each with its own `memory_budget`."""
    if len(models) == 1:
        return models
    host = inspect_host(budget_bytes=models[0].memory_budget)
    shares = divide(
        host, {settings.names[0]: _needs(settings, may_download) for settings in models}
    )
    return [
        settings.model_copy(update={"memory_budget": ByteSize(share)})
        for settings, share in zip(models, shares, strict=True)
    ]


def divide(host: Host, needs: dict[str, MemoryNeeds]) -> list[int]:
    """Each gets the least that it needs, and the KV caches that can grow share the rest alike."""
    spare = host.memory_bytes - sum(need.total_bytes for need in needs.values())
    if spare < 0:
        parts = ", ".join(
            f"{size_text(need.total_bytes)} for {name}" for name, need in needs.items()
        )
        raise OctavoError(
            f"Too little memory: {size_text(host.memory_bytes)} ({host.memory_reason}) cannot "
            f"hold {parts}. Serve fewer models, or lower --kv-cache-size or --max-model-len."
        )
    # Prepared weights can be up to twice the plan's, since sensitive layers stay in bf16.
    margins = {
        name: min(need.weight_bytes, spare // len(needs))
        for name, need in needs.items()
        if not need.has_elastic_cache
    }
    growth = (spare - sum(margins.values())) // max(1, len(needs) - len(margins))
    return [need.total_bytes + margins.get(name, growth) for name, need in needs.items()]


def _needs(settings: Settings, may_download: bool) -> MemoryNeeds:
    with about_model(settings.log_label):
        backend = choose_backend(settings)
        if backend.memory_needs.weight_bytes or not may_download:
            return backend.memory_needs
        # This back end knows their size only from the files.
        if (source := backend.model.source).is_openvino_ir:
            source.fetch([OPENVINO_WEIGHTS])
        else:
            source.fetch_weights()
        return choose_backend(settings).memory_needs

"""What `octavo check` prints."""

from octavo.backends.budget import share_memory
from octavo.backends.choice import choose_backend
from octavo.backends.plan import size_text
from octavo.config.host import inspect_host
from octavo.config.settings import Settings
from octavo.diagnostics.logs import about_model
from octavo.text.prompt import Prompter
from octavo.text.template import ChatTemplate, read_template_file
from octavo.text.vocabulary import Vocabulary


def report(models: list[Settings]) -> str:
    host = inspect_host(budget_bytes=models[0].memory_budget)
    sections = []
    for settings in share_memory(models, may_download=False):
        with about_model(settings.log_label):
            sections.append(_facts(settings))
    if len(models) > 1:
        budget = f"{size_text(host.memory_bytes)} ({host.memory_reason}), for {len(models)} models"
        sections.insert(0, {"Memory budget": budget})
    return "\n\n".join(
        "\n".join(f"{subject + ':':<17}{reason}" for subject, reason in facts.items())
        for facts in sections
    )


def _facts(settings: Settings) -> dict[str, str]:
    override = settings.chat_template and read_template_file(settings.chat_template)
    backend = choose_backend(settings)
    model, facts = backend.model, {"Model": settings.model}
    if settings.served_model_name:
        facts["Names"] = ", ".join(settings.names)
    if settings.log_label and (share := settings.memory_budget):
        least = size_text(backend.memory_needs.total_bytes)
        facts["Memory"] = f"{size_text(share)} of the budget; it needs at least {least}"
    facts |= backend.plan.reasons
    if model.description.pooling:
        return facts
    templates = model.description.chat_templates
    if source := override or templates.get("tool_use") or templates.get("default"):
        template = ChatTemplate(source, model.description.special_tokens, "The chat template")
        vocabulary = Vocabulary(model.tokenizer_file)
        facts |= Prompter(template, vocabulary, model.description.eos_token_ids).summary
    return facts

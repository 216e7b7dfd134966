"""What every back end offers."""

from abc import ABC, abstractmethod
from typing import ClassVar

from octavo.backends.plan import MemoryNeeds, Plan
from octavo.config.host import Host
from octavo.config.settings import Settings
from octavo.engine.interfaces import Engine
from octavo.models.description import Model


class Backend(ABC):
    """Making one checks the settings and makes its plan. It loads no weights."""

    name: ClassVar[str]
    plan: Plan

    def __init__(self, settings: Settings, model: Model, host: Host) -> None:
        model.source.check_served_by(self.name)
        self.settings, self.model, self.host = settings, model, host
        self.stall_timeout = settings.stall_timeout

    @property
    def memory_needs(self) -> MemoryNeeds:
        """Of the host's memory, when other models share it."""
        return MemoryNeeds(self.model.source.weight_bytes())

    @abstractmethod
    def start(self) -> Engine: ...

    def prepare(self) -> None:
        """Leaves on disk whatever makes the next start quicker."""
        self.start().shutdown()

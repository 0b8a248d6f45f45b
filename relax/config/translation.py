"""A job on its way from the names that it was given in to our settings, with what happened to each."""

from dataclasses import dataclass, field
from typing import Any

from relax.config.section import flag
from relax.obstacles import Obstacles


@dataclass
class Translation:
    values: dict[str, Any] = field(default_factory=dict)
    """By name, with underscores. Once the job is translated, only our settings are left."""
    places: dict[str, str] = field(default_factory=dict)
    """The file and line of those that are from a file."""
    origins: dict[str, str] = field(default_factory=dict)
    """For a setting that the job did not state, where its value comes from."""
    not_needed: list[str] = field(default_factory=list)
    """What was left out because it cannot change the result."""
    remarks: list[str] = field(default_factory=list)
    """Other differences that the job's owner should know of."""
    refused: dict[str, tuple[Any, str]] = field(default_factory=dict)
    """What would change the result and could not be carried over: its value, and the message."""
    variables: dict[str, str] = field(default_factory=dict)
    """What was given as a flag, and belongs in the environment."""
    obstacles: Obstacles = field(default_factory=Obstacles)

    def spelt(self, name: str) -> str:
        """As the job has it. verl's keys have dots."""
        return name if name in self.places or "." in name else flag(name)

    def derive(self, name: str, value: Any, origin: str) -> None:
        """Sets what the job has not set itself."""
        if name not in self.values:
            self.replace(name, value, origin)

    def replace(self, name: str, value: Any, origin: str) -> None:
        self.values[name], self.origins[name] = value, origin

    def drop(self, name: str) -> None:
        if name in self.values:
            del self.values[name]
            self.not_needed.append(name if "." in name else flag(name))

    def refuse(self, name: str, message: str) -> None:
        place = f"{self.places[name]}: " if name in self.places and self.places[name] not in message else ""
        self.refused[name] = self.values.pop(name, None), message
        self.obstacles.add(place + message, flag(name))

    def lack(self, name: str, reason: str) -> None:
        """Refuses the value that a setting has."""
        value = self.values[name]
        shown = "" if value is True else f" {' '.join(map(str, value)) if isinstance(value, list) else value}"
        self.refuse(name, f"{self.spelt(name)}{shown} is not supported: {reason}.")

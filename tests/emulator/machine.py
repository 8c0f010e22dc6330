"""The emulated machine: its GPUs, and the state of their driver."""

import uuid
from dataclasses import dataclass
from typing import NamedTuple

from .hardware import ARCHITECTURES, Hardware

MAX_GPUS = 16


class Driver(NamedTuple):
    version: str | None  # None if it is not installed
    cuda_version: int
    has_nvml: bool = True
    starts: bool = True


DRIVERS = {
    "current": Driver("580.65.06", 13000),
    "missing": Driver(None, 0, has_nvml=False),
    "old": Driver("550.54.15", 12040),
    "broken": Driver("580.65.06", 13000, starts=False),  # upgraded, with the old kernel module still loaded
    "no-nvml": Driver("580.65.06", 13000, has_nvml=False),  # a container that was given only CUDA's library
}


class Card(NamedTuple):
    index: int  # NVML's. CUDA numbers only the visible cards.
    hardware: Hardware

    @property
    def bus(self) -> int:
        return 0x1A + self.index

    @property
    def uuid(self) -> uuid.UUID:
        return uuid.UUID(bytes=bytes([0xE0 + self.index]) * 16)


@dataclass(frozen=True)
class Machine:
    cards: list[Card]
    driver: Driver

    @classmethod
    def of(cls, arch: str, gpus: int | None = None, driver: str = "current") -> "Machine":
        """Parses an `arch` like `sm_80,sm_90`: one GPU of each kind, or `gpus` that cycle through them."""
        kinds = arch.split(",")
        if unknown := [kind for kind in kinds if kind not in ARCHITECTURES]:
            raise ValueError(f"the emulator supports {', '.join(ARCHITECTURES)}, and not {unknown[0]!r}")
        gpus = len(kinds) if gpus is None else gpus
        if not 0 <= gpus <= MAX_GPUS:
            raise ValueError(f"the emulator supports from 0 to {MAX_GPUS} GPUs, not {gpus}")
        cards = [Card(index, ARCHITECTURES[kinds[index % len(kinds)]]) for index in range(gpus)]
        return cls(cards, DRIVERS[driver])

    @property
    def gpus(self) -> int:
        return len(self.cards)

    def visible_cards(self, selection: str | None) -> list[Card]:
        """Applies CUDA_VISIBLE_DEVICES: indices or UUID prefixes, up to the first invalid entry."""
        if selection is None:
            return self.cards
        visible = []
        for entry in map(str.strip, selection.split(",")):
            named = [
                card
                for card in self.cards
                if entry == str(card.index)
                or (entry.startswith("GPU-") and f"GPU-{card.uuid}".startswith(entry))
            ]
            if len(named) != 1:
                break
            visible += named
        return visible

"""The built-in cards of cards.toml, by any of their names."""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpustream._util.sizes import MIB
from gpustream.planning.gpus.description import GpuDescription, typical_priority_range

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# A label's key, a maker's or a brand's name, and the marks of time slicing and of media engines.
_DECORATION = re.compile(r"^[\w./-]+[=:]\s*|nvidia(?:\.com/)?|tesla|geforce|-shared\b|[+.]me\b")
_PROFILE = re.compile(r"(?:mig)?[0-9]g\.[0-9]+gb$")


@dataclass(frozen=True)
class Card:
    """A kind of GPU, idle. `names` are the ones that it goes by, squashed."""

    key: str
    gpu: GpuDescription
    nvidia_smi_total_bytes: int
    names: tuple[str, ...]
    labels: tuple[str, ...] = ()

    @property
    def context_bytes(self) -> int:
        return self.gpu.total_bytes - self.gpu.free_bytes

    @property
    def model(self) -> str:
        """Such as "a100", which cards of several sizes share."""
        return _squash(self.key if self.key.startswith("rtx") else self.key.partition("-")[0])


def _squash(name: str) -> str:
    return re.sub(r"[\s_-]|mig", "", _DECORATION.sub("", name.strip().lower()))


def _read_cards() -> Iterator[Card]:
    data = tomllib.loads(Path(__file__).with_name("cards.toml").read_text(encoding="utf-8"))
    cards = [(_card(key, entry), entry.get("mig", {})) for key, entry in data["cards"].items()]
    yield from (card for card, _ in cards)
    for card, profiles in cards:
        for profile, ((sms, gib), _source) in profiles.items():
            yield _instance(card, profile, sms, round(gib * 8) * 128 * MIB)  # 9.62 is 9.625


def _card(key: str, entry: Mapping[str, Any]) -> Card:
    capability, total = entry["compute_capability"][0], entry["total_mib"][0] * MIB
    gpu = GpuDescription(
        total_bytes=total,
        free_bytes=total - entry["context_mib"][0] * MIB,
        sm_count=entry["sm_count"][0],
        compute_capability=capability,
        priority_range=typical_priority_range(capability),
        name=entry["name"],
        free_is_estimate=True,
    )
    names = tuple(map(_squash, (key, *entry.get("also_called", ()))))
    labels = tuple(entry.get("labels", ()))
    return Card(key, gpu, entry["nvidia_smi_total_mib"][0] * MIB, names, labels)


def _instance(card: Card, profile: str, sms: int, total: int) -> Card:
    # A context shrinks with the SMs: a public log has 302 MiB for 14 of an A100's, against 420.
    context_mib = round(card.context_bytes // MIB * (2 + sms / card.gpu.sm_count) / 3)
    gpu = dataclasses.replace(
        card.gpu,
        total_bytes=total,
        free_bytes=total - context_mib * MIB,
        sm_count=sms,
        name=f"{card.gpu.name} MIG {profile}",
    )
    names = tuple(name + profile for name in card.names)
    return Card(f"{card.key}-mig-{profile}", gpu, total, names)


CARDS = tuple(_read_cards())
PRESETS: Mapping[str, GpuDescription] = {card.key: card.gpu for card in CARDS}
_BY_NAME = {name: card for card in CARDS for name in card.names}
_BY_LABEL = {label: card for card in CARDS for label in card.labels}


def find_card(name: str) -> Card | None:
    """The card of exactly this name. Names that are alike belong to different cards."""
    label = re.split("[=:]", name)[-1].strip()
    return _BY_LABEL.get(label) or _BY_NAME.get(_squash(name))


def find_cut_short(start: str, total_bytes: int) -> Card | None:
    """The card whose name nvidia-smi's table has cut to `start`, if its size leaves no doubt."""
    start = _squash(start)
    found = [
        card
        for card in CARDS
        if not is_profile(card.key)
        and start.startswith(card.model)
        and any(name.startswith(start) for name in card.names)
        and abs(total_bytes / card.nvidia_smi_total_bytes - 1) < 0.03
    ]
    return found[0] if len(found) == 1 else None


def is_profile(name: str) -> bool:
    """Whether `name` ends like a MIG profile."""
    return bool(_PROFILE.search(_squash(name)))


def variants_of(name: str) -> list[str]:
    """The presets that `name` is itself a name for, though it does not say which."""
    squashed = _squash(name)
    model = _PROFILE.sub("", squashed)
    profile = squashed[len(model) :]
    return [
        card.key
        for card in CARDS
        if (model == card.model or (profile and not model))
        and card.key.partition("-mig-")[2] == profile
    ]

"""One window's change to the loop. It is far smaller than the state, and taking it again gives the same state."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from policy_state import snapshot
from policy_state.arrays import Hashes
from policy_state.window import Observation, Steering
from transforms.loop import Found, Loop


@dataclass(frozen=True)
class Step:
    seen: Observation
    steering: Steering
    ids: Hashes
    sealed_at: int

    def take(self, loop: Loop) -> Found:
        loop.recent_ids, loop.sealed_at = self.ids, self.sealed_at
        return loop.advance(self.seen, self.steering)

    def to_bytes(self) -> bytes:
        arrays = {name: value for name, value in vars(self.seen).items() if isinstance(value, np.ndarray)}
        plain = {name: value for name, value in vars(self.seen).items() if name not in arrays}
        header = {"seen": plain, "steering": vars(self.steering), "sealed_at": self.sealed_at}
        return snapshot.pack(header, arrays | {"ids": self.ids})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        header, arrays = snapshot.unpack(data)
        ids = arrays.pop("ids")
        return cls(Observation(**header["seen"] | arrays), Steering(**header["steering"]), ids, header["sealed_at"])

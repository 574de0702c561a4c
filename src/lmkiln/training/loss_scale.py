"""Dynamic loss scaling, for training in fp16."""

from dataclasses import dataclass


@dataclass
class LossScale:
    """Keeps fp16 gradients in range. At any other precision it stays 1."""

    enabled: bool
    value: float
    good_steps: int = 0

    def lower(self) -> bool:
        """Halve the scale after an overflow, or return False if that cannot help."""
        if not self.enabled or self.value <= 1:
            return False
        self.value, self.good_steps = self.value / 2, 0
        return True

    def count_good_step(self) -> None:
        self.good_steps += self.enabled
        if self.good_steps == 500:
            self.value, self.good_steps = self.value * 2, 0

"""A trained agent that carries its own recurrent state."""

from typing import Any, Protocol

import numpy as np


class Predictor(Protocol):
    def predict(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, Any]: ...


class Actor:
    """Call `act` on each observation (or batch of them), and `reset` when an episode ends."""

    def __init__(self, model: Predictor, deterministic: bool = False) -> None:
        self.model, self.deterministic = model, deterministic
        self.state: tuple[np.ndarray, ...] | None = None
        self.starts: np.ndarray | None = None

    def reset(self, rows: np.ndarray | None = None) -> None:
        """Reset the whole state, or only the batch rows where `rows` is true, such as a `VecEnv`'s `dones`."""
        if rows is None:
            self.state = self.starts = None
        else:
            self.starts = np.array(rows, bool) if self.starts is None else self.starts | np.asarray(rows, bool)

    def act(self, observation: Any, reward: Any = None, action_masks: Any = None) -> np.ndarray:
        """Return the next action. `reward` is the previous step's; only a policy with `previous_reward` needs it."""
        inputs = {"reward": reward, "action_masks": action_masks}
        kwargs = {name: value for name, value in inputs.items() if value is not None}  # not every model takes them
        action, self.state = self.model.predict(observation, self.state, self.starts, self.deterministic, **kwargs)
        self.starts = None
        return action

"""What the off-policy algorithms keep between iterations."""

import warnings
from dataclasses import dataclass
from typing import Any

from recallrl.agents.off_policy.replay import count_slot_bytes
from recallrl.agents.train_state import TrainState

MAX_CHECKPOINT_BYTES = 2**31  # half of what an archive may hold


@dataclass(eq=False)
class OffPolicyState(TrainState):
    replay: Any = None  # a `SequenceReplay`, once the model has an environment

    def start_episodes(self, *arguments: Any) -> None:
        super().start_episodes(*arguments)
        if self.replay is not None:
            self.replay.end_episodes()

    def get_replay(self) -> dict[str, Any] | None:
        if self.replay is None:
            return None
        max_count = MAX_CHECKPOINT_BYTES // count_slot_bytes(self.replay.columns)
        if max_count < len(self.replay):
            warnings.warn(f"a checkpoint has room for only the newest {max_count:,} steps of the replay", stacklevel=2)
        return self.replay.state_dict(max_count)


@dataclass(eq=False)
class DQNState(OffPolicyState):
    exploration_progress: float = 0.0
    """How far ε has decayed, from 0 to 1. Another call to `learn` does not raise it again."""

    def get_statistics(self) -> dict[str, Any]:
        return super().get_statistics() | {"exploration_progress": self.exploration_progress}

    def load_statistics(self, saved: dict[str, Any]) -> None:
        super().load_statistics(saved)
        self.exploration_progress = saved["exploration_progress"]

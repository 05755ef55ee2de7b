"""A diagonal complex state-space model."""

import math

import torch
from torch import Tensor, nn

from recallrl.common.checks import check_choice, check_counts
from recallrl.memory_cores.contract import MemoryCore, State
from recallrl.memory_cores.groups import set_group
from recallrl.memory_cores.linear import Linear
from recallrl.memory_cores.ops.scan import linear_scan

MAX_DECAY_EXPONENT = 40  # e^-40 is negligible, and subnormal numbers are slow on a CPU


class SSM(MemoryCore):
    """h_t = λ h_{t-1} + √(1 - |λ|²) B x_t and y_t = Re(C h_t), with λ = exp(-rate + i · frequency).

    :param modes: complex modes, each stored as a real pair; by default the state has `hidden_size` reals.
    :param spectrum: "linear" spaces the frequencies evenly from 0 to π, as S4D-Lin does, all with half the
        horizon as time constant: a Fourier basis that resolves exact lags. "log" spaces frequencies and
        time constants log-uniformly, which suits slow signals and gaps of unknown length.
    """

    def __init__(
        self, input_dim: int, hidden_size: int, horizon: int = 256, modes: int | None = None, spectrum: str = "log"
    ) -> None:
        super().__init__()
        self.modes = (hidden_size + 1) // 2 if modes is None else modes
        check_counts(modes=self.modes)
        check_choice("spectrum", spectrum, ["linear", "log"])
        self.output_dim = hidden_size
        if spectrum == "linear":
            frequency = torch.arange(self.modes) * math.pi / self.modes
            rate = torch.full((self.modes,), 2 / horizon)
        else:
            rate = torch.logspace(math.log10(0.5 / horizon), math.log10(0.5), self.modes)
            frequency = 2 * math.pi * rate * torch.rand(self.modes)
        self.frequency = nn.Parameter(frequency)
        # A change in frequency shifts an input's phase in proportion to the input's age.
        set_group(self, "frequency", weight_decay=False, per_step=True)
        self.log_rate = nn.Parameter(rate.log())
        set_group(self, "log_rate", weight_decay=False)  # weight decay would shorten the memory
        self.B = Linear(input_dim, 2 * self.modes, bias=False)
        self.C = Linear(2 * self.modes, hidden_size)

    def initial_state(self, batch_size: int) -> State:
        return (self.zeros(batch_size, self.modes, 2),)

    def forward(self, x: Tensor, state: State, starts: Tensor | None = None) -> tuple[Tensor, State]:
        rate = self.log_rate.exp()
        eigenvalues = _to_cartesian(rate, self.frequency)
        drive = (self.B(x) * _compute_gain(rate)).unflatten(-1, (self.modes, 2))
        states = linear_scan(eigenvalues[None, None], drive, state[0], starts, pairs=True, triton=self.triton)
        return self.C(states.flatten(2)), (states[-1],)

    def final_state(self, x: Tensor, state: State, starts: Tensor | None = None) -> State:
        """Return λ^T h_0 + √(1 - |λ|²) B Σ λ^(T - t) x_t with one matmul over time, cheap for narrow inputs."""
        if starts is not None:
            return super().final_state(x, state, starts)
        rate, lags = self.log_rate.exp(), torch.arange(len(x), -1, -1).to(x).unsqueeze(-1)
        powers = _to_cartesian((lags * rate).clamp(max=MAX_DECAY_EXPONENT), lags * self.frequency)
        sums = _to_complex(torch.tensordot(x, powers[1:], dims=([0], [0])))  # [B, D, modes]
        weights = _to_complex((self.B.weight.T * _compute_gain(rate)).unflatten(-1, (self.modes, 2)))
        decayed = _to_complex(powers[0]) * _to_complex(state[0])
        return (torch.view_as_real(decayed + (weights * sums).sum(1)),)


def _to_cartesian(decay: Tensor, angle: Tensor) -> Tensor:
    """Return exp(-decay + i · angle) as real pairs."""
    return (-decay.unsqueeze(-1)).exp() * torch.stack([angle.cos(), angle.sin()], dim=-1)


def _compute_gain(rate: Tensor) -> Tensor:
    """Return √(1 - |λ|²), repeated for both components of each pair."""
    return (-torch.expm1(-2 * rate.unsqueeze(-1))).sqrt().expand(-1, 2).flatten()


def _to_complex(pairs: Tensor) -> Tensor:
    return torch.complex(*pairs.unbind(-1))

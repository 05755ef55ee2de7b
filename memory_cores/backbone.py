"""The layers around the cores, for agents and sequence models alike."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from recallrl.common.checks import check_counts, check_dropouts
from recallrl.common.devices import check_fits, count_parameters
from recallrl.memory_cores.contract import MemoryCore, State
from recallrl.memory_cores.footprint import Footprint, count_bytes
from recallrl.memory_cores.layers import Dropout, make_layer_norm
from recallrl.memory_cores.linear import Linear
from recallrl.memory_cores.registry import make_core

MAX_UNCHECKED_SIZE = 4096  # smaller models skip the memory check, since the meta device takes a second to initialise


class Block(nn.Module):
    """x + project(core(norm(x))), then x + mlp(x). A block without a core reads the first block's memory.

    :param width: the output width, or None for the core's. The block is residual only if `input_dim` equals it.
    """

    def __init__(
        self, core: MemoryCore | None, input_dim: int, width: int | None, norm: bool, mlp: bool, dropout: float
    ) -> None:
        super().__init__()
        read_dim = 2 * input_dim if core is None else core.output_dim
        residual, width = width == input_dim, width or read_dim
        self.core = core
        self.norm = make_layer_norm(input_dim) if norm else None
        self.project = Linear(read_dim, width) if read_dim != width else None
        self.mlp = None
        if mlp:
            self.mlp = nn.Sequential(
                make_layer_norm(width), Linear(width, 2 * width), nn.GELU(), Linear(2 * width, width)
            )
        self.dropout = Dropout(dropout) if dropout else None
        self.residual, self.output_dim = residual, width
        self.state_parts = 0 if core is None else len(core.initial_state(1))

    def forward(
        self, x: Tensor, state: State, starts: Tensor | None, shared_read: Tensor | None, last_only: bool
    ) -> tuple[Tensor, State, Tensor]:
        """Return the output, the new state, and the projected output of the core."""
        core, project = self.core, self.project
        if core is None:
            assert shared_read is not None
            read = torch.cat([self._normalise(x), shared_read], dim=-1)
        else:
            if last_only and len(x) > 1:
                prefix, x = x.split(len(x) - 1)
                prefix_starts, starts = (None, None) if starts is None else starts.split(len(prefix))
                state = core.final_state(self._normalise(prefix), state, prefix_starts)
            read, state = core(self._normalise(x), state, starts)
        if project is not None:
            read = project(read)
        x = x + self._apply_dropout(read) if self.residual else self._apply_dropout(read)
        if self.mlp is not None:
            x = x + self._apply_dropout(self.mlp(x))
        return x, state, read

    def _normalise(self, x: Tensor) -> Tensor:
        return x if self.norm is None else self.norm(x)

    def _apply_dropout(self, x: Tensor) -> Tensor:
        return x if self.dropout is None else self.dropout(x)

    def footprint(self) -> Footprint:
        state = () if self.core is None else self.core.initial_state(1)
        activations = 8 * self.output_dim + (0 if self.core is None else self.core.activations_per_step())
        return Footprint(count_bytes(self.parameters()), count_bytes(state), torch.float32.itemsize * activations)


class Backbone(nn.Module):
    """`n_layers` blocks with one core type. It is called like a core, and its state concatenates theirs.

    :param residual: each block adds its core's output to its input. Without it the blocks are stacked like
        `nn.LSTM`'s layers, and `dropout` applies only between them.
    :param width: the width of residual blocks, if not `input_dim`. The first core then reads the raw input.
    :param norm: a LayerNorm before each core. With `mlp` too, a block is a pre-norm Transformer block.
    :param shared_memory: one core, in the first block, whose output the later blocks read.
    :param core_kwargs: arguments of `make_core`: `hidden_size`, `horizon` and the core's own options.
    """

    def __init__(
        self,
        core: str | type[MemoryCore],
        input_dim: int,
        n_layers: int = 1,
        *,
        residual: bool = True,
        width: int | None = None,
        norm: bool = False,
        mlp: bool = False,
        dropout: float = 0.0,
        shared_memory: bool = False,
        core_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_counts(n_layers=n_layers)
        check_dropouts(dropout=dropout)
        if (shared_memory or width) and not residual:
            raise ValueError(f"{'shared_memory' if shared_memory else 'width'} needs residual blocks")
        core_kwargs = core_kwargs or {}
        width = (width or input_dim) if residual else None
        _check_size(core, input_dim, n_layers, width, core_kwargs)

        def make_cores(core_input_dim: int) -> Iterator[MemoryCore]:
            for _ in range(1 if shared_memory else n_layers):
                yield (instance := make_core(core, core_input_dim, **core_kwargs))
                core_input_dim = width or instance.output_dim

        cores: Iterable[MemoryCore] = make_cores(input_dim)
        if mlp:  # seeded weights depend on the construction order: here, all cores before the other layers
            cores = list(cores)
        blocks = []
        for layer, block_core in zip_longest(range(1, n_layers + 1), cores):
            block_dropout = dropout if residual or layer < n_layers else 0.0
            has_norm = norm and width in (None, input_dim)  # a LayerNorm would erase most of a narrow input
            blocks.append(Block(block_core, input_dim, width, has_norm, mlp, block_dropout))
            input_dim = blocks[-1].output_dim
        self.blocks: Any = nn.ModuleList(blocks)
        self.output_dim = input_dim
        self.state_parts = sum(block.state_parts for block in blocks)
        self.n_cores = len(self.cores)

    @property
    def cores(self) -> list[MemoryCore]:
        return [block.core for block in self.blocks if block.core is not None]

    def initial_state(self, batch_size: int) -> State:
        return tuple(tensor for core in self.cores for tensor in core.initial_state(batch_size))

    def forward(
        self, x: Tensor, state: State, starts: Tensor | None = None, last_only: bool = False
    ) -> tuple[Tensor, State]:
        """With `last_only`, the output is [1, B, output_dim]: a classifier needs only the last step."""
        blocks, shared_read = self.blocks, None
        new_state: State = ()
        for layer, block in enumerate(blocks, start=1):
            block_state, state = state[: block.state_parts], state[block.state_parts :]
            # The blocks after the last core are stateless, so they need only the last step.
            x, block_state, read = block(x, block_state, starts, shared_read, last_only and layer == self.n_cores)
            new_state += block_state
            if shared_read is None:
                shared_read = read
        return x, new_state

    def footprint(self) -> Footprint:
        return Footprint.sum(block.footprint() for block in self.blocks)

    def core_sizes(self) -> dict[str, int]:
        """Return the parameter count of the cores and their projections, and the bytes of one row's state."""
        modules = [module for block in self.blocks for module in (block.core, block.project) if module is not None]
        return {"core_parameters": sum(map(count_parameters, modules)), "state_bytes": self.footprint().state}


def estimate_footprint(core: str | type[MemoryCore], input_dim: int, n_layers: int = 1, **options: Any) -> Footprint:
    """Return the footprint of a `Backbone` with these arguments, extrapolated from two layers on the meta device."""
    check_counts(n_layers=n_layers)
    with torch.device("meta"):
        first, later = (block.footprint() for block in Backbone(core, input_dim, 2, **options).blocks)
    return Footprint(*(size + (n_layers - 1) * increment for size, increment in zip(first, later, strict=True)))


def _check_size(
    core: str | type[MemoryCore], input_dim: int, n_layers: int, width: int | None, core_kwargs: dict[str, Any]
) -> None:
    sizes = [size for size in (input_dim, width, 64 * n_layers, *core_kwargs.values()) if isinstance(size, int)]
    if max(sizes) > MAX_UNCHECKED_SIZE and torch.get_default_device().type != "meta":
        options: dict[str, Any] = {"residual": bool(width), "width": width, "core_kwargs": core_kwargs}
        estimate = estimate_footprint(core, input_dim, n_layers, **options)
        check_fits(estimate.estimate_bytes(states=4, steps=1), torch.device("cpu"))

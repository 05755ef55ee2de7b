"""The linear layer of the cores and networks."""

from torch import Tensor, nn
from torch.nn import functional as F

from recallrl.memory_cores.precision import MixedPrecisionModule


class Linear(nn.Linear, MixedPrecisionModule):
    """`nn.Linear` with mixed-precision support, followed by a ReLU if `relu` is true."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True, relu: bool = False) -> None:
        super().__init__(in_features, out_features, bias)
        self.relu = relu

    def forward(self, x: Tensor) -> Tensor:
        linear = F.linear if self.training_dtype is None or not self.training else self.linear
        y = linear(x, self.weight, self.bias)
        return y.relu_() if self.relu else y

"""Lowers torch's operations to calls of the loops. A rule takes the tape, the result, and then the arguments.

An operation without a rule can still be traced: the replay returns to Python and calls torch for it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from recallrl.acceleration.cpu_jit import layouts, loops
from recallrl.acceleration.cpu_jit.layouts import apply_elementwise, copy, make_contiguous, require, split_shape
from recallrl.acceleration.cpu_jit.tape import Tape

Rule = Callable[..., None]
RULES: dict[str, Rule] = {}


def lower(tape: Tape, operation: Any, results: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Emit loops for `operation` and return True, if it is supported. In-place variants use the same rule."""
    rule = RULES.get(operation.overloadpacket.__name__.removesuffix("_"))
    tensors = [item for item in tree_leaves((results, arguments, keywords)) if isinstance(item, Tensor)]
    if rule is None or any(item.is_out for item in operation._schema.arguments):
        return False
    steps = len(tape.steps)
    try:
        require(all(tensor.dtype in layouts.SUPPORTED_DTYPES for tensor in tensors))
        rule(tape, results, *arguments, **keywords)
    except layouts.UnsupportedError:
        del tape.steps[steps:]
        return False
    return True


def register_rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


# Elementwise operations


def _make_elementwise_rule(name: str, swapped: bool = False) -> Rule:
    def lower_elementwise(tape: Tape, out: Tensor, *operands: Any, **options: Any) -> None:
        require(all(value in (1, None) for value in options.values()))  # alpha, value and rounding_mode
        if name in ("add", "sub"):
            require(operands[2:] in ((), (1,)))
            operands = operands[:2]
        is_comparison = name in ("eq", "ne", "lt", "le")
        dtype = torch.result_type(*operands) if is_comparison else out.dtype
        require(dtype.is_floating_point or all(_is_representable(operand, dtype) for operand in operands))
        require(not is_comparison or out.dtype == torch.bool)
        apply_elementwise(tape, name, out, *(operands[::-1] if swapped else operands), dtype=dtype)

    return lower_elementwise


def _is_representable(operand: Any, dtype: torch.dtype) -> bool:
    if isinstance(operand, Tensor) or dtype == torch.bool:
        return True
    return torch.iinfo(dtype).min <= operand <= torch.iinfo(dtype).max


RULES |= {name: _make_elementwise_rule(name) for name in loops.GENERIC_OPS | loops.FLOAT32_OPS}
RULES |= {
    "gt": _make_elementwise_rule("lt", swapped=True),
    "ge": _make_elementwise_rule("le", swapped=True),
    "rsub": _make_elementwise_rule("sub", swapped=True),
}


@register_rule("clamp")
def _lower_clamp(tape: Tape, out: Tensor, x: Tensor, low: Any = None, high: Any = None) -> None:
    name = "minimum" if low is None else "maximum" if high is None else "clamp"
    apply_elementwise(tape, name, out, x, *(bound for bound in (low, high) if bound is not None))


@register_rule("relu")
def _lower_relu(tape: Tape, out: Tensor, x: Tensor) -> None:
    apply_elementwise(tape, "maximum", out, x, 0)


@register_rule("threshold_backward")
def _lower_relu_backward(tape: Tape, out: Tensor, gradient: Tensor, x: Tensor, threshold: float) -> None:
    require(threshold == 0)
    apply_elementwise(tape, "relu_backward", out, gradient, x, 0)


@register_rule("masked_fill")
def _lower_masked_fill(tape: Tape, out: Tensor, x: Tensor, mask: Tensor, value: Any) -> None:
    apply_elementwise(tape, "where", out, mask, value, x)


@register_rule("logical_and")
def _lower_and(tape: Tape, out: Tensor, a: Tensor, b: Tensor) -> None:
    require(out.dtype == torch.bool)
    apply_elementwise(tape, "bitwise_and", out, a, b)


@register_rule("bitwise_not")
def _lower_not(tape: Tape, out: Tensor, x: Tensor) -> None:
    require(x.dtype == out.dtype == torch.bool)
    apply_elementwise(tape, "eq", out, x, False)


@register_rule("pow")
def _lower_power(tape: Tape, out: Tensor, x: Any, exponent: Any) -> None:
    require(not isinstance(exponent, Tensor) and exponent in (1, 2))
    apply_elementwise(tape, "mul", out, x, x if exponent == 2 else 1)


# Filling and copying


@register_rule("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
@register_rule("zeros", "zeros_like", "new_zeros", "zero")
def _lower_zeros(tape: Tape, out: Tensor, *_: Any, **options: Any) -> None:
    copy(tape, out, 0)


@register_rule("ones", "ones_like", "new_ones", "full", "full_like", "new_full", "scalar_tensor", "arange")
def _lower_constant(tape: Tape, out: Tensor, *_: Any, **options: Any) -> None:
    """The result depends on no tensor's values."""
    tape.add(values := out.clone(), is_fixed=True)
    copy(tape, out, values)


@register_rule("clone", "_to_copy", "lift_fresh_copy")
def _lower_clone(tape: Tape, out: Tensor, x: Tensor, **options: Any) -> None:
    copy(tape, out, x)


@register_rule("copy", "fill")
def _lower_overwrite(tape: Tape, out: Tensor, _: Tensor, source: Any, non_blocking: bool = False) -> None:
    copy(tape, out, source)


@register_rule("cat")
def _lower_cat(tape: Tape, out: Tensor, tensors: list[Tensor], axis: int = 0) -> None:
    tensors = [tensor for tensor in tensors if tensor.numel()]
    for destination, tensor in zip(out.split([tensor.shape[axis] for tensor in tensors], axis), tensors, strict=True):
        copy(tape, destination, tensor)


@register_rule("stack")
def _lower_stack(tape: Tape, out: Tensor, tensors: list[Tensor], axis: int = 0) -> None:
    _lower_cat(tape, out, [tensor.unsqueeze(axis) for tensor in tensors], axis)


@register_rule("roll")
def _lower_roll(tape: Tape, out: Tensor, x: Tensor, shifts: list[int], axes: Any = ()) -> None:
    require(len(axes) == 1)
    length = x.shape[axes[0]]
    _lower_cat(tape, out, list(x.tensor_split([-shifts[0] % length], axes[0]))[::-1], axes[0])


@register_rule("constant_pad_nd")
def _lower_pad(tape: Tape, out: Tensor, x: Tensor, padding: list[int], value: float = 0) -> None:
    copy(tape, out, value)
    for axis, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), start=1):
        kept = max(x.shape[-axis] + min(before, 0) + min(after, 0), 0)  # negative padding crops
        out, x = out.narrow(-axis, max(before, 0), kept), x.narrow(-axis, max(-before, 0), kept)
    copy(tape, out, x)


@register_rule("select_backward")
def _lower_select_backward(tape: Tape, out: Tensor, gradient: Tensor, _: Any, axis: int, index: int) -> None:
    copy(tape, out, 0)
    copy(tape, out.select(axis, index), gradient)


@register_rule("slice_backward")
def _lower_slice_backward(tape: Tape, out: Tensor, gradient: Tensor, _: Any, *where: int) -> None:
    copy(tape, out, 0)
    copy(tape, torch.ops.aten.slice(out, *where), gradient)


# Indexing


def _emit_indexing(tape: Tape, out: Tensor, x: Tensor, axis: int, index: Tensor, values: Any, *, by_row: bool) -> None:
    """Select `index` from `x`, or add `values` to it there. With `by_row`, each position before `axis` has its own."""
    outer, length, inner = split_shape(x, axis)
    require(x.dim() and out.is_contiguous() and (values is None or x.dtype != torch.bool))
    if values is not None and out is not x:
        copy(tape, out, x)
    if by_row:
        axis %= x.dim()
        require(index.shape[:axis] == x.shape[:axis] and index.shape[axis + 1 :] == x.shape[axis + 1 :])
        require(inner == 1 or not any(index.stride()[axis + 1 :]))
        index = index.as_strided(index.shape[: axis + 1], index.stride()[: axis + 1])
    count = index.shape[-1] if by_row else index.numel()
    indices = (make_contiguous(tape, index, torch.int64), count if by_row else 0)
    loop, source = (loops.take, x) if values is None else (loops.add_at, values)
    tape.add_loop(loop, out, make_contiguous(tape, source), indices, outer, length, count, inner)


@register_rule("index_select")
def _lower_index_select(tape: Tape, out: Tensor, x: Tensor, axis: int, index: Tensor) -> None:
    _emit_indexing(tape, out, x, axis, index, None, by_row=False)


@register_rule("gather")
def _lower_gather(tape: Tape, out: Tensor, x: Tensor, axis: int, index: Tensor, sparse_grad: bool = False) -> None:
    _emit_indexing(tape, out, x, axis, index, None, by_row=True)


@register_rule("index_add")
def _lower_index_add(tape: Tape, out: Tensor, *arguments: Any, alpha: Any = 1) -> None:
    require(alpha == 1)
    _emit_indexing(tape, out, *arguments, by_row=False)


@register_rule("scatter_add")
def _lower_scatter_add(tape: Tape, out: Tensor, x: Tensor, axis: int, index: Tensor, values: Tensor) -> None:
    require(index.shape == values.shape)
    _emit_indexing(tape, out, x, axis, index, values, by_row=True)


# Matrix multiplication and reductions


@register_rule("mm")
def _lower_mm(tape: Tape, out: Tensor, a: Tensor, b: Tensor) -> None:
    layouts.multiply(tape, out, None, a, b)


@register_rule("addmm")
def _lower_addmm(tape: Tape, out: Tensor, addend: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> None:
    require(alpha == beta == 1)
    layouts.multiply(tape, out, addend, a, b)


@register_rule("bmm")
def _lower_bmm(tape: Tape, out: Tensor, a: Tensor, b: Tensor) -> None:
    require(len(out) <= layouts.MAX_CALLS)
    for matrix, left, right in zip(out, a, b, strict=True):
        layouts.multiply(tape, matrix, None, left, right)


@register_rule("sum")
def _lower_sum(tape: Tape, out: Tensor, x: Tensor, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> None:
    if x.numel() == out.numel():
        return copy(tape, out, x.view(out.shape))
    is_count = x.dtype == torch.bool and x.numel() < 2**24  # float32 counts exactly
    require((out.dtype == torch.float32 or is_count) and out.is_contiguous() and x.numel())
    summed = sorted(axis % x.dim() for axis in axes or range(x.dim()))
    if summed != list(range(summed[0], summed[-1] + 1)):
        x, summed = x.movedim(summed, list(range(len(summed)))), list(range(len(summed)))
    x = make_contiguous(tape, x, torch.float32).flatten(summed[0], summed[-1])
    outer, length, inner = split_shape(x, summed[0])
    totals = out if out.dtype == torch.float32 else tape.allocate(out.shape, torch.float32)
    if outer == 1 and inner > 1:
        ones = tape.get_constant(1, length, torch.float32)
        layouts.multiply(tape, totals.view(1, inner), None, ones[None], x.view(length, inner))
    else:
        tape.add_loop(loops.sum_axis, totals, x, outer, length, inner)
    if totals is not out:
        copy(tape, out, totals)


@register_rule("mean")
def _lower_mean(tape: Tape, out: Tensor, x: Tensor, *arguments: Any, **options: Any) -> None:
    _lower_sum(tape, totals := tape.allocate(out.shape, out.dtype), x, *arguments, **options)
    apply_elementwise(tape, "div", out, totals, x.numel() // out.numel())


def _flatten_to_rows(tape: Tape, out: Tensor, x: Tensor, axis: int | None) -> tuple[Tensor, int, int]:
    """For an operation along the last axis, return contiguous `x`, its row count and its row length."""
    require(axis is not None and x.dtype == torch.float32 and out.is_contiguous())
    rows, width, inner = split_shape(x, axis or 0)
    require(inner == 1)
    return make_contiguous(tape, x), rows, width


@register_rule("argmax")
def _lower_argmax(tape: Tape, out: Tensor, x: Tensor, axis: int | None = None, keepdim: bool = False) -> None:
    tape.add_loop(loops.argmax, out, *_flatten_to_rows(tape, out, x, axis))


@register_rule("_log_softmax")
def _lower_log_softmax(tape: Tape, out: Tensor, x: Tensor, axis: int, half_to_float: bool) -> None:
    tape.add_loop(loops.log_softmax, out, *_flatten_to_rows(tape, out, x, axis))


@register_rule("_softmax")
def _lower_softmax(tape: Tape, out: Tensor, x: Tensor, axis: int, half_to_float: bool) -> None:
    _lower_log_softmax(tape, log_probs := tape.allocate(out.shape, out.dtype), x, axis, half_to_float)
    apply_elementwise(tape, "exp", out, log_probs)


@register_rule("_log_softmax_backward_data")
def _lower_log_softmax_backward(
    tape: Tape, out: Tensor, gradient: Tensor, log_probs: Tensor, axis: int, _: Any
) -> None:
    probabilities, correction = (tape.allocate(out.shape, out.dtype) for _ in range(2))
    totals = tape.allocate(out.narrow(axis, 0, 1).shape, out.dtype)
    _lower_sum(tape, totals, gradient, [axis])
    apply_elementwise(tape, "exp", probabilities, log_probs)
    apply_elementwise(tape, "mul", correction, probabilities, totals)
    apply_elementwise(tape, "sub", out, gradient, correction)


@register_rule("native_layer_norm")
def _lower_layer_norm(
    tape: Tape, outs: Any, x: Tensor, shape: list[int], weight: Any, bias: Any, epsilon: float
) -> None:
    require(len(shape) == 1 and weight is not None and bias is not None)
    x, rows, width = _flatten_to_rows(tape, outs[0], x, -1)
    parameters = make_contiguous(tape, weight), make_contiguous(tape, bias), tape.get_constant(epsilon, 1, x.dtype)
    tape.add_loop(loops.layer_norm, outs, x, *parameters, rows, width)


@register_rule("native_layer_norm_backward")
def _lower_layer_norm_backward(tape: Tape, outs: Any, gradient: Tensor, x: Tensor, *rest: Any) -> None:
    shape, means, scales, weight, _, output_mask = rest
    require(len(shape) == 1 and all(output_mask))
    x, rows, width = _flatten_to_rows(tape, outs[0], x, -1)
    for total in outs[1:]:
        copy(tape, total, 0)
    gradient, weight, *saved = (make_contiguous(tape, tensor) for tensor in (gradient, weight, x, means, scales))
    tape.add_loop(loops.layer_norm_backward, outs, gradient, tuple(saved), weight, rows, width)

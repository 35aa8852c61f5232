"""x[..., m, k] times weight[..., n, k], plus a bias, as contractions. Leading axes broadcast."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from mpbench.kernels.launch import Operand
from mpbench.kernels.layer import BIAS, INPUT, OUTPUT, WEIGHT, Pass, for_pytorch, strict_float32
from mpbench.kernels.layout import Axis, Loops, contiguous_strides, pack_axes

# A tensor's last axes by name, then its shape and its strides.
_View = tuple[str, tuple[int, ...], tuple[int, ...]]
_ABSENT: _View = ("", (), ())


def output_shape(x: Tensor, weight: Tensor) -> tuple[int, ...]:
    batch = (
        x.shape[:-2]
        if weight.dim() == 2
        else torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2])
    )
    return (*batch, x.shape[-2], weight.shape[-2])


def forward(run: Pass, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    a, b = run.operand(x, INPUT), run.operand(weight, WEIGHT)
    c = None if bias is None else run.operand(bias, BIAS)
    if run.on_pytorch:
        with strict_float32(x.device):
            return _pytorch_forward(
                for_pytorch(a), for_pytorch(b), c and for_pytorch(c)
            ).contiguous()
    a, b, c = a.staged(), b.staged(), c and c.staged()
    addend = _view("mn", c) if c else _ABSENT
    loops = _loops(_view("mk", a), _view("nk", b), "mn", output_shape(x, weight), addend)
    return run.contract(OUTPUT, loops, a, b, c and c.tensor)


def backward(
    ran: Pass,
    run: Pass,
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The `wanted` ones of the gradients of x, weight and bias. `ran` was the forward pass."""
    g, a, b = run.operand(gradient, OUTPUT), ran.operand(x, INPUT), ran.operand(weight, WEIGHT)
    if run.on_pytorch:
        with strict_float32(x.device):
            return _pytorch_backward(for_pytorch(g), a, b, bias, wanted)
    g, gradients = g.staged(), []
    if wanted[INPUT]:
        b = b.staged()
        loops = _loops(_view("mn", g), _view("nk", b), "mk", x.shape)
        gradients.append(run.contract(INPUT, loops, g, b))
    if wanted[WEIGHT]:
        a = a.staged()
        loops = _loops(_view("mn", g), _view("mk", a), "nk", weight.shape)
        gradients.append(run.contract(WEIGHT, loops, g, a))
    if bias is not None and wanted[BIAS]:
        gradients.append(run.bias_gradient(_loops(_ABSENT, _view("mn", g), "mn", bias.shape), g))
    return gradients


def _view(names: str, operand: Operand) -> _View:
    return names, operand.tensor.shape, operand.tensor.stride()


@lru_cache(maxsize=4096)
def _loops(
    a: _View, b: _View, out_names: str, out_shape: tuple[int, ...], bias: _View = _ABSENT
) -> Loops:
    """An axis that the output lacks is summed, so a broadcast operand's gradient is one sum."""
    views = (a, b, (out_names, out_shape, contiguous_strides(out_shape)), bias)
    batch_axes = range(-max(len(shape) for _, shape, _ in views), -2)
    groups: dict[str, list[Axis]] = {"batch": [], "rows": [], "columns": [], "terms": []}
    for name in (*batch_axes, "m", "n", "k"):
        found = [_find_axis(view, name) for view in views]
        in_a, in_b, in_out, _ = (size != 1 for size, _ in found)
        size = next((size for size, _ in found if size != 1), 1)
        group = "terms" if not in_out else "rows" if not in_b else "batch" if in_a else "columns"
        groups[group].append(Axis(size, *(stride for _, stride in found)))
    batch, rows, columns, terms = map(pack_axes, groups.values())
    return Loops(tuple(out_shape), batch, rows, columns, terms)


def _find_axis(view: _View, name: int | str) -> tuple[int, int]:
    """Its size and stride. An axis that is missing or broadcast has 1 and 0."""
    names, shape, strides = view
    if isinstance(name, str):
        if name not in names:
            return 1, 0
        name = names.index(name) - 2
    return (1, 0) if -name > len(shape) or shape[name] == 1 else (shape[name], strides[name])


def _pytorch_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dim() == 2 and (bias is None or bias.dim() == 1):
        return torch.nn.functional.linear(x, weight, bias)
    product = x @ weight.mT
    return product if bias is None else product + bias


def _pytorch_backward(
    g: Tensor, x: Operand, weight: Operand, bias: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor]:
    gradients = []
    if wanted[INPUT]:
        gradients.append((g @ for_pytorch(weight)).sum_to_size(x.tensor.shape))
    if wanted[WEIGHT]:
        left, right = g, for_pytorch(x)
        if weight.tensor.dim() == 2:
            left, right = left.flatten(end_dim=-2), right.flatten(end_dim=-2)
        gradients.append((left.mT @ right).sum_to_size(weight.tensor.shape))
    if bias is not None and wanted[BIAS]:
        gradients.append(g.sum_to_size(bias.shape).clone())
    return [gradient.contiguous() for gradient in gradients]

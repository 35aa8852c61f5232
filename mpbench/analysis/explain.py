"""Ranks a model's layers by the harm that a spec does to them, and finds the cause in each."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mpbench.analysis.findings import Finding
from mpbench.analysis.losses import Shares, Terms, operand_shares, sum_shares, underflow_share
from mpbench.analysis.passes import Batch, Observed, copied, decibels, first_tensor, noise
from mpbench.analysis.probe import Probe, divergence, routes_of
from mpbench.analysis.remedies import Remedies
from mpbench.formats import FloatFormat
from mpbench.formats.settings import PRODUCT_KINDS
from mpbench.optim.scaling import INITIAL_SCALE
from mpbench.quant.convert import copy_of, precisions_in, route_all
from mpbench.quant.precision import BASELINE, Precision
from mpbench.quant.reroute import ROUTE, Call
from mpbench.suite.entries import Entry, settings_in

_NAMES = {"input": "inputs", "weight": "weights", "bias": "biases"}
_MANY = 25  # percent of values, from which vanishing or being swallowed is taken as the cause
_WORSE_DECIBELS = 6
_LARGEST_HARM = 1e6


def explain(probe: Probe, entry: Entry, samples: int) -> Finding:
    group, model = probe.group, probe.model(entry)
    routes, counted = routes_of(model), probe.counted(model)
    names = [n for n, layer in counted.layers.items() if not set(layer.kinds).isdisjoint(routes[n])]
    plain = copy_of(model)
    route_all(plain, {})
    batch = _batch(probe, entry, model, samples)
    clean, whole = batch.run(plain, names), batch.run(model, names)
    layers = []
    with group.display.working(f"{group.subject.label}: each layer alone", len(names)) as advance:
        for name in names:
            route_all(plain, {name: routes[name]})
            study = _Study(name, plain, clean, whole, batch.run(plain, [name], keep_inputs=True))
            layers.append({"macs": counted.layers[name].macs, **study.figures(batch)})
            advance(1)
    layers.sort(key=lambda layer: -layer["harm"])
    settings = settings_in(entry.columns(), group.training)
    title = f"{group.subject.label} in {entry.label}" + f" ({settings})" * bool(settings)
    finding = {
        "kind": "explain",
        "title": title + ", training" * group.training,
        "samples": len(batch.labels),
        "loss_scale": batch.loss_scale,
        "layers": layers,
        "first_nonfinite": _first_nonfinite(whole),
    }
    return finding | Remedies(probe, entry, batch, clean).find(layers)


def _batch(probe: Probe, entry: Entry, model: nn.Module, samples: int) -> Batch:
    """In training it is a real batch, since the size of the gradients depends on it."""
    group, images = probe.group, probe.group.images
    split = images.data.train if group.training and images.data.train else images.evaluated
    count = group.schedule.batch_size if group.training else samples
    ((codes, labels),) = probe.batches(images.inputs(split.sample(count, group.seed)), count)
    batch = Batch(codes, labels, group.device, group.seed)
    if not group.training:
        return batch
    blind = any(precision.hides_overflow for precision in precisions_in(model))
    if entry.loss_scale != "dynamic" or blind:
        static = entry.loss_scale
        return replace(batch, loss_scale=static if isinstance(static, float) else 1.0)
    for halvings in range(30):  # as the dynamic scale would settle
        batch = replace(batch, loss_scale=INITIAL_SCALE / 2**halvings)
        found = batch.run(model)
        if found.whole_gradient.isfinite().all() or not found.logits.isfinite().all():
            break
    return batch


def _first_nonfinite(whole: Observed) -> str | None:
    named = [(repr(seen.name) if seen.name else "the model", seen) for seen in whole.calls]
    places = [(f"the output of {name}", seen.output) for name, seen in named]
    for name, seen in reversed(named):
        places.append((f"the gradient that enters {name}", seen.gradient))
        places.append((f"the gradient of {name}'s weights", _of_weights(whole, seen.name)))
    return next((place for place, x in places if x is not None and not x.isfinite().all()), None)


def _of_weights(observed: Observed, name: str) -> Tensor | None:
    return observed.gradients.get(f"{name}.weight".lstrip("."))


class _Operation:
    """One of a layer's operations, with its operands before and after rounding."""

    def __init__(self, call: Call, precision: Precision) -> None:
        roles = _NAMES if call.kind in PRODUCT_KINDS else ["input"]
        values = zip(roles, call.args, strict=False)
        self.precision = precision
        self.operands = {r: x.float() for r, x in values if isinstance(x, Tensor) and x.dim()}
        self.rounded = {role: precision.rounded(role, x) for role, x in self.operands.items()}
        traced = Terms.suits(call)
        self.terms = Terms(call, self.rounded["input"], self.rounded["weight"]) if traced else None

    def shares(self) -> Shares:
        found = Shares()
        for role, x in self.operands.items():
            found |= operand_shares(
                _NAMES[role], x, self.rounded[role], self.precision.format(role)
            )
        if self.terms:
            found |= sum_shares("", self.precision.forward, *self.terms.of_outputs())
        return found

    def underflows(self, role: str) -> bool:
        x, target = self.operands.get(role), self.precision.format(role)
        return x is not None and underflow_share(x, self.rounded[role], target) > 0.5


class _Study:
    """One layer, in a model where it alone is simulated, so that its inputs are exact."""

    def __init__(
        self, name: str, model: nn.Module, clean: Observed, whole: Observed, alone: Observed
    ) -> None:
        """`whole` has every layer simulated."""
        self.name, self.clean, self.whole, self.alone = name, clean, whole, alone
        calls = list(zip(*(one.calls_of(name) for one in (alone, clean, whole)), strict=False))
        ratios = [decibels(seen.output, right.output) or 0 for seen, right, _ in calls]
        # Of several calls, the one where the harm starts: those after it inherit its error.
        start = next(i for i, ratio in enumerate(ratios) if ratio <= min(ratios) + _WORSE_DECIBELS)
        self.seen, self.right, self.so_far = calls[start]
        self.layer = model.get_submodule(name)
        self.kinds = dict(getattr(self.layer, ROUTE).precisions)
        simulated = (call for call in self.seen.operations if call.kind in self.kinds)
        self.operations = [_Operation(call, self.kinds[call.kind]) for call in simulated]
        self.precision = self.operations[0].precision if self.operations else BASELINE

    @torch.no_grad()
    def figures(self, batch: Batch) -> dict[str, Any]:
        shares = Shares()
        for operation in self.operations:
            shares |= {key: max(x, shares.get(key, 0)) for key, x in operation.shares().items()}
        found: dict[str, Any] = {
            "name": self.name,
            "harm": divergence(self.alone.logits, self.clean.logits),
            "snr_alone": decibels(self.seen.output, self.right.output),
            "snr_so_far": decibels(self.so_far.output, self.right.output),
            "shares": shares,
            **self._cause(shares),
        }
        if batch.loss_scale:
            found |= self._backward(batch.loss_scale, found)
        return found

    def _cause(self, shares: Shares) -> dict[str, str]:
        """The part that makes the most noise by itself, and what goes wrong in it."""
        noises = self._noises()
        part = max(noises, key=noises.__getitem__)
        if part == "sums":
            return _cause_in_sums("", shares)
        role = next(role for role, name in _NAMES.items() if name == part)
        small = any(operation.underflows(role) for operation in self.operations)
        cause = "overflow" if shares[f"{part} overflow"] else "underflow" if small else "precision"
        return {"part": part, "cause": cause}

    def _noises(self) -> dict[str, float]:
        full, errors = self.seen.output, dict[str, float]()
        for one in self.operations:
            errors |= {
                r: max(noise(one.rounded[r], x), errors.get(r, 0)) for r, x in one.operands.items()
            }
        if full is None:  # never called, so the operands' own errors must do
            return {_NAMES[role]: error for role, error in errors.items()} | {"sums": 0}

        def rounding(*roles: str) -> Any:
            own = BASELINE.amended(**{role: self.precision.format(role) for role in roles})
            getattr(self.layer, ROUTE).precisions = dict.fromkeys(self.kinds, own)
            args, kwargs = copied(self.seen.inputs)
            return first_tensor(self.layer(*args, **kwargs))

        right = rounding()
        noises = {_NAMES[role]: noise(rounding(role), right) for role in errors}
        # The first of equals wins, so a sum is not blamed for an operand that overflowed.
        return noises | {"sums": noise(right + (full - rounding(*errors)), right)}

    def _backward(self, scale: float, forward: dict[str, Any]) -> dict[str, Any]:
        right, g = _of_weights(self.clean, self.name), self.right.gradient
        found: dict[str, Any] = {
            "harm": min(noise(self.alone.whole_gradient, self.clean.whole_gradient), _LARGEST_HARM),
            "gradient_snr_alone": decibels(_of_weights(self.alone, self.name), right),
            "gradient_snr_so_far": decibels(_of_weights(self.whole, self.name), right),
            "loss_scales": None,
        }
        if g is None or not g.any():
            return found
        target, rounded = self.precision.format("gradient"), self.precision.rounded("gradient", g)
        shares = operand_shares("gradients", g, rounded, target)
        # The layer's gradient is that of its product only where there is nothing else.
        if len(self.seen.operations) == len(self.operations) == 1 and self.operations[0].terms:
            pairs = self.operations[0].terms.of_weight_gradient(rounded)
            shares |= sum_shares("gradient ", self.precision.backward, *pairs)
        if isinstance(target, FloatFormat):
            own = (
                t for key, t in self.clean.gradients.items() if key.rpartition(".")[0] == self.name
            )
            sums = max((float(t.abs().max()) for t in own), default=0)
            found["loss_scales"] = _loss_scales(
                g / scale, sums, target, self.precision.backward.sum
            )
        worse = (found["gradient_snr_alone"] or 0) < (forward["snr_alone"] or 0) - _WORSE_DECIBELS
        if worse and shares["gradients overflow"]:
            found |= {"part": "gradients", "cause": "overflow"}
        elif worse and underflow_share(g, rounded, target) > 0.5:
            found |= {"part": "gradients", "cause": "underflow"}
        elif worse:
            found |= _cause_in_sums("gradient ", shares)
        return found | {"shares": forward["shares"] | shares}


def _cause_in_sums(prefix: str, shares: Shares) -> dict[str, str]:
    for name, least, part, cause in [
        ("products overflow", 0, "products", "overflow"),
        ("sums overflow", 0, "sums", "overflow"),
        ("products vanish", _MANY, "products", "underflow"),
        ("sums vanish", 2 * _MANY, "sums", "underflow"),
        ("terms swallowed", _MANY, "sums", "swamping"),
    ]:
        if shares.get(prefix + name, 0) > least:
            return {"part": prefix + part, "cause": cause}
    return {"part": f"{prefix}sums", "cause": "precision"}


def _loss_scales(
    g: Tensor, largest_sum: float, target: FloatFormat, total: FloatFormat | None
) -> list[int]:
    """Powers of two: from where at most 1% of the gradient's power is subnormal, up to overflow."""
    sizes = g[g != 0].abs().double().sort().values
    power = sizes.square().cumsum(0)
    small = float(sizes[int((power < power[-1] / 100).sum())])
    room = target.largest / float(sizes[-1])
    if total and largest_sum:
        room = min(room, total.largest / largest_sum)
    floor = 8 * target.smallest if target.is_fixed else target.min_normal
    return [math.ceil(math.log2(floor / small)), math.floor(math.log2(room))]

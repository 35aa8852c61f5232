"""Recomputes a folder of vectors from its manifest, in exact fractions. It imports no mpbench."""

import bisect
import itertools
import json
import math
from fractions import Fraction

import numpy as np

FLOAT32 = {"encoding": "float32", "rounding": "nearest even", "overflow": "infinity"}
FLOAT32 |= {"largest": 2.0**128 - 2.0**104, "lowest": 2.0**104 - 2.0**128}
_FLOAT32_ENCODING = {"type": "float", "fraction_bits": 23, "bias": 127}


def value_of(code, encoding):
    """Reads a finite code."""
    bits = encoding["bits"]
    if encoding["type"] == "table":
        return Fraction(encoding["values"][code])
    if encoding["type"] == "power of two":
        return Fraction(2) ** (code - encoding["bias"])
    is_negative = code >> (bits - 1)
    if encoding["type"] == "integer":
        whole = code - 2**bits if encoding["signed"] and is_negative else code
        return whole / Fraction(2) ** encoding["fraction_bits"]
    places = encoding["fraction_bits"]
    exponent, fraction = divmod(code % 2 ** (bits - 1), 2**places)
    significand = Fraction(fraction, 2**places) + (exponent > 0)
    return (-1) ** is_negative * significand * Fraction(2) ** (max(exponent, 1) - encoding["bias"])


class Padding(tuple):
    """A place outside a convolution's input, which holds the code of zero."""


class Layer:
    """One entry of a manifest, with its tensors as arrays of fractions."""

    def __init__(self, folder, entry, encodings):
        self.entry, self.encodings = entry, {"float32": _FLOAT32_ENCODING} | encodings
        self.codes, self.tensors = {}, {}
        for name, tensor in entry["tensors"].items():
            encoding = encodings[tensor["encoding"]]
            path = folder / entry["folder"] / name
            codes = [int(line, 16) for line in path.with_suffix(".memh").read_text().split()]
            array = np.load(path.with_suffix(".npy"))
            assert list(array.shape) == tensor["shape"]
            patterns = array.view(f"u{array.itemsize}").astype("int64") % 2 ** encoding["bits"]
            assert patterns.ravel().tolist() == codes
            self.codes[name] = patterns
            values = np.array([value_of(code, encoding) for code in codes], object)
            self.tensors[name] = values.reshape(array.shape)

    def check(self):
        """Checks every output, and returns how many there are."""
        followed = [tuple(index) for index in self.entry.get("followed_outputs", [])]
        for index in np.ndindex(self.tensors["output"].shape):
            self._channel = index[1 if "convolution" in self.entry["operation"]["type"] else -1]
            sums = self._terms(index)
            assert len(sums) == self.entry["sum"]["sums_for_an_output"]
            assert self._output(index, sums) == self.tensors["output"][index], index
            if index in followed:
                terms = [[self._product(*pair) for pair in pairs] for pairs in sums]
                running = [self._sum(each[: k + 1]) for each in terms for k in range(len(each))]
                assert running == self.tensors["running_sums"][followed.index(index)].tolist()
        return self.tensors["output"].size

    def rounded(self, x, stage):
        encoding = self.encodings[stage["encoding"]]
        if encoding["type"] == "table":
            values = sorted(value for value in encoding["values"] if not isinstance(value, str))
            edges = encoding["thresholds"] or [(a + b) / 2 for a, b in itertools.pairwise(values)]
            place = bisect.bisect_left(edges, x)
            is_tie = place < len(edges) and edges[place] == x
            return Fraction(values[place + (is_tie and (place - values.index(0)) % 2)])
        step = Fraction(2) ** -encoding["fraction_bits"]
        if encoding["type"] == "float":
            exponent = abs(x.numerator).bit_length() - x.denominator.bit_length()
            exponent -= abs(x) < Fraction(2) ** exponent
            step *= Fraction(2) ** max(exponent, 1 - encoding["bias"])
        rule = {"nearest even": round, "toward zero": math.trunc}[stage["rounding"]]
        result = rule(x / step) * step
        lowest, largest = Fraction(stage["lowest"]), Fraction(stage["largest"])
        if stage["overflow"] == "wraps":
            return (result - lowest) % (-2 * lowest) + lowest
        assert stage["overflow"] == "saturates" or lowest <= result <= largest
        return min(max(result, lowest), largest)

    def _terms(self, index):
        """Lists the sums of one output. A term is where its input and its weight lie."""
        operation = self.entry["operation"]
        shape = self.tensors["weight"].shape
        if operation["type"] == "matrix product":
            *batch, row, column = index
            weight_batch = batch[len(batch) + 2 - len(shape) :]
            channels, taps = shape[-1], [()]

            def place(k, tap):
                return (*batch, row, k), (*weight_batch, column, k)
        else:
            channels, taps = self._group_channels, list(np.ndindex(shape[2:]))

            def place(k, tap):
                return self._place_in_convolution(index, k, tap)

        block = self.entry["block"]
        if not block:
            assert self.entry["order_of_terms"][0] == "channel"
            return [[place(k, tap) for k in range(channels) for tap in taps]]
        assert self.entry["order_of_terms"][-1] == "channel in block"
        block = min(block, channels)
        return [
            [place(k, tap) if k < channels else (None, None) for k in range(first, first + block)]
            for first in range(0, channels, block)
            for tap in taps
        ]

    @property
    def _group_channels(self):
        return self.tensors["input"].shape[1] // self.entry["operation"]["groups"]

    def _place_in_convolution(self, index, k, tap):
        operation = self.entry["operation"]
        sample, channel, *pixel = index
        group, in_group = divmod(channel, self.tensors["output"].shape[1] // operation["groups"])
        summed = group * self._group_channels + k
        reach = np.multiply(tap, operation["dilation"])
        if operation["type"] == "convolution":
            read = np.multiply(pixel, operation["stride"]) + reach - operation["padding_before"]
            weight, is_skipped = (channel, k, *tap), False
        else:
            read, rest = np.divmod(np.add(pixel, operation["padding"]) - reach, operation["stride"])
            weight, is_skipped = (summed, in_group, *tap), rest.any()
        is_inside = (read >= 0).all() and (read < self.tensors["input"].shape[2:]).all()
        if is_inside and not is_skipped:
            return (sample, summed, *read), weight
        if operation["type"] == "convolution" and self.entry["product"]["type"] == "table":
            return Padding((sample, summed, *read)), weight
        return None, weight

    def _beside(self, name, part, place, default):
        """Finds the scale or the zero point of one element."""
        if f"{name}_{part}" not in self.tensors:
            return default
        tensor = self.tensors[f"{name}_{part}"]
        if tensor.ndim == 1:  # by output channel
            return tensor[self._channel]
        place, block = list(place), self.entry["block"] or math.inf
        kind = self.entry["operation"]["type"]
        axis = {"matrix product": -1, "transposed convolution": int(name == "input")}.get(kind, 1)
        channels = self.tensors[name].shape[axis] if axis < 0 else self._group_channels
        group, channel = divmod(place[axis], channels)
        place[axis] = group * max(math.ceil(channels / block), 1) + int(channel // block)
        return tensor[
            tuple(i if size > 1 else 0 for i, size in zip(place, tensor.shape, strict=True))
        ]

    def _product(self, at_input, at_weight):
        product = self.entry["product"]
        if at_input is None:
            return 0
        x_zero = self._beside("input", "zero_point", at_input, 0)
        w_zero = self._beside("weight", "zero_point", at_weight, 0)
        x = x_zero if isinstance(at_input, Padding) else self.tensors["input"][at_input]
        w = self.tensors["weight"][at_weight]
        exact = (x - x_zero) * (w - w_zero)
        if product["type"] == "table":
            return exact + self.tensors["products"][int(x), int(w)] - x * w
        return exact if product["type"] == "exact" else self.rounded(exact, product)

    def _sum(self, terms, bias=0):
        stage = self.entry["sum"]
        kind, run = stage["type"], stage.get("run")
        if kind == "exact":
            return self.rounded(sum(terms) + bias, stage)

        def add(a, b):
            return self.rounded(a + b, stage)

        def in_order(items):
            total = 0
            for item in items:
                total = add(total, item)
            return total

        def pairwise(items):
            half = len(items) // 2
            return add(pairwise(items[:half]), pairwise(items[half:])) if half else items[0]

        if kind == "kahan":
            total = error = 0
            for term in terms:
                corrected = add(term, -error)
                earlier, total = total, add(total, corrected)
                error = add(add(total, -earlier), -corrected)
            return add(total, bias)
        if run:
            runs = [(terms[i : i + run] + [0] * run)[:run] for i in range(0, len(terms), run)]
            terms = list(map(pairwise if kind == "tree" else in_order, runs))
        return add(in_order(terms), bias)

    def _output(self, index, sums):
        channel = self._channel
        bias = self.tensors["bias"][channel] if self.entry["bias"] else 0
        terms = [[self._product(*pair) for pair in pairs] for pairs in sums]
        if not {"input_scale", "weight_scale"} & self.tensors.keys():
            return self._sum(terms[0], bias)
        totals = list(map(self._sum, terms))
        if "sums" in self.tensors:
            assert totals == [self.tensors["sums"][index]]
        if "requantisation" in self.entry:
            return self._requantised(totals[0] + bias, channel)
        out = 0
        for total, pairs in zip(totals, sums, strict=True):
            scale = 1
            for pair in [pair for pair in pairs if pair[0] is not None][:1]:
                for name, place in zip(("input", "weight"), pair, strict=True):
                    scale *= self._beside(name, "scale", place, 1)
                    scale *= self._beside(name, "tensor_scale", place, 1)
            scaled = self.rounded(total * self.rounded(scale, FLOAT32), FLOAT32)
            out = self.rounded(out + scaled, FLOAT32)
        return self.rounded(out + bias, FLOAT32)

    def _requantised(self, total, channel):
        rule = self.entry["requantisation"]
        assert rule["roundings"] == 1
        ratio = self.tensors["multiplier"][channel] * 2 ** (self.tensors["shift"][channel] - 31)
        scales = self.tensors["input_scale"].item() * self.tensors["weight_scale"][channel]
        assert abs(ratio * self.tensors["output_scale"][0] / scales - 1) < 2**-30
        code = math.floor(total * ratio + Fraction(1, 2)) + self.tensors["output_zero_point"][0]
        return min(max(code, rule["lowest"]), rule["highest"])


def read_layers(folder):
    """Returns the layers of a folder of vectors."""
    manifest = json.loads((folder / "manifest.json").read_text())
    return [Layer(folder, entry, manifest["encodings"]) for entry in manifest["layers"]]

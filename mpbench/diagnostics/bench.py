"""Times simulated work against PyTorch's float32, through the public API."""

import copy
import math
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

import mpbench
from mpbench.diagnostics.timing import Comparison, Stopwatch, Work
from mpbench.errors import InputError
from mpbench.formats import parse_format
from mpbench.kernels.cuda import PlainCudaBackend
from mpbench.kernels.launch import using_backend
from mpbench.models.timm_models import TimmModel
from mpbench.ops.float32 import strict_float32

Shape = tuple[int, int, int]  # of a matrix product: its rows, terms and columns
Targets = dict[str, tuple[float, float]]

PRODUCT = (1024, 576, 1024)
GPU_PRODUCT = (8192, 4608, 8192)
RESNET = "resnet18.a1_in1k"
MOBILENET = "mobilenetv3_small_100.lamb_in1k"
MOBILENETS = ("mobilenetv2_100.ra_in1k", MOBILENET)
_IMAGE_SIZE = (3, 224, 224)
_CLASSES = 1000
_LOSS_SCALE = 1024
_OUTLIER = 20

# How many times slower than float32 each spec may be on a CPU with AVX2, and the aim.
_PRODUCT_TARGETS: Targets = {
    **dict.fromkeys(["e4m2", "e5m10", "e8m7"], (5, 3)),
    "e4m3fn/fp16": (4, 3),
    "e4m3fn/e6m5:sr": (25, 12),
    "e5m10:sr": (16, 10),
    "e8m15:rz": (60, 25),
    "int8/int32": (1.8, 0.8),
    "int8/int16": (4, 2),
    "mxfp4/fp16": (5, 3),
}
_MOBILE_TARGETS: Targets = {
    "e5m10": (2.3, 1.5),
    **dict.fromkeys(["int8", "mxfp4", "nvfp4"], (2, 1.3)),
    "int8/int32": (2.5, 1.5),
    "e4m3fn:scaled/h100": (4, 2.5),
    "mxfp4/fp16": (5, 3),
}
# The formats that are timed with /fp32, where PyTorch makes the sums.
_ON_PYTORCH = (
    *("e4m3fn", "e4m3:bias9", "binary8p4", "fixed8.4", "int8", "uint8", "e4m3fn:scaled"),
    *("fp8-hybrid", "bfp8", "mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e3m2", "mxfp6_e2m3", "mxfp4"),
    *("mxint8", "nvfp4", "uint8row", "uint4row"),
)
_CODEBOOK = "bench_codebook"  # of 256 values, as a user might register
_RESNET_TARGETS: Targets = {
    "e5m10": (2.5, 1.5),
    "int8/int32": (1.6, 1),
    "mxfp4/fp16": (4, 2),
    **dict.fromkeys(["posit8/fp32", "nf4", f"{_CODEBOOK}/fp32"], (2, 1.3)),
    **dict.fromkeys(["int8/mitchell/int32", "e4m3fn/exact", "e5m10:tree16"], (10, 4)),
    **dict.fromkeys(["posit8", "fp16/mi300"], (25, 8)),
}
_AVX512_ALLOWANCE = 1.4  # times the limits, which were set for AVX2
_PEAK_RESET = Path("/proc/self/clear_refs")


@dataclass(frozen=True)
class Benchmark:
    """The measurements of `mpbench bench`.

    Attributes:
        stopwatch: Times the work. It holds the device and the number of rounds.
        pretrained: Whether to fetch the models' weights.
    """

    stopwatch: Stopwatch
    pretrained: bool

    def run(self) -> Iterator[Comparison]:
        """Yields each comparison as soon as it is measured."""
        torch.manual_seed(0)
        with strict_float32(self.stopwatch.device):
            for comparison in self._main_targets():
                yield self._with_limits_of_device(comparison)
            yield from self._other_formats()
            if self._on_cpu:
                yield from self._cpu_only()
            else:
                yield from self._gpu_only()

    @property
    def _on_cpu(self) -> bool:
        return self.stopwatch.device.type == "cpu"

    def _with_limits_of_device(self, comparison: Comparison) -> Comparison:
        """Widens a limit for AVX-512, and removes it on a GPU."""
        if not self._on_cpu:
            return replace(comparison, at_most=None, aim=None)
        if comparison.at_most and torch.backends.cpu.get_cpu_capability() == "AVX512":
            return replace(comparison, at_most=comparison.at_most * _AVX512_ALLOWANCE)
        return comparison

    def _main_targets(self) -> Iterator[Comparison]:
        for spec, (at_most, aim) in _PRODUCT_TARGETS.items():
            yield replace(self._product(spec, PRODUCT), at_most=at_most, aim=aim)
        small_product = self._product("e5m10", (64, 128, 96), repeat=50)
        yield replace(small_product, at_most=5, aim=3)
        yield replace(self._rounding(), at_most=1.5, aim=1.1)
        mpbench.register_format(_CODEBOOK, values=2 * torch.linspace(-1, 1, 256) ** 3)
        for spec, (at_most, aim) in _RESNET_TARGETS.items():
            yield replace(self._model(RESNET, batch_size=8, spec=spec), at_most=at_most, aim=aim)
        yield replace(self._model(RESNET, batch_size=8, training=True), at_most=6, aim=4)
        for name in MOBILENETS:
            mobile = partial(self._model, name, batch_size=8, repeat=2)
            for spec, (at_most, aim) in _MOBILE_TARGETS.items():
                yield replace(mobile(spec=spec), at_most=at_most, aim=aim)
            yield replace(mobile(ops="all"), at_most=4, aim=2.5)
            yield replace(mobile(spec="fp8-hybrid/e6m9", training=True), at_most=4, aim=2.5)

    def _other_formats(self) -> Iterator[Comparison]:
        for spec in ("fp16/a100", "e4m3fn/h100"):
            yield replace(self._product(spec, PRODUCT), at_most=15 if self._on_cpu else None)
        for operands in _ON_PYTORCH:
            comparison = self._model(RESNET, batch_size=8, spec=f"{operands}/fp32")
            yield replace(comparison, at_most=2 if self._on_cpu else None)

    def _cpu_only(self) -> Iterator[Comparison]:
        yield self._model(RESNET, batch_size=1, repeat=3)
        yield self._model(MOBILENET, batch_size=1, repeat=3)
        if torch.get_num_threads() > 1:
            yield self._second_thread()
        for spec in ("e4m2", "e5m10", "e8m7"):
            yield from self._hard_data(spec)
        yield self._more_rows()
        if _PEAK_RESET.exists():
            yield _peak_memory()
        if find_spec("apytypes"):
            yield self._apytypes()

    def _gpu_only(self) -> Iterator[Comparison]:
        for spec in ("e4m2", "e5m10"):
            yield self._product(spec, GPU_PRODUCT)
            with using_backend("cuda", PlainCudaBackend()):
                untiled = self._product(spec, PRODUCT)
            yield replace(untiled, work=f"{untiled.work}, one thread an output")
        yield self._model(RESNET, batch_size=128)
        yield self._model(MOBILENET, batch_size=128)
        yield self._model(RESNET, batch_size=64, training=True)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.stopwatch.device)

    def _factors(self, shape: Shape) -> tuple[Tensor, Tensor]:
        rows, terms, columns = shape
        return self._random(rows, terms), self._random(terms, columns)

    def _matmul(self, spec: str, shape: Shape) -> Work:
        a, b = self._factors(shape)
        if spec == "int8/int16":  # one outlier for each scale makes codes that seldom saturate it
            a[:, 0] = b[1] = _OUTLIER
        return partial(mpbench.matmul, a, b, spec)

    def _float32_matmul(self, shape: Shape) -> Work:
        a, b = self._factors(shape)
        return partial(torch.mm, a, b)

    def _product(self, spec: str, shape: Shape, repeat: int = 3) -> Comparison:
        float32_matmul = self._float32_matmul(shape)
        seconds, float32_seconds = self.stopwatch.in_turns(
            self._matmul(spec, shape), float32_matmul, repeat=repeat
        )
        size = "x".join(map(str, shape))
        against = "torch.mm" if self._on_cpu else "cuBLAS"
        ratio = seconds / float32_seconds
        return Comparison(f"{size} in {spec}", against, ratio, _mac_rate(shape, seconds))

    def _rounding(self) -> Comparison:
        x = self._random(2**25)
        rounding = partial(mpbench.quantize, x, "e4m2")
        seconds, clone_seconds = self.stopwatch.in_turns(rounding, x.clone, repeat=2)
        rate = f"{x.numel() / seconds / 1e9:.2f} G values/s"
        return Comparison("Rounding 2^25 values to e4m2", "clone", seconds / clone_seconds, rate)

    def _model(
        self,
        name: str,
        batch_size: int,
        training: bool = False,
        repeat: int = 1,
        spec: str = "e5m10",
        ops: str | None = None,
    ) -> Comparison:
        model, note = self._load(name)
        model.to(self.stopwatch.device).train(training)
        images = self._random(batch_size, *_IMAGE_SIZE)
        step = _training_step if training else _inference
        simulated_step = step(mpbench.convert(model, spec, ops=ops), images)
        float32_step = step(copy.deepcopy(model), images)
        seconds, float32_seconds = self.stopwatch.in_turns(
            simulated_step, float32_step, repeat=repeat
        )
        family = name.partition(".")[0].removesuffix("_100")
        kind = "training" if training else "inference"
        with_ops = f" with ops={ops}" if ops else ""
        work = f"{family} {kind}, batch {batch_size}, {spec}{with_ops}{note}"
        rate = f"{batch_size / seconds:,.1f} images/s"
        return Comparison(work, "float32", seconds / float32_seconds, rate)

    def _load(self, name: str) -> tuple[nn.Module, str]:
        """Returns a timm model, and a note for its row if its weights are random.

        The weights matter, since they decide how many activations are zero.
        """
        if self.pretrained:
            with suppress(InputError):
                return TimmModel(name).pretrained(), ""
        return TimmModel(name).create(_IMAGE_SIZE, _CLASSES), " (random weights)"

    def _second_thread(self) -> Comparison:
        """Measures the speed-up of a product from one thread to two."""
        product = self._matmul("e5m10", PRODUCT)
        threads_before = torch.get_num_threads()
        seconds: dict[int, list[float]] = {1: [], 2: []}  # by the number of threads
        for _ in range(3):
            for threads in seconds:
                torch.set_num_threads(threads)  # waking a thread is not part of the work
                seconds[threads] += self.stopwatch.in_turns(product)
        torch.set_num_threads(threads_before)
        speed_up = min(seconds[1]) / min(seconds[2])
        return Comparison("e5m10 product on one thread", "two threads", speed_up, at_least=1.8)

    def _hard_data(self, spec: str) -> Iterator[Comparison]:
        """Times products full of the values that could push a kernel off its fast path."""
        target = parse_format(spec).element
        a, b = self._factors(PRODUCT)
        high = math.sqrt(target.largest)
        low = math.sqrt(target.min_normal) / 2
        hard_factors = {
            # With one sign the sums stay infinite, and never settle as NaN.
            "overflow": (a.abs() * high, b.abs() * high),
            "NaN": (a, b.masked_fill(torch.rand_like(b) < 0.002, math.nan)),
            "subnormals": (a * low, b * low),
        }
        ordinary = partial(mpbench.matmul, a, b, spec)
        hard = [partial(mpbench.matmul, *factors, spec) for factors in hard_factors.values()]
        ordinary_seconds, *hard_seconds = self.stopwatch.in_turns(ordinary, *hard)
        for kind, seconds in zip(hard_factors, hard_seconds, strict=True):
            work = f"{spec} product full of {kind}"
            yield Comparison(work, "usual data", seconds / ordinary_seconds, at_most=3)

    def _more_rows(self) -> Comparison:
        """Measures how a product's time grows with ten times the rows."""
        rows, terms, columns = PRODUCT
        large = self._matmul("e5m10", (10 * rows, terms, columns))
        large_seconds, seconds = self.stopwatch.in_turns(large, self._matmul("e5m10", PRODUCT))
        return Comparison(
            "e5m10 product, ten times the rows", "usual size", large_seconds / seconds
        )

    def _apytypes(self) -> Comparison:
        """Times the APyTypes library on part of the product, and scales that to the whole."""
        from apytypes import APyFloatAccumulatorContext, APyFloatArray

        rows, terms, columns = PRODUCT
        few_rows = 32  # the whole product would take a minute
        shape = (few_rows, terms, columns)
        a, b = (
            APyFloatArray.from_array(x.numpy(), exp_bits=4, man_bits=2)
            for x in self._factors(shape)
        )
        with APyFloatAccumulatorContext(exp_bits=4, man_bits=2):
            seconds, float32_seconds = self.stopwatch.in_turns(
                lambda: a @ b, self._float32_matmul(PRODUCT)
            )
        ratio = seconds * rows / few_rows / float32_seconds
        work = f"APyTypes in e4m2, scaled from {few_rows} rows"
        return Comparison(work, "torch.mm", ratio, _mac_rate(shape, seconds))


def _mac_rate(shape: Shape, seconds: float) -> str:
    return f"{math.prod(shape) / seconds / 1e9:,.2f} GMAC/s"


def _inference(model: nn.Module, images: Tensor) -> Work:
    def infer() -> None:
        with torch.no_grad():
            model(images)

    return infer


def _training_step(model: nn.Module, images: Tensor) -> Work:
    labels = torch.arange(len(images), device=images.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)  # every step sees the same weights

    def step() -> None:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        (loss * _LOSS_SCALE).backward()
        optimizer.step()

    return step


def _peak_memory() -> Comparison:
    peak = _in_new_process("e5m10")
    float32_peak = _in_new_process(spec=None)
    work = "resnet18 peak memory, batch 64, e5m10"
    return Comparison(work, "float32", peak / float32_peak, f"{peak / 2**20:.0f} MiB", at_most=1.5)


def _in_new_process(spec: str | None) -> int:
    """Measures `_peak_bytes` in a process that has no freed memory to reuse."""
    with ProcessPoolExecutor(
        max_workers=1, mp_context=multiprocessing.get_context("spawn")
    ) as process:
        return process.submit(_peak_bytes, spec).result()


def _peak_bytes(spec: str | None) -> int:
    """Returns the most that a model and one batch add to the memory of a Linux process."""
    _PEAK_RESET.write_text("5")  # Linux's code for resetting the peak
    before = _status_bytes("VmRSS")
    model = TimmModel(RESNET).create(_IMAGE_SIZE, _CLASSES).eval()
    if spec:
        model = mpbench.convert(model, spec)
    with torch.no_grad():
        model(torch.randn(64, *_IMAGE_SIZE))
    return _status_bytes("VmHWM") - before


def _status_bytes(field: str) -> int:
    """Reads a line such as "VmRSS: 1234 kB" from this process's status."""
    _, _, rest = Path("/proc/self/status").read_text().partition(f"{field}:")
    return 1024 * int(rest.split()[0])

"""Turns the attributes that convolutions and pools share into a `SlidingWindow`."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpurt import dims, errors
from gpurt import prims as p
from gpurt.dims import Dim, Shape
from gpurt.prims import Tensor
from gpurt.prims.sliding_window import SlidingWindow

# Kernels count along one axis in 32 bits, with room to step past its end. Offsets in memory have 64.
MAX_AXIS = 2**30
_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def spatial_shape(x: Tensor) -> Shape:
    p.expect(x.rank >= 3, f"the input has shape {dims.show(x.shape)}, but needs three axes or more")
    return x.shape[2:]


def to_channels_first(x: Tensor) -> Tensor:
    return p.permute(x, (0, x.rank - 1, *range(1, x.rank - 1)))


def to_channels_last(x: Tensor) -> Tensor:
    return p.permute(x, (0, *range(2, x.rank), 1))


def per_axis(name: str, values: Sequence[int] | None, count: int, least: int) -> tuple[int, ...]:
    """Checks a list attribute of `count` values, none below `least`, which is also their default."""
    values = tuple(values or [least] * count)
    p.expect(len(values) == count, f"{name} must have {count} values, not {len(values)}")
    p.expect(min(values) >= least, f"{name} must be at least {least}, not {list(values)}")
    return values


@dataclass(frozen=True)
class WindowSpec:
    """The window attributes of a convolution or a pool, checked and with their defaults."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]  # all those before, and then all those after
    auto_pad: str

    @classmethod
    def checked(
        cls,
        rank: int,
        kernel: Sequence[int],
        strides: Sequence[int] | None,
        dilations: Sequence[int] | None,
        pads: Sequence[int] | None,
        auto_pad: str = "NOTSET",
    ) -> "WindowSpec":
        auto_pad = auto_pad or "NOTSET"
        p.expect_one_of("auto_pad", auto_pad, _AUTO_PADS)
        p.expect(kernel, "the kernel has no axes")
        return cls(
            per_axis("the kernel's shape", kernel, rank, 1),
            per_axis("strides", strides, rank, 1),
            per_axis("dilations", dilations, rank, 1),
            per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0),
            auto_pad,
        )

    def span(self, axis: int) -> int:
        """Returns the input length that one dilated window covers along `axis`."""
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def padding(self, axis: int, length: Dim) -> tuple[Dim, Dim]:
        """Returns the padding before and after an input of this length along `axis`."""
        if not self.auto_pad.startswith("SAME"):
            return self._stated_padding(axis)
        stride = self.strides[axis]
        return self._split_same_padding(max((length - 1) // stride * stride + self.span(axis) - length, 0))

    def window_over(self, lengths: Shape, *, ceil: bool = False) -> SlidingWindow[Dim]:
        """Returns the window over an input of spatial shape `lengths`. `ceil` is ONNX's `ceil_mode`."""
        pads, sizes = [], []
        for axis, (length, stride) in enumerate(zip(lengths, self.strides, strict=True)):
            before, after = self.padding(axis, length)
            slack = before + length + after - self.span(axis)
            self._check_length(axis, before + length + after)
            steps = slack // stride
            if ceil and not self.auto_pad.startswith("SAME"):
                steps = (slack + stride - 1) // stride
                if steps * stride >= before + length:
                    steps = steps - 1
            p.expect(
                steps >= -1,
                f"a window of {self.span(axis)} does not fit the input's spatial shape {dims.show(lengths)}",
            )
            pads.append(before)
            sizes.append(steps + 1)
        return SlidingWindow(self.kernel, self.strides, self.dilations, tuple(pads), tuple(sizes))

    def transposed(
        self, lengths: Shape, extras: Sequence[int], wanted: Sequence[int] | None
    ) -> SlidingWindow[Dim]:
        """Returns a transposed convolution's window. `extras` is output_padding, `wanted` output_shape."""
        pads, sizes = [], []
        for axis, (length, stride) in enumerate(zip(lengths, self.strides, strict=True)):
            full = (length - 1) * stride + self.span(axis) + extras[axis]
            before: Dim
            if wanted is not None:
                size: Dim = wanted[axis]
                before = self._split_same_padding(max(full - size, 0))[0]
            elif self.auto_pad.startswith("SAME"):
                size = length * stride
                before = self._split_same_padding(max(full - size, 0))[0]
            else:
                before, after = self._stated_padding(axis)
                size = full - before - after
            p.expect(size >= 0, f"the pads leave nothing of the spatial shape {dims.show(lengths)}")
            self._check_length(axis, full, size)
            pads.append(before)
            sizes.append(size)
        return SlidingWindow(self.kernel, self.strides, self.dilations, tuple(pads), tuple(sizes))

    def _stated_padding(self, axis: int) -> tuple[int, int]:
        return self.pads[axis], self.pads[axis + len(self.kernel)]

    def _split_same_padding(self, total: Dim) -> tuple[Dim, Dim]:
        half = total // 2
        return (half, total - half) if self.auto_pad == "SAME_UPPER" else (total - half, half)

    def _check_length(self, axis: int, *lengths: Dim) -> None:
        steps = (self.strides[axis], self.dilations[axis], self.span(axis))
        if any(length > MAX_AXIS for length in (*lengths, *steps)):
            raise errors.NotImplemented(f"a window's axis, stride or dilation is longer than {MAX_AXIS:,}")

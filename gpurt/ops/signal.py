"""Fourier transforms, their windows, and the mel scale."""

import math

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT64
from gpurt.ops.registry import operator
from gpurt.prims import Tensor
from gpurt.prims.fourier import conjugate, crop_or_zero_pad, fourier


def _checked_size(name: str, scalar: Tensor, least: int = 1) -> Dim:
    p.expect_type(name, scalar, dtypes.INDICES)
    (size,) = p.known_dims(p.reshape(scalar, ()))
    p.expect(size >= least, f"{name} must be at least {least}, not {dims.traced_value(size)}")
    return size


def _expect_signal(x: Tensor) -> None:
    p.expect_type("the signal", x, dtypes.FLOATS)
    fits = x.rank >= 2 and x.shape[-1] in (1, 2)
    p.expect(fits, f"the signal has shape {dims.show(x.shape)}, but must end in an axis of size 1 or 2")


def _spectrum(x: Tensor, onesided: int) -> Tensor:
    """Returns the forward DFT of a real or complex signal [..., length, 1 or 2], optionally one-sided."""
    p.expect(not onesided or x.shape[-1] == 1, "a one-sided spectrum needs a real signal")
    spectrum = fourier(crop_or_zero_pad(x, -1, 2))
    return p.narrow(spectrum, -2, 0, x.shape[-2] // 2 + 1) if onesided else spectrum


def _inverse_real_dft(half: Tensor, length: Dim) -> Tensor:
    """Returns the real signal of a one-sided spectrum, whose other side is its mirrored conjugate."""
    p.expect(half.shape[-1] == 2, "a one-sided spectrum must be complex")
    half, mirrored = crop_or_zero_pad(half, -2, length // 2 + 1), (length - 1) // 2
    whole = p.concat([half, conjugate(p.narrow(half, -2, mirrored, mirrored, -1))], -2)
    return p.narrow(fourier(whole, inverse=True), -1, 0, 1)


@operator("DFT", since=17)
def dft(
    x: Tensor, dft_length: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    _expect_signal(x)
    axis = p.normal_axis(axis, x.rank)
    p.expect(axis < x.rank - 1, "the last axis holds the parts of a complex number, and is not a signal")
    lines = p.swap_axes(p.widen(x), axis, -2)
    if dft_length is not None:
        length = _checked_size("dft_length", dft_length)
    else:
        length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
        p.expect(length > 0, f"axis {axis} of {dims.show(x.shape)} is too short to transform")
    if not inverse:
        result = _spectrum(crop_or_zero_pad(lines, -2, length), onesided)
    elif onesided:
        result = _inverse_real_dft(lines, length)
    else:
        result = fourier(crop_or_zero_pad(crop_or_zero_pad(lines, -2, length), -1, 2), inverse=True)
    return p.cast(p.swap_axes(result, axis, -2), x.dtype)


@operator("DFT", since=20)
def dft_by_input(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    (along,) = [-2] if axis is None else p.known_ints(p.reshape(axis, ()))
    return dft(x, dft_length, axis=along, inverse=inverse, onesided=onesided)


@operator("STFT", since=17)
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = p.unsqueeze(signal, -1) if signal.rank == 2 else signal  # as PyTorch exports a real one
    p.expect_rank("the signal", signal, 3)
    _expect_signal(signal)
    step, samples = _checked_size("frame_step", frame_step), signal.shape[1]
    length = samples if window is None else window.size
    length = length if frame_length is None else _checked_size("frame_length", frame_length)
    p.expect(0 < length <= samples, f"frames of {dims.show([length])} do not fit {dims.show(signal.shape)}")
    starts = p.iota((samples - length) // step + 1, 0, 2) * step
    frames = p.widen(p.gather(signal, starts + p.iota(length), 1))
    if window is not None:
        p.expect_shape("the window", window, (length,))
        frames = frames * p.unsqueeze(p.widen(window), 1)
    return p.cast(_spectrum(frames, onesided), signal.dtype)


def _cosine_window(size: Tensor, periodic: int, output_datatype: int, *weights: float) -> Tensor:
    """Returns a cosine-sum window. `weights[k]` multiplies the cosine that makes k turns over the window."""
    count = _checked_size("the size", size, least=0)
    angles = p.cast(p.iota(count), FLOAT64) * math.tau / (count if periodic else count - 1)
    terms = [weight * p.elementwise("cos", angles * turns) for turns, weight in enumerate(weights)]
    return p.cast(sum(terms[1:], terms[0]), dtypes.from_onnx(output_datatype))


@operator("HannWindow", since=17)
def hann_window(size: Tensor, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return _cosine_window(size, periodic, output_datatype, 0.5, -0.5)


@operator("HammingWindow", since=17)
def fixed_hamming_window(size: Tensor, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return _cosine_window(size, periodic, output_datatype, 25 / 46, -21 / 46)


@operator("HammingWindow", since=29)
def hamming_window(
    size: Tensor, *, alpha: float = 0.54, beta: float = 0.46, periodic: int = 1, output_datatype: int = 1
) -> Tensor:
    return _cosine_window(size, periodic, output_datatype, alpha, -beta)


@operator("BlackmanWindow", since=17)
def blackman_window(size: Tensor, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return _cosine_window(size, periodic, output_datatype, 0.42, -0.5, 0.08)


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    """Returns mel filters whose corners are whole bins, a step short of the upper edge as in onnxruntime."""
    bands = _checked_size("num_mel_bins", num_mel_bins, least=0)
    length = _checked_size("dft_length", dft_length)
    rate, bins = _checked_size("sample_rate", sample_rate), length // 2 + 1
    low, high = (float(p.known_value(p.reshape(x, ())).item()) for x in (lower_edge_hertz, upper_edge_hertz))
    fits = 0 <= low <= high < math.inf and high * int(length + 1) / int(rate) < int(bins)
    p.expect(fits, f"the band from {low} to {high} Hz is not within the spectrum")

    # Mels are proportional to log(1 + hertz / 700).
    first, last = math.log1p(low / 700), math.log1p(high / 700)
    mels = first + p.cast(p.iota(bands + 2), FLOAT64) * (last - first) / (bands + 2)
    corners = p.elementwise("floor", 700 * p.elementwise("expm1", mels) * (length + 1) / rate)
    start, peak, end = (p.narrow(corners, 0, offset, bands) for offset in range(3))
    position = p.cast(p.iota(bins, 0, 2), FLOAT64)
    slopes = p.where(position < peak, (position - start) / (peak - start), (end - position) / (end - peak))
    weights = p.where(p.equal(position, peak), 1, p.maximum(slopes, 0))
    return p.cast(weights, dtypes.from_onnx(output_datatype))

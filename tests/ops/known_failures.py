"""The node cases of ONNX that do not pass, and why. `test_onnx_cases.py` checks each claim made here."""

import enum
import re
from typing import NamedTuple

from tests.support import CPU, CUDA


class Kind(enum.Enum):
    REFUSED = "gpurt raises an error"
    RANDOM = "the expected values come from one particular random stream"
    UNATTAINABLE = "ONNX's reference evaluator fails it too"
    ROUNDING = (
        "gpurt is within the tolerance of the float64 result, and the expected values lie the other way"
    )


class Failure(NamedTuple):
    pattern: str
    kind: Kind
    reason: str
    providers: tuple[str, ...] = (CPU, CUDA)


def _on_the_host(pattern, what):
    return Failure(pattern, Kind.REFUSED, f"{what} stay on the host, and the CPU may not help here", (CUDA,))


FAILURES = [
    Failure(
        r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        Kind.REFUSED,
        "ONNX and onnxruntime disagree on whether a dilated window counts the cells beyond the padding",
    ),
    Failure(r"bernoulli(_double|_seed)?(_expanded)?", Kind.RANDOM, "ONNX does not specify the generator"),
    Failure(r"training_dropout(_default)?(_mask)?", Kind.RANDOM, "ONNX does not specify the generator"),
    Failure(
        r"logsoftmax_small_log_probability_float(32|64)_axis_(0|1|-1)_expanded(_ver18)?",
        Kind.UNATTAINABLE,
        "the expansion takes the Log of a sum that rounds to 1, so it cannot give the operator's own value",
    ),
    Failure(
        r"attention_4d_causal_fp16_expanded",
        Kind.ROUNDING,
        "the expected Softmax rounds its sum to float16, which would overflow on a long row",
        (CUDA,),
    ),
    Failure(
        r"dft_inverse(_opset19)?",
        Kind.ROUNDING,
        "where the result is 0, the case expects the rounding noise of numpy's float32 transform",
        (CUDA,),
    ),
    _on_the_host(r"ai_onnx_ml_.*", "the operators of ai.onnx.ml"),
    _on_the_host(r"image_decoder_.*", "image decoders"),
    _on_the_host(r"tfidfvectorizer_.*", "n-gram tables"),
    _on_the_host(r"(equal_string|regex_full_match|string_concat|string_split|strnormalizer).*", "strings"),
]


def find(name, provider):
    listed = (each for each in FAILURES if provider in each.providers)
    return next((each for each in listed if re.fullmatch(f"test_(?:{each.pattern})", name)), None)

"""ImageDecoder, through Pillow."""

import importlib.util
import io

import numpy as np

from gpurt import errors
from gpurt import prims as p
from gpurt.dtypes import UINT8, NDArray
from gpurt.extras import install_command
from gpurt.ops.registry import operator
from gpurt.prims import Tensor
from gpurt.prims.numpy_only import data_dependent_step

# Only the formats that ONNX names. Among Pillow's others is one that it hands to an outside program.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
_PILLOW_MODES = {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"}


def _decode_image(stream: bytes, mode: str) -> NDArray:
    """Decodes an image to [height, width, channels]. As specified, an invalid one has no pixels."""
    from PIL import Image

    try:
        with Image.open(io.BytesIO(stream), formats=_FORMATS) as image:
            if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip
                return np.dstack([(np.asarray(image) >> 8).astype(UINT8)] * len(mode))
            return np.atleast_3d(np.array(image.convert(mode)))
    except Image.DecompressionBombError as error:
        raise errors.InvalidArgument(str(error)) from None
    except (OSError, SyntaxError, ValueError):
        return np.empty((0, 0, len(mode)), UINT8)


@operator("ImageDecoder", since=20, host_only=True)
def image_decoder(stream: Tensor, *, pixel_format: str = "RGB") -> Tensor:
    if importlib.util.find_spec("PIL") is None:
        raise errors.NotImplemented(f"decoding images needs Pillow: run {install_command('images')}")
    p.expect_type("the stream", stream, UINT8)
    p.expect_rank("the stream", stream, 1)
    p.expect(pixel_format in _PILLOW_MODES, f"pixel_format is not one of {', '.join(_PILLOW_MODES)}")
    mode = _PILLOW_MODES[pixel_format]
    (image,) = data_dependent_step(lambda data: [_decode_image(data.tobytes(), mode)], stream)
    return p.flip(image, -1) if pixel_format == "BGR" else image

import io
import sys

import numpy as np
import pytest
from PIL import Image

import gpurt
from tests import support
from tests.host.nodes import node, run


def encoded(pixels, file_format="PNG"):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, file_format)
    return np.frombuffer(stream.getvalue(), np.uint8)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def test_one_session_decodes_images_of_any_size():
    model, _ = node("ImageDecoder", encoded(noise(1, 1, 3)), domain="", pixel_format="BGR")
    session = support.session(model, support.CPU)
    for shape in [(4, 5, 3), (1, 1, 3), (9, 2, 4), (7, 7, 3)]:
        pixels = noise(*shape)
        support.assert_same(session.run(None, {"x0": encoded(pixels)}), [pixels[..., 2::-1]])


def test_16_bit_grey_is_scaled_and_not_clipped():
    pixels = np.array([[0, 0x1234, 0xFFFF]], np.uint16)
    (image,) = run("ImageDecoder", encoded(pixels), domain="", pixel_format="Grayscale")
    assert image.tolist() == [[[0], [0x12], [0xFF]]]


@pytest.mark.parametrize(
    "stream",
    [noise(100), noise(0), encoded(noise(20, 20, 3))[:200], encoded(noise(2, 2, 3), "GIF")],
    ids=["noise", "empty", "truncated", "another format"],
)
def test_what_does_not_decode_is_an_empty_image(stream):
    assert run("ImageDecoder", stream, domain="")[0].shape == (0, 0, 3)


def test_a_header_that_claims_billions_of_pixels_is_refused():
    with pytest.raises(gpurt.InvalidArgument, match="pixels"):
        run("ImageDecoder", np.frombuffer(b"P6 100000 100000 255 ", np.uint8), domain="")


def test_without_pillow_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(gpurt.errors.NotImplemented, match=r'pip install "\.\[images\]"'):
        run("ImageDecoder", noise(4), domain="")

"""gpurt's own operators, which a session adds to a decoder on request (see `graph/decoding.py`)."""

from gpurt import prims as p
from gpurt.graph.decoding import DOMAIN
from gpurt.ops.registry import operator
from gpurt.prims import Tensor
from gpurt.prims.token_sampling import sample_tokens


@operator("LastPosition", domain=DOMAIN)
def last_position(x: Tensor) -> Tensor:
    """Slices the last token from [batch, length, ...], keeping the axis."""
    p.expect_rank("the output", x, 3)
    p.expect(x.shape[1] > 0, "a sequence of length 0 has no last position")
    return p.narrow(x, 1, x.shape[1] - 1, 1)


@operator("SampleTokens", domain=DOMAIN)
def next_tokens(logits: Tensor, settings: Tensor) -> Tensor:
    """Samples one token for each sequence, from the logits of its last position."""
    last = last_position(logits)
    batch, _, vocabulary = last.shape
    p.expect_shape("the sampling settings", settings, (batch, 4), (1, 4))
    return sample_tokens(p.reshape(last, (batch, vocabulary)), p.broadcast(settings, (batch, 4)))

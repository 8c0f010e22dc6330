"""Classifies the memory layout of an epilogue's tensors, which decides how threads are mapped to them."""

from collections.abc import Sequence
from enum import IntEnum

from gpurt.plan.views import StridedView


class EpilogueLayout(IntEnum):
    VECTORIZED = 0  # all have their channels last, in whole aligned vectors
    CHANNELS_LAST = 1  # or broadcast
    SOME_PLANAR = 2  # so a warp should lie along the pixels

    @classmethod
    def of(cls, views: Sequence[StridedView], has_whole_vectors: bool) -> "EpilogueLayout":
        """Classifies views that end in [pixels, channels], which a GEMM calls rows and columns."""
        if has_whole_vectors and all(view.has_aligned_rows for view in views):
            return cls.VECTORIZED
        last = len(views[0].shape) - 1
        is_channels_last = all(view.follows_order((last - 1, last)) for view in views)
        return cls.CHANNELS_LAST if is_channels_last else cls.SOME_PLANAR

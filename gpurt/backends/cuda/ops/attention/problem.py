"""The tuning key of attention: the dtypes, head sizes and length buckets that select its kernel."""

import enum
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from gpurt import dims, dtypes
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.variants import KernelProblem
from gpurt.dims import Dim
from gpurt.dtypes import DType
from gpurt.prims import AttentionInputs, AttentionSettings, Node, Tensor
from gpurt.prims.attention import PAGED_ATTENTION, PagedAttentionInputs
from gpurt.prims.attention.block_table import NOWHERE
from gpurt.prims.attention.dense import DENSE_ATTENTION, DenseAttentionSettings, dense_attention_masks

WARPS = 4  # per thread block, or per warpgroup in the wgmma kernel
# Longer prompts use the fastest tensor-core instructions, even if they launch few thread blocks.
FEW_TOKENS = 256

# Bucket limits for query rows times item size. The best block size changes at each: an H100 is half
# full of medium thread blocks at the first, and full of large ones at the second.
_QUERY_LIMITS = (8192, 32768)

LINE_PADDING_BYTES = 16  # after each line of a shared-memory tile, against bank conflicts
MIN_BLOCK_SIZE = 16  # of a paged KV cache. The kernels look up the block table once for this many rows


class KvCache(enum.Enum):
    NONE = enum.auto()  # keys and values are read directly from the inputs
    FULL = enum.auto()
    SLIDING = enum.auto()
    PAGED = enum.auto()


@dataclass(frozen=True)
class HeadFormat:
    """The compile-time parameters of all attention kernels: dtypes, head size, KV cache and masking."""

    dtype: DType
    head_dim: int
    cache: KvCache = KvCache.NONE
    transposed_values: bool = False  # BNHS
    has_bias: bool = False
    has_softcap: bool = False
    quantized: DType | None = None  # the dtype of a quantized KV cache
    has_fill: bool = False  # these three are as in gpurt/prims/attention/dense.py
    is_strict: bool = False
    zeroes_nan_rows: bool = False
    has_float32_masks: bool = False  # although Q, K and V are in half precision

    @classmethod
    def of(cls, node: Node) -> "HeadFormat":
        """Returns the format of an attention node, with or without a KV cache."""
        query = node.operands[0]
        dtype, head_dim = query.dtype, int(query.shape[3])
        if node.primitive is DENSE_ATTENTION:
            scoring: DenseAttentionSettings = node.attributes["scoring"]
            return cls(
                dtype,
                head_dim,
                has_bias=node.inputs[3] is not None,
                has_softcap=scoring.softcap > 0,
                has_fill=node.inputs[5] is not None,
                is_strict=scoring.is_strict,
                zeroes_nan_rows=scoring.zeroes_nan_rows,
                has_float32_masks=any(mask.dtype != dtype for mask in dense_attention_masks(node)),
            )
        x = cached_attention_inputs(node)
        settings: AttentionSettings = node.attributes["settings"]
        is_paged = node.primitive is PAGED_ATTENTION
        return cls(
            dtype,
            head_dim,
            KvCache.PAGED if is_paged else KvCache.SLIDING if settings.slides else KvCache.FULL,
            settings.transposed_values,
            x.bias is not None,
            settings.softcap > 0,
            None if x.key_scales is None else x.past_key.dtype,
        )

    @property
    def padded_dim(self) -> int:
        """The head size, rounded up to whole K steps of an MMA."""
        return dims.round_up(self.head_dim, 16)

    @property
    def adjusts_scores(self) -> bool:
        """Whether a bias, soft cap or fill mask is applied to the scores before the softmax."""
        return self.has_bias or self.has_softcap or self.has_fill

    @property
    def score_constants(self) -> dict[str, bool]:
        """The constants of online_softmax.cuh. One kernel serves a bias, a soft cap or both."""
        return {
            **dict.fromkeys(("MAY_HAVE_BIAS", "MAY_HAVE_SOFTCAP"), self.has_bias or self.has_softcap),
            "HAS_FILL": self.has_fill,
            "IS_STRICT": self.is_strict and self.has_bias,
            "ZEROES_NAN_ROWS": self.zeroes_nan_rows,
        }

    @property
    def is_int4(self) -> bool:
        return self.quantized is not None and self.quantized == dtypes.UINT8

    @property
    def cache_dtype(self) -> DType:
        """The KV cache's element type in the kernels, which read any quantized cache as bytes."""
        return self.dtype if self.quantized is None else dtypes.UINT8

    @property
    def mask_dtype(self) -> DType:
        return dtypes.FLOAT32 if self.has_float32_masks else self.dtype

    def kernel(self, name: str, **constants: int) -> CudaKernel:
        """Returns `kernels/attention/<name>.cu`, specialised for this format and `constants`."""
        shared: dict[str, DType | int] = {
            "T": self.dtype,
            "Stored": self.cache_dtype,
            "MaskElement": self.mask_dtype,
            "IS_INT4": self.is_int4,
            "IS_FLOAT8": self.quantized is not None and self.quantized == dtypes.FLOAT8_E4M3,
            "HAS_CACHE": self.cache != KvCache.NONE,
            "SLIDES": self.cache == KvCache.SLIDING,
            "PAGED": self.cache == KvCache.PAGED,
            "NOWHERE": NOWHERE,
            "MIN_BLOCK_SIZE": MIN_BLOCK_SIZE,
            "TRANSPOSED_VALUES": self.transposed_values,
            "HEAD_DIM": self.head_dim,
            "PADDED_DIM": self.padded_dim,
            "WARPS": WARPS,
            "LINE_PADDING_BYTES": LINE_PADDING_BYTES,
        }
        return CudaKernel.of(f"attention/{name}.cu", f"attention_{name}", **shared | constants)


@dataclass(frozen=True)
class AttentionProblem(KernelProblem):
    """The tuning key of an attention node.

    Each size is its upper bound, rounded up to a power of two. `tokens` is 1 only if it is exactly 1.
    """

    heads: HeadFormat
    kv_heads: int
    group_size: int  # the query heads of each KV head
    batch: int
    tokens: int  # new tokens per batch entry. Packed sequences count all of theirs, unless each has one
    keys: int
    query_rows: int  # batch * tokens * query heads, which a guard may bound more tightly
    is_causal: bool = False
    window: int | None = None
    is_staged: bool = False  # a sliding cache may evict rows that the first queries still see

    sizes = ("batch", "tokens", "keys", "query_rows")

    @classmethod
    def of(cls, node: Node) -> "AttentionProblem":
        """Returns the node's tuning key, and guards the plan to its buckets of tokens and query rows."""
        heads, (batch, tokens, query_heads, _) = HeadFormat.of(node), node.operands[0].shape
        rows = batch * tokens * query_heads
        if heads.cache == KvCache.NONE:
            scoring: DenseAttentionSettings = node.attributes["scoring"]
            _, keys, kv_heads, _ = node.operands[1].shape
            is_causal, window = scoring.ahead == 0, None if scoring.behind is None else scoring.behind + 1
        else:
            settings: AttentionSettings = node.attributes["settings"]
            is_causal, window = settings.causal, settings.window or None
            if heads.cache == KvCache.PAGED:
                x = paged_attention_inputs(node)
                (batch, table_width), (_, block_size, kv_heads, _) = x.block_table.shape, x.past_key.shape
                keys, tokens = table_width * block_size, 1 if x.query.shape[0] == batch else x.query.shape[0]
            else:
                keys, kv_heads = node.attributes["rows"], cached_attention_inputs(node).past_key.shape[1]
        is_decode = tokens == 1
        limits = (limit // heads.dtype.itemsize for limit in _QUERY_LIMITS if not is_decode)
        return cls(
            heads,
            int(kv_heads),
            int(query_heads) // int(kv_heads),
            _power_of_two_bound(batch),
            1 if is_decode else _guarded_bucket(tokens, [FEW_TOKENS]),
            _power_of_two_bound(keys),
            _guarded_bucket(rows, limits),
            is_causal,
            window,
            heads.cache == KvCache.SLIDING and (is_decode or node.attributes["longest"] > keys),
        )

    @property
    def dtype(self) -> DType:
        return self.heads.dtype

    def other_buckets(self) -> Iterator["AttentionProblem"]:
        """Yields the problems at the smallest and largest sizes that the plan's guards allow."""
        few, some = (limit // self.dtype.itemsize for limit in _QUERY_LIMITS)
        fewest_rows = 1 if self.query_rows <= few else some if self.query_rows <= some else 2 * some
        fewest_tokens = min(self.tokens, 2) if self.tokens <= FEW_TOKENS else 2 * FEW_TOKENS
        corners = ((fewest_tokens, self.tokens), (1, self.keys), (fewest_rows, self.query_rows))
        for tokens, keys, query_rows in dict.fromkeys(itertools.product(*corners)):
            yield replace(self, tokens=tokens, keys=keys, query_rows=query_rows)

    @property
    def flop(self) -> float:
        """The arithmetic of QK^T and PV, without the keys that a causal mask or a window hides."""
        keys = self._visible_keys
        return (
            4 * self.query_rows * self.heads.head_dim * (keys - self.is_causal * min(keys, self.tokens) / 2)
        )

    def work(self) -> float:
        cached = 2 * self.batch * self.kv_heads * self._visible_keys * self.heads.head_dim
        return max(self.flop, 300 * cached * self.heads.cache_dtype.itemsize)

    @property
    def _visible_keys(self) -> int:
        return min(self.keys, self.window or self.keys)


def cached_attention_inputs(node: Node) -> AttentionInputs[Tensor]:
    """Returns the inputs of an attention node that has a KV cache, by name, less any for paging."""
    if node.primitive is PAGED_ATTENTION:
        paged = paged_attention_inputs(node)
        return AttentionInputs(*(getattr(paged, name, None) for name in AttentionInputs._fields))  # type: ignore[arg-type]
    return AttentionInputs(*node.inputs)  # type: ignore[arg-type]


def paged_attention_inputs(node: Node) -> PagedAttentionInputs[Tensor]:
    return PagedAttentionInputs(*node.inputs)  # type: ignore[arg-type]


def _guarded_bucket(size: Dim, limits: Iterable[int]) -> int:
    """Returns the size's bucket, and guards the plan to stay under the first limit that holds it."""
    return min(
        next((limit for limit in limits if size <= limit), _power_of_two_bound(size)),
        _power_of_two_bound(size),
    )


def _power_of_two_bound(size: Dim) -> int:
    return dims.next_power_of_two(dims.upper_bound(size))

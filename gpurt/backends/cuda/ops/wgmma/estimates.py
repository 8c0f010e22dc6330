"""The cost model that ranks the wgmma main loop's tiles and split-K factors.

The constants are a least-squares fit to an H100's times for layers inside whole networks, in microseconds.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

from gpurt import dims
from gpurt.backends.cuda.ops.wgmma.tiling import TILES, TRANSCENDENTAL, WgmmaConfig, WgmmaTiling

_MOST_SPLITS, _MOST_TILES = 16, 4

# What a multiprocessor does in a microsecond.
_MULTIPLY_ADDS = 3.1e6  # of half precision
_COPIED_BYTES = 150e3
_L2_BYTES = 67e3  # while all the others read too
_MERGED_BYTES = 70e3
_UNPACKED_WEIGHTS = 36e3
_SPLIT_WEIGHTS = 21e3  # for 3xTF32

# Latencies.
_START = 0.6
_CROWDED_START = 1.2  # more, if no multiprocessor is left for the next kernel to start on
_STAGE = 0.2
_LOAD = 0.61
_EPILOGUE = 0.31
_MERGE = 1.3
_ZERO_FILL = 3e-3  # of a stage's dense weights, for each column past the last

# What one warpgroup spends on an element of the result.
_MOVE = 84e-6
_OPERATION = 14e-6
_TRANSCENDENTAL = 82e-6

_TEAM_SPEEDUP = 1.6  # of an epilogue that two warpgroups share
_UNHIDDEN_SHARE = 0.17  # of an epilogue in ping-pong
_WEIGHTS_SHARE = 0.67  # of their bytes that cost L2 time, since many blocks read them at once


def best_configs(tiling: WgmmaTiling) -> list[WgmmaConfig]:
    """Returns the best few tiles, each with its best split-K, and then the first one's next best.

    A compiled model holds only some tiles, so it is offered them all.
    """
    best, *others = _ranked_configs(tiling)
    if tiling.target.precompiled is None:
        del others[_MOST_TILES - 1 :]
    return [best[0], *(splits[0] for splits in others), *best[1:2]]


def with_dynamic_split_k(tiling: WgmmaTiling, config: WgmmaConfig) -> WgmmaTiling:
    """Returns the tiling, allowed the split-K that would suit a run of only one tile's rows."""
    if tiling.m <= config.m:
        return tiling
    short = replace(tiling, m=config.m)
    fastest = min(_split_k_configs(short, config), key=partial(microseconds, short))
    return replace(tiling, most_splits=fastest.split_k)


def microseconds(tiling: WgmmaTiling, config: WgmmaConfig) -> float:
    """Returns the estimated time that the kernel adds to a sequence of dependent launches."""
    units, multiprocessors = tiling.tiles(config) * config.split_k, tiling.target.multiprocessors
    waves, occupancy = dims.ceil_div(units, multiprocessors), min(units / multiprocessors, 1)
    stages = dims.ceil_div(tiling.k_stages(config), config.split_k)
    main = stages * _stage_microseconds(tiling, config, occupancy)
    epilogue = _epilogue_microseconds(tiling, config)
    period = (
        max(main + _UNHIDDEN_SHARE * epilogue, (main + epilogue) / 2) if config.ping_pong else main + epilogue
    )
    return _START + _CROWDED_START * occupancy + main + epilogue + (waves - 1) * period


@lru_cache(maxsize=1024)
def _ranked_configs(tiling: WgmmaTiling) -> list[list[WgmmaConfig]]:
    """Returns a list of split-K configs for each tile that fits. Both levels are fastest first."""
    time = partial(microseconds, tiling)
    most_rows = max(dims.next_power_of_two(tiling.m), 16)
    tiles = [tile for tile in TILES if tile.m <= most_rows and tiling.fits(tile)]
    by_tile = (sorted(_split_k_configs(tiling, tile), key=time) for tile in tiles)
    return sorted(by_tile, key=lambda splits: time(splits[0]))


def _split_k_configs(tiling: WgmmaTiling, tile: WgmmaConfig) -> Iterator[WgmmaConfig]:
    """Yields the tile with each split-K factor that stays in one wave and leaves two stages per split."""
    room = tiling.target.multiprocessors // tiling.tiles(tile) if tile.has_spare_registers else 1
    most = min(room, tiling.k // (2 * tiling.stage_k(tile)), _MOST_SPLITS)
    return (replace(tile, split_k=splits) for splits in range(1, max(most, 1) + 1))


def _stage_microseconds(tiling: WgmmaTiling, config: WgmmaConfig, occupancy: float) -> float:
    """Returns the time of one main loop stage: a soft maximum over the resources that bound it."""
    weights = config.n * tiling.stage_k(config)
    rows = max(config.m, 32 + config.m / 2)  # a short wgmma waits for its weights from shared memory
    arithmetic = weights * rows * tiling.used_slices / 4 * tiling.dtype.itemsize / 2 / _MULTIPLY_ADDS
    if tiling.splits_tf32:
        arithmetic = 3 * arithmetic * (2 if config.ping_pong else 1) ** 0.5 + weights / _SPLIT_WEIGHTS
    unpacking = weights / _UNPACKED_WEIGHTS if tiling.quantized else 0
    x_bytes, weight_bytes = tiling.x_bytes(config), tiling.weight_bytes(config)
    if tiling.keeps_weights(config):  # the first pass through the pipeline still loads them
        weight_bytes = int(weight_bytes * min(2 * tiling.target.multiprocessors / tiling.tiles(config), 1))
    times = (
        max(arithmetic + unpacking / 4, _STAGE + unpacking),
        (x_bytes + weight_bytes) / _COPIED_BYTES,
        (x_bytes + _WEIGHTS_SHARE * weight_bytes) * occupancy / _L2_BYTES,
        _LOAD / (tiling.stages(config) - 1),
    )
    is_filled = not tiling.quantized and not tiling.keeps_weights(config)
    absent = -tiling.n * tiling.matrices % config.n * is_filled
    return float(sum(each**6 for each in times) ** (1 / 6)) + absent * _ZERO_FILL


def _epilogue_microseconds(tiling: WgmmaTiling, config: WgmmaConfig) -> float:
    """Returns the time of one tile's epilogue, with its split-K reduction."""
    operations = (name for name in tiling.operations if name != "cast")
    cost = _MOVE * tiling.result_type.itemsize / 2 + sum(
        _TRANSCENDENTAL if name in TRANSCENDENTAL else _OPERATION for name in operations
    )
    speedup = 1 if config.ping_pong else _TEAM_SPEEDUP
    time = _EPILOGUE + config.m * config.n / tiling.matrices * cost / speedup
    if config.split_k > 1:
        time += _MERGE + (config.split_k + 1) * 4 * config.m * config.n / _MERGED_BYTES
    return time

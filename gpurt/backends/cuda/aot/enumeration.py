"""Enumerates ahead of time the kernels that a subgraph can need, at any size and in any session."""

import contextlib
import functools
import logging
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from gpurt import errors
from gpurt.backends.cuda import lowering, ops, precision
from gpurt.backends.cuda.autotune.self_test_models import LAUNCH_MODEL, lowered_models
from gpurt.backends.cuda.autotune.tolerance import COMPARE
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.select import Selection, ranked_candidates, selections_of, tuned_buckets
from gpurt.backends.cuda.target import CudaTarget, Feature
from gpurt.backends.cuda.variants import KernelVariant
from gpurt.ep import NodeGroup
from gpurt.graph import PreparedGraph, decoding, paging, prepare_model, value_layout
from gpurt.graph.stored_subgraph import StoredSubgraph
from gpurt.options import SessionSettings
from gpurt.plan.plan import Plan
from gpurt.runtime.enumeration import PlanEnumerator

_SILENT = 4
_LOGITS = "logits"  # the output that every exporter gives a decoder
# How sessions load a decoder, each with one width of `sampling`, whose kernels serve the others too.
_DECODER_CONFIGS = (
    ({decoding.LAST_POSITION: _LOGITS, decoding.SAMPLED: _LOGITS}, 4),
    ({decoding.SAMPLED_ROWS: _LOGITS}, decoding.WIDE_COLUMNS),
    ({decoding.SAMPLED_ROWS: _LOGITS, paging.KEY: "32"}, decoding.PLAIN_COLUMNS),
)
# Kernels take these sizes as arguments, and the block size too, so the search need not vary them.
_TABLE_SIZES = dict.fromkeys(("adjustment_count", "mask_count", "mask_words"), 64)
_BLOCK_SIZE = {"block_size": 32}  # which the model builder's paged graphs leave open


class KernelList(NamedTuple):
    sources: set[str]
    tuned_choices: dict[str, str]  # candidates by tuning key, for this model's problems alone


def list_kernels(subgraph: StoredSubgraph, target: CudaTarget, logger: logging.Logger) -> KernelList:
    """Plans the subgraph at many sizes, and returns its kernels' sources and tuned choices."""
    sources: set[str] = set()
    tuned_choices: dict[str, str] = {}
    selected: set[KernelVariant[Any, Any]] = set()
    convert_plan = precision.plan_converter(target)

    def kernel_sources(plan: Plan, target: CudaTarget) -> set[str]:
        builder = lowering.lower(plan, target)
        kernels = builder.kernels
        for selection in _distinct_selections(builder):
            for alternative in _alternatives(selection, target):
                kernels += alternative.emit_in_fork(builder, alternative.chosen).kernels
                selected.add(alternative.chosen.variant)
                if (result := target.tuned.get(alternative.key)) is not None:
                    tuned_choices[alternative.key] = result.winner
            kernels += [COMPARE] * selection.family.is_tuned
        return {kernel.source for kernel in kernels}

    def examine(plan: Plan) -> bool:
        """Collects the plan's kernels, and returns whether any of them is new."""
        plan = convert_plan(plan)
        found = kernel_sources(plan, target) - sources
        if found:  # with nothing precompiled, a plan takes the general kernels that stand in for any others
            sources.update(found, kernel_sources(plan, replace(target, precompiled={})))
        return bool(found)

    for model in _model_variations(subgraph):
        group = NodeGroup.of_model(model)
        enumerator = PlanEnumerator(group, functools.partial(ops.declines_fused, target=target), examine)
        enumerator.explore()
        if enumerator.failure:
            logger.warning(
                "not all kernels could be listed, so a first run compiles some: %s", enumerator.failure
            )
            break
    return KernelList(sources | _self_test_sources(target, selected), tuned_choices)


def _self_test_sources(target: CudaTarget, selected: set[KernelVariant[Any, Any]]) -> set[str]:
    """Returns the kernels of the self-test models that cover a feature which this model may use."""
    if not target.has(Feature.DEPENDENT_LAUNCH):
        return set()
    sources: set[str] = set()
    for model, builder in lowered_models(target):
        tried = {each.chosen.variant for each in selections_of(builder) if each.chosen.is_self_tested}
        if model is LAUNCH_MODEL or not tried.isdisjoint(selected):
            sources.update(kernel.source for kernel in builder.kernels)
    return sources


def _distinct_selections(builder: StepBuilder) -> Iterable[Selection]:
    """Returns the selections without duplicates, such as those of a model's identical layers."""

    def signature(selection: Selection) -> Hashable:
        operands = () if selection.node is None else selection.node.operands
        kernels = selection.emit_in_fork(builder, selection.chosen).kernels
        return selection.key, *((repr(x), x.constant is None) for x in operands), *kernels

    return {signature(selection): selection for selection in selections_of(builder)}.values()


def _alternatives(selection: Selection, target: CudaTarget) -> Iterator[Selection]:
    """Yields each bucket's choice, with and without self-tested features, and the general variant."""
    family, own = selection.family, selection.problem
    for problem in (own, *own.other_buckets(), *tuned_buckets(family, own, target)):
        candidates = ranked_candidates(family, problem, target)
        wanted = [candidates[0], *[each for each in candidates if not each.is_self_tested][:1]]
        if problem is own:
            wanted.append(family.general(candidates))
        for candidate in dict.fromkeys(wanted):
            yield replace(selection, problem=problem, chosen=candidate)


def _model_variations(subgraph: StoredSubgraph) -> Iterator[PreparedGraph]:
    """Yields the model as sessions may load it: plain, with BNHS values, with token sampling, and paged."""
    plain = subgraph.reopen()
    pinned = _BLOCK_SIZE if any(node.op_type == "PagedAttention" for node in plain.graph) else {}
    model = prepare_model(plain, SessionSettings(_SILENT, free_dimensions=pinned))
    yield model
    if any(node.op_type == "GroupQueryAttention" for node in model.nodes):
        with contextlib.suppress(errors.Fail):  # then no session can have it either
            yield prepare_model(
                subgraph.reopen(), SessionSettings(_SILENT, config={value_layout.KEY: "BNHS"})
            )
    if any(value.name == _LOGITS for value in model.onnx.graph.outputs):
        for config, columns in _DECODER_CONFIGS:
            decoder, settings = subgraph.reopen(), SessionSettings(_SILENT, config=config)
            with contextlib.suppress(errors.InvalidArgument, errors.NotImplemented):
                paging.apply_paging(decoder, settings)
                decoding.apply_decoding(decoder, config)
                sizes = pinned | _TABLE_SIZES | {"sampling_columns": columns}
                yield prepare_model(decoder, SessionSettings(_SILENT, free_dimensions=sizes))

"""Partitions a model's nodes among providers, in groups that can run one after another."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import onnx_ir as ir

from gpurt import errors
from gpurt.ep import NodeGroup
from gpurt.ep.compiled import is_ep_context
from gpurt.ep.devices import CPU
from gpurt.ep.views import GraphView, ViewLifetime
from gpurt.graph import PreparedGraph, describe_node, scopes
from gpurt.options import SessionSettings
from gpurt.providers.instance import SessionProvider
from gpurt.runtime.custom.catalog import CustomOpCatalog
from gpurt.runtime.custom.tracing import bind_custom
from gpurt.session.claims import ClaimCollector, GroupKey, NodeClaim
from gpurt.session.explanation import Placement
from gpurt.session.schedule import gather_parts
from gpurt.trace import bind

DISABLE_CPU_FALLBACK = "session.disable_cpu_ep_fallback"


class AssignedGroup(NamedTuple):
    key: GroupKey
    group: NodeGroup

    @property
    def operands(self) -> list[ir.Value]:
        """The inputs of the provider's compiled form, with the constants unless it drops them."""
        return self.group.operands(with_constants=not self.key.drops_constants)


class Partition:
    """A model's nodes, assigned to providers and grouped. Weights that are not `inputs` are constants."""

    def __init__(
        self,
        model: PreparedGraph,
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        providers: Sequence[SessionProvider],
        catalog: CustomOpCatalog,
        options: SessionSettings,
    ) -> None:
        constants, opsets = dict(model.constants), model.onnx.opset_imports
        for value in inputs:
            constants.pop(value, None)
        everywhere = model.onnx.graph.all_nodes()
        redefined = {node: found for node in everywhere if (found := catalog.custom_definition(node, opsets))}
        whole = NodeGroup(model.nodes, tuple(inputs), tuple(outputs), constants, opsets, redefined)
        self.claims, self.placements = _assign_nodes(whole, providers, catalog)
        if options.config.get(DISABLE_CPU_FALLBACK) == "1":
            self._refuse_cpu_nodes()

        self.kernels = {node: claim.kernel for node, claim in self.claims.items() if claim.kernel}
        custom_calls = {node: bind_custom(node, kernel) for node, kernel in self.kernels.items()}
        self.whole = whole = dataclasses.replace(whole, custom_calls=custom_calls)
        keys = {node: self.claims[node].key for node in whole.nodes}
        node_sets = gather_parts(keys, {key for key in keys.values() if key.fixed})
        node_sets = node_sets or [
            (GroupKey(next(each for each in providers if each.name == CPU), is_compiled=True), set())
        ]
        groups = [whole] if len(node_sets) == 1 else whole.split([nodes for _, nodes in node_sets])
        self.parts = [AssignedGroup(key, group) for (key, _), group in zip(node_sets, groups, strict=True)]

    @contextmanager
    def compiling(self, provider: SessionProvider) -> Iterator[list[tuple[AssignedGroup, GraphView, Any]]]:
        """Has a provider compile its groups, and yields each with a temporary view and the result."""
        own_parts = [part for part in self.parts if part.key.provider is provider and part.key.is_compiled]
        if not own_parts:
            yield []
            return
        with ExitStack() as call:
            views = []
            for part in own_parts:
                group = part.group
                lifetime = call.enter_context(ViewLifetime.during(group, provider.ep.culprit("compile")))
                views.append(
                    GraphView(lifetime, group.nodes, part.operands, group.results(), provider.resources)
                )
            infos = provider.ep.call_for_list("compile", object, views)
            provider.releases.callback(provider.ep.release, "release_node_compute_infos", infos)
            problem = f"returned {len(infos)} results for {len(views)} groups"
            provider.ep.expect("compile", len(infos) == len(views), problem)
            yield list(zip(own_parts, views, infos, strict=True))

    def _refuse_cpu_nodes(self) -> None:
        for node, placement in self.placements.items():
            if placement.provider == CPU:
                raise errors.Fail(
                    f"the {describe_node(node)} falls to the CPU, which {DISABLE_CPU_FALLBACK} forbids "
                    f"({_list_reasons(placement.declined) or 'there is no other provider'}); "
                    "remove that entry to allow it"
                )


def _assign_nodes(
    whole: NodeGroup, providers: Sequence[SessionProvider], catalog: CustomOpCatalog
) -> tuple[dict[ir.Node, NodeClaim], dict[ir.Node, Placement]]:
    """Assigns each node to the first provider that claims it, and raises if none does."""
    claims: dict[ir.Node, NodeClaim] = {}
    declined: dict[ir.Node, dict[str, str]] = {node: {} for node in whole.nodes}
    for provider in providers:
        collector = ClaimCollector(provider, whole, catalog, claims)
        collector.collect()
        claims |= collector.claims
        for node in whole.nodes:
            if node not in claims:
                declined[node][provider.name] = collector.reasons.get(node, "it does not claim it")
    for node in whole.nodes:
        if node not in claims:
            if is_ep_context(node):
                maker = node.attributes.get_string("source", "an unnamed provider")
                raise errors.NotImplemented(
                    f"the {describe_node(node)} was compiled by {maker!r}, and no provider of this session "
                    f"takes it ({_list_reasons(declined[node])}). Run it with that provider, which "
                    "`gpurt doctor` checks, or use the model that it was compiled from"
                )
            is_redefined = not whole.redefined.keys().isdisjoint([node, *scopes.nested_nodes(node)])
            if not is_redefined and not catalog.kernels_for_operator(node):
                bind(node, whole.opsets)  # says best what is wrong with an unknown operator
            raise errors.NotImplemented(
                f"no provider takes the {describe_node(node)} ({_list_reasons(declined[node])})"
            )

    def placement(node: ir.Node) -> Placement:
        provider = claims[node].key.provider.name
        return Placement(node.name or "", node.domain, node.op_type, provider, declined[node])

    return claims, {node: placement(node) for node in whole.nodes}


def _list_reasons(declined: Mapping[str, str]) -> str:
    return "; ".join(f"{name} declines it: {reason}" for name, reason in declined.items())

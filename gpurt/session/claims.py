"""Asks one provider which nodes it claims, and validates its claims."""

import functools
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from gpurt import dtypes
from gpurt.ep import NodeGroup
from gpurt.ep.views import GraphView, NodeView, ViewLifetime, element_type
from gpurt.graph import describe_node
from gpurt.providers.instance import SessionProvider
from gpurt.runtime.custom.catalog import CustomOpCatalog
from gpurt.runtime.custom.kernel import BoundKernel
from gpurt.session.kernel_choice import KernelChooser
from gpurt.session.schedule import FixedGroups


@dataclass(frozen=True)
class GroupKey:
    """The key by which claimed nodes are grouped. Nodes with equal keys may share a group.

    Those with a `fixed` key must form exactly one group.
    """

    provider: SessionProvider
    is_compiled: bool  # by the provider; otherwise the runtime calls each node's kernel
    drops_constants: bool = True
    fixed: ir.Node | None = None  # its first node


@dataclass(frozen=True)
class NodeClaim:
    key: GroupKey
    kernel: BoundKernel | None = None
    note: str | None = None  # why a kernel runs outside a plan


class ClaimCollector:
    """Implements `GraphSupportInfo`, and collects the claims of one `get_capability` call."""

    def __init__(
        self,
        provider: SessionProvider,
        whole: NodeGroup,
        catalog: CustomOpCatalog,
        taken: Mapping[ir.Node, NodeClaim],
    ) -> None:
        self.claims: dict[ir.Node, NodeClaim] = {}
        self.reasons: dict[ir.Node, str] = {}
        self._provider, self._whole, self._taken = provider, whole, taken
        self._kernels = KernelChooser(provider, whole, catalog)
        self._fusable = GroupKey(provider, is_compiled=bool(provider.ep.call("compiles_kernels")))
        self._kernel_failure: Exception | None = None

    def collect(self) -> None:
        """Calls `get_capability` on the unclaimed nodes. If it raises, the provider gets none."""
        whole, provider = self._whole, self._provider
        free = [node for node in whole.nodes if node not in self._taken]
        try:
            with ViewLifetime.during(whole, provider.ep.culprit("get_capability")) as lifetime:
                view = GraphView(lifetime, free, whole.inputs, whole.outputs, provider.resources)
                provider.ep.call("get_capability", view, self)
        except Exception as error:
            if self._kernel_failure is not None:  # the kernel's fault, and not the provider's
                raise self._kernel_failure from self._kernel_failure.__cause__
            warnings.warn(f"{error}. {provider.name} gets no nodes.", stacklevel=2)
            self.claims, self.reasons = {}, dict.fromkeys(free, str(error))

    def add_single_node(self, node: NodeView) -> bool:
        onnx_node = node.onnx
        if not self._kernels.has_kernel_for(onnx_node) or not self._are_free([onnx_node]):
            return False
        try:
            chosen = self._kernels.choose(onnx_node, made_here=self.claims)
        except Exception as error:
            self._kernel_failure = error
            raise
        if isinstance(chosen, str):
            self.reasons[onnx_node] = chosen
            return False
        kernel, why_not_fused = chosen
        alone = GroupKey(self._provider, is_compiled=False, fixed=onnx_node)
        self.claims[onnx_node] = NodeClaim(alone if why_not_fused else self._fusable, kernel, why_not_fused)
        return True

    def add_nodes_to_fuse(
        self, nodes: Iterable[NodeView], *, drop_constant_initializers: bool = False
    ) -> None:
        members = list(dict.fromkeys(node.onnx for node in nodes))
        if not members or not self._are_free(members) or not self._device_has_types(members):
            return
        key = GroupKey(self._provider, True, drop_constant_initializers, fixed=members[0])
        if outside := self._fixed_groups.find_cycle(members):
            self._reject(members, f"a path leaves it through the {describe_node(outside)} and comes back")
        else:
            self.claims.update(dict.fromkeys(members, NodeClaim(key)))
            self._fixed_groups.add(members)

    def add_nodes(self, nodes: Iterable[NodeView], *, drop_constant_initializers: bool = False) -> None:
        for node in nodes:
            if self._are_free([node.onnx]) and self._device_has_types([node.onnx]):
                self.claims[node.onnx] = NodeClaim(GroupKey(self._provider, True, drop_constant_initializers))

    def decline(self, node: NodeView, reason: str) -> None:
        self.reasons.setdefault(node.onnx, reason)

    @functools.cached_property
    def _fixed_groups(self) -> FixedGroups:
        """The node groups that providers have fused so far, with which a new one may not form a cycle."""
        members: dict[GroupKey, list[ir.Node]] = {}
        for node, claim in self._taken.items():
            if claim.key.fixed:
                members.setdefault(claim.key, []).append(node)
        groups = FixedGroups(self._whole.nodes)
        for group in members.values():
            groups.add(group)
        return groups

    def _are_free(self, nodes: list[ir.Node]) -> bool:
        """Whether none of the nodes is claimed yet. Otherwise it rejects the group."""
        for node in nodes:
            if claim := self._taken.get(node) or self.claims.get(node):
                self._reject(nodes, f"{claim.key.provider.name} has taken the {describe_node(node)}")
                return False
        return True

    def _device_has_types(self, nodes: list[ir.Node]) -> bool:
        """Whether the device supports the nodes' dtypes. Otherwise it rejects the group."""
        resources = self._provider.resources
        values = (value for node in nodes for value in (*node.inputs, *node.outputs))
        for value in (value for value in values if value is not None and value not in self._whole.constants):
            dtype = element_type(value)
            if dtype is not None and not resources.has_type(resources.stored_type(dtype)):
                self._reject(
                    nodes, f"its device has no {dtypes.type_name(dtype)}, the type of {value.name!r}"
                )
                return False
        return True

    def _reject(self, nodes: list[ir.Node], why: str) -> None:
        """Warns that a claimed group is skipped, and records the reason for `explain()`."""
        culprit = self._provider.ep.culprit("get_capability")
        warnings.warn(f"{culprit} claims a bad group, which is skipped: {why}", stacklevel=3)
        self.reasons.update(dict.fromkeys(nodes, f"its group was skipped, because {why}"))

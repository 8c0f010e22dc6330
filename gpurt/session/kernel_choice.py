"""Selects the custom kernel for a node, and decides whether it can run inside a plan."""

from collections.abc import Container

import onnx_ir as ir

from gpurt import dtypes
from gpurt.ep import NodeGroup
from gpurt.ep.custom_kernels import NARROWED, CustomKernel, KernelInfo
from gpurt.ep.custom_schemas import OperatorDefinition, tensor_types
from gpurt.ep.views import NodeView, ViewLifetime
from gpurt.providers.instance import SessionProvider
from gpurt.runtime.custom.catalog import CustomOpCatalog, NodeInfo
from gpurt.runtime.custom.kernel import BoundKernel
from gpurt.runtime.plugin_errors import blaming


class KernelChooser:
    def __init__(self, provider: SessionProvider, whole: NodeGroup, catalog: CustomOpCatalog) -> None:
        self._provider, self._whole, self._catalog = provider, whole, catalog
        own = provider.kernel_registry.kernels if provider.kernel_registry else []
        self._kernels: dict[tuple[str, str], list[CustomKernel]] = {}
        kernels = [*own, *catalog.kernels_for_provider(provider.name)]
        for kernel in sorted(kernels, key=lambda each: -each.description.minimum_version):
            self._kernels.setdefault((kernel.description.domain, kernel.description.name), []).append(kernel)

    def has_kernel_for(self, node: ir.Node) -> bool:
        return (node.domain, node.op_type) in self._kernels

    def choose(
        self, node: ir.Node, made_here: Container[ir.Node | None]
    ) -> tuple[BoundKernel, str | None] | str:
        """Returns the kernel with any reason why it cannot be fused, or else why no kernel fits."""
        definition = self._catalog.definition(node, self._whole.opsets)
        if definition is None:
            return "its kernel has no schema in this opset"
        reasons = []
        for kernel in self._kernels[node.domain, node.op_type]:
            defaults = kernel.description.default_attributes
            node_info = NodeInfo.of(node, self._whole.constants, definition.schema, defaults)
            reason = (
                self._mismatch(kernel, definition, node, node_info)
                or self._unwanted(kernel, node, node_info)
                or self._wrong_types(kernel, node, node_info, made_here)
            )
            if reason is None:
                provider, info = self._provider, self._kernel_info(node, node_info)
                scope, memory = provider.ep.bound("making_kernels"), provider.resources.memory
                bound = BoundKernel(kernel, definition, node_info, info, scope, provider.call_kernel, memory)
                return bound, self._why_not_fused(kernel, bound)
            reasons.append(reason)
        return "; ".join(dict.fromkeys(reasons))

    def _mismatch(
        self, kernel: CustomKernel, definition: OperatorDefinition, node: ir.Node, node_info: NodeInfo
    ) -> str | None:
        """Returns why the kernel's opset or type constraints exclude the node, or None."""
        opset, description = self._whole.opsets.get(node.domain, 0), kernel.description
        if not definition.schema.since_version <= description.minimum_version <= opset:
            return f"its kernel from version {description.minimum_version} does not serve opset {opset}"
        for label, dtype in definition.schema.labelled(node_info.input_types, node_info.output_types):
            allowed = description.type_constraints.get(label)
            if allowed is not None and dtype not in tensor_types(allowed):
                return f"its kernel does not take {dtypes.type_name(dtype)} for {label!r}"
        return None

    def _unwanted(self, kernel: CustomKernel, node: ir.Node, node_info: NodeInfo) -> str | None:
        """Returns a reason if the kernel's support query declines the node."""
        if kernel.support_query is None:
            return None
        culprit = f"the support query of {self._provider.name}'s kernel for the {node_info.label}"
        with ViewLifetime.during(self._whole, "the support query") as lifetime, blaming(culprit):
            is_wanted = kernel.support_query(NodeView(node, lifetime, node_info.attributes))
        return None if is_wanted else "its kernel's support query declines it"

    def _wrong_types(
        self, kernel: CustomKernel, node: ir.Node, node_info: NodeInfo, made_here: Container[ir.Node | None]
    ) -> str | None:
        """Returns why the kernel cannot have the node's tensors on this device, or None."""
        for index, info in enumerate([*node_info.inputs, *node_info.outputs]):
            if info is None:
                continue
            if info.dtype is None:
                return f"{info.name!r} is not a tensor of a known type"
            source = node.inputs[index] if index < len(node.inputs) else None
            if source is not None and index in kernel.required_constant_cpu_inputs:
                continue
            is_from_elsewhere = source is not None and source.producer() not in made_here
            has_type = self._provider.resources.has_type
            if not kernel.takes_type(info.dtype, has_type, is_from_elsewhere=is_from_elsewhere):
                return f"its kernel cannot have {info.name!r} as {dtypes.type_name(info.dtype)}"
        return None

    def _why_not_fused(self, kernel: CustomKernel, bound: BoundKernel) -> str | None:
        """Returns why the kernel has to run outside a plan, or None."""
        node_info, provider = bound.node_info, self._provider
        on_device = [
            dtype for index, dtype in enumerate(node_info.input_types) if index not in bound.host_inputs
        ]
        has_64_bits = all(map(provider.resources.has_type, NARROWED)) or bound.takes_64_bits_anywhere
        count = kernel.required_input_count_for_graph
        if not kernel.supports_graph:
            return "it does not declare supports_graph"
        if not has_64_bits and any(dtype in NARROWED for dtype in (*on_device, *node_info.output_types)):
            return "it has 64-bit integers, and the device does not"
        if not bound.has_constant_host_inputs:
            return "one of its constant CPU inputs is not a weight"
        if count is not None and count != len(node_info.inputs):
            return f"it has {len(node_info.inputs)} inputs, and supports graphs only with {count}"
        if bound.shape_inferrer is None and provider.ep.call("compiles_kernels"):
            return "it has no shape inferrer, so no plan can hold its outputs"
        return None

    def _kernel_info(self, node: ir.Node, info: NodeInfo) -> KernelInfo:
        provider = self._provider
        return KernelInfo(
            node.name or "", node.op_type, info.attributes, info.input_types, info.output_types,
            info.constants, provider.logger, provider.resources, provider.config, provider.call_kernel,
        )  # fmt: skip

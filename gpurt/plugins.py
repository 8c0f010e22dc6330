"""What a plugin provider or a custom operator is written with."""

from gpurt.ep import Array, DeviceArray
from gpurt.ep.callbacks import Callback, EpContextConfig
from gpurt.ep.compiled import CallbackSupport, EpContext, Restored, StoredContext, Verdict
from gpurt.ep.custom_kernels import ExecutionType, KernelDescription, KernelInfo
from gpurt.ep.custom_registry import CustomRegistry
from gpurt.ep.custom_schemas import Attribute, InferenceContext, OperatorSchema, Parameter
from gpurt.ep.devices import Incompatibility
from gpurt.ep.provider import Ep, EpFactory, EpInfo, NodeComputeInfo
from gpurt.ep.resources import Allocator, ComputeContext, DataTransfer, SyncNotification, SyncStream
from gpurt.ep.versioning import API_VERSION
from gpurt.ep.views import GraphSupportInfo, GraphView, NodeView, ValueInfo

__all__ = [
    "API_VERSION", "Allocator", "Array", "Attribute", "Callback", "CallbackSupport", "ComputeContext",
    "CustomRegistry", "DataTransfer", "DeviceArray", "Ep", "EpContext", "EpContextConfig", "EpFactory",
    "EpInfo", "ExecutionType", "GraphSupportInfo", "GraphView", "Incompatibility", "InferenceContext",
    "KernelDescription", "KernelInfo", "NodeComputeInfo", "NodeView", "OperatorSchema", "Parameter",
    "Restored", "StoredContext", "SyncNotification", "SyncStream", "ValueInfo", "Verdict",
]  # fmt: skip

"""An ONNX inference runtime for NVIDIA GPUs, with onnxruntime's API and a numpy fallback."""

# ruff: noqa: I001 (isort would give each name a line)
from gpurt import capi, errors, plugins
from gpurt.api.binding import IOBinding
from gpurt.api.compatibility import (
    get_compatibility_info_from_model, get_compatibility_info_from_model_bytes,
    get_model_compatibility_for_ep_devices, verify_compiled_model,
)  # fmt: skip
from gpurt.api.compiler import ModelCompiler, OrtCompileApiFlags, OrtExternalInitializerInfo
from gpurt.api.devices import (
    get_all_providers, get_available_providers, get_device, get_ep_devices, get_free_gpu_memory,
    get_gpu_peaks, get_hardware_device_ep_incompatibility_details, get_hardware_devices, get_used_gpu_memory,
    get_virtual_device, register_execution_provider_library, run_self_test,
    unregister_execution_provider_library,
)  # fmt: skip
from gpurt.api.environment import (
    OrtArenaCfg, copy_tensors, create_and_register_allocator, create_and_register_allocator_v2,
    get_build_info, get_version_string, has_collective_ops, preload_dlls, print_debug_info,
    set_default_logger_callback, set_default_logger_verbosity, set_global_thread_pool_sizes,
)  # fmt: skip
from gpurt.api.experimental_functions import get_experimental_function, get_experimental_function_names
from gpurt.api.metadata import ModelMetadata, NodeArg
from gpurt.api.options import SessionOptions
from gpurt.api.package_builder import PackageSource, build_package
from gpurt.api.package_verifier import verify_package
from gpurt.api.packages import ModelPackageComponentContext, ModelPackageContext, ModelPackageOptions
from gpurt.api.plugin_loader import LoadedPlugin, load_plugin
from gpurt.api.session import InferenceSession
from gpurt.api.sparse import OrtSparseFormat, SparseTensor
from gpurt.api.value import OrtValue
from gpurt.ep.callbacks import OrtEpContextData, OrtEpContextDataBuffer
from gpurt.ep.compiled import OrtCompiledModelCompatibility
from gpurt.ep.telemetry import (
    add_telemetry_listener, disable_telemetry_events, enable_telemetry_events, remove_telemetry_listener,
)  # fmt: skip
from gpurt.ep.custom_kernels import KernelInfo
from gpurt.ep.custom_registry import CustomRegistry
from gpurt.ep.devices import (
    OrtAllocatorType, OrtDeviceEpIncompatibilityReason, OrtDeviceMemoryType, OrtDeviceVendorId, OrtEpDevice,
    OrtHardwareDevice, OrtHardwareDeviceType, OrtMemoryInfo, OrtMemoryInfoDeviceType, OrtMemType,
)  # fmt: skip
from gpurt.errors import (
    EPFail, Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, ModelLoadCanceled, ModelRequiresCompilation,
    NoSuchFile, RuntimeException,
)  # fmt: skip
from gpurt.options import (
    ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, set_default_logger_severity, set_seed,
)  # fmt: skip
from gpurt.package.editor import ModelPackage, ModelPackageWriteMode
from gpurt.package.errors import PackageError
from gpurt.providers.memory import OrtSyncStream
from gpurt.providers.selection import OrtExecutionProviderDevicePolicy
from gpurt.session import OrtEpAssignedSubgraph
from gpurt.session import Placement as OrtEpAssignedNode
from gpurt.standin import install_as_onnxruntime
from gpurt.version import __version__

__all__ = [
    "CustomRegistry", "EPFail", "ExecutionMode", "ExecutionOrder", "Fail", "GraphOptimizationLevel",
    "IOBinding", "InferenceSession", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "KernelInfo",
    "LoadedPlugin", "ModelCompiler", "ModelLoadCanceled", "ModelMetadata", "ModelPackage",
    "ModelPackageComponentContext", "ModelPackageContext", "ModelPackageOptions", "ModelPackageWriteMode",
    "ModelRequiresCompilation", "NoSuchFile", "NodeArg", "OrtAllocatorType", "OrtArenaCfg",
    "OrtCompileApiFlags", "OrtCompiledModelCompatibility", "OrtDeviceEpIncompatibilityReason",
    "OrtDeviceMemoryType", "OrtDeviceVendorId", "OrtEpAssignedNode", "OrtEpAssignedSubgraph",
    "OrtEpContextData", "OrtEpContextDataBuffer", "OrtEpDevice", "OrtExecutionProviderDevicePolicy",
    "OrtExternalInitializerInfo", "OrtHardwareDevice", "OrtHardwareDeviceType", "OrtMemType", "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType", "OrtSparseFormat", "OrtSyncStream", "OrtValue", "PackageError",
    "PackageSource", "RunOptions", "RuntimeException", "SessionOptions", "SparseTensor", "__version__",
    "add_telemetry_listener", "build_package", "capi", "copy_tensors", "create_and_register_allocator",
    "create_and_register_allocator_v2", "disable_telemetry_events", "enable_telemetry_events", "errors",
    "get_all_providers", "get_available_providers", "get_build_info", "get_compatibility_info_from_model",
    "get_compatibility_info_from_model_bytes", "get_device", "get_ep_devices", "get_experimental_function",
    "get_experimental_function_names", "get_free_gpu_memory", "get_gpu_peaks",
    "get_hardware_device_ep_incompatibility_details", "get_hardware_devices",
    "get_model_compatibility_for_ep_devices", "get_used_gpu_memory", "get_version_string",
    "get_virtual_device", "has_collective_ops", "install_as_onnxruntime", "load_plugin", "plugins",
    "preload_dlls", "print_debug_info", "register_execution_provider_library", "remove_telemetry_listener",
    "run_self_test", "set_default_logger_callback", "set_default_logger_severity",
    "set_default_logger_verbosity", "set_global_thread_pool_sizes", "set_seed",
    "unregister_execution_provider_library", "verify_compiled_model", "verify_package",
]  # fmt: skip

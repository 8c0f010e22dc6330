"""Where onnxruntime keeps the queries about hardware and compiled models."""

from gpurt.api.compatibility import (
    get_compatibility_info_from_model,
    get_compatibility_info_from_model_bytes,
    get_model_compatibility_for_ep_devices,
)
from gpurt.api.devices import get_hardware_device_ep_incompatibility_details, get_hardware_devices
from gpurt.ep.compiled import OrtCompiledModelCompatibility
from gpurt.ep.devices import OrtDeviceEpIncompatibilityReason

__all__ = [
    "OrtCompiledModelCompatibility", "OrtDeviceEpIncompatibilityReason", "get_compatibility_info_from_model",
    "get_compatibility_info_from_model_bytes", "get_hardware_device_ep_incompatibility_details",
    "get_hardware_devices", "get_model_compatibility_for_ep_devices",
]  # fmt: skip

"""The exception classes. Those that onnxruntime has too sit directly under `Exception`, as they do there."""


class Fail(Exception):
    """A sound request that could not be carried out."""


class InvalidArgument(Exception):
    """A bad option, feed or value."""


class NonFiniteLogits(InvalidArgument, RuntimeError):
    """Token sampling met a row whose largest logit is NaN or infinite."""


class NoSuchFile(Exception):
    """A model or weights file is missing."""


class InvalidProtobuf(Exception):
    """The bytes are not an ONNX model."""


class InvalidGraph(Exception):
    """The model breaks a rule of ONNX."""


class NotImplemented(Exception):
    """A valid operator, type or feature that gpurt does not have."""


class EPFail(Exception):
    """An execution provider or its device failed."""


class RuntimeException(Exception):
    """An unexpected failure inside an operator."""


class ModelRequiresCompilation(Exception):
    """A provider would have to compile, and `session.disable_model_compile` forbids that."""


class ModelLoadCanceled(Exception):
    """The options' load cancellation flag was set."""


class NotFound(Exception):
    """Never raised by gpurt; here for callers that catch it."""


class DeviceReset(Exception):
    """Never raised by gpurt; here for callers that catch it."""


class NoModel(Exception):
    """Never raised by gpurt; here for callers that catch it."""


class EngineError(Exception):
    """Never raised by gpurt; here for callers that catch it."""


class ModelLoaded(Exception):
    """Never raised by gpurt; here for callers that catch it."""

"""The emulated driver's status codes and exceptions."""

import enum


class Status(enum.IntEnum):
    """CUDA's error codes, which are the same in the runtime API and the driver API."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    INITIALIZATION_ERROR = 3
    INSUFFICIENT_DRIVER = 35
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    NO_BINARY_FOR_GPU = 209
    PEER_ACCESS_UNSUPPORTED = 217
    INVALID_PTX = 218
    FILE_NOT_FOUND = 301
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    NOT_READY = 600
    LAUNCH_OUT_OF_RESOURCES = 701
    NOT_SUPPORTED = 801
    SYSTEM_DRIVER_MISMATCH = 803
    CAPTURE_UNSUPPORTED = 900
    CAPTURE_INVALIDATED = 901
    CAPTURE_UNJOINED = 904
    CAPTURE_ISOLATION = 905
    CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907


class DriverError(Exception):
    """An error that a real driver returns too. The program gets it as CuPy's exception."""

    def __init__(self, status: Status, reason: str):
        super().__init__(reason)
        self.status = status


class Violation(Exception):
    """A bug that a real GPU might let pass, or something unmodelled. The program gets it as a `Fault`."""

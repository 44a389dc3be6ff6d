"""Every error that Lanewise raises on purpose. All are raised before any write."""


class LanewiseError(Exception):
    """The base of all Lanewise's errors."""


class ArgumentError(LanewiseError, ValueError):
    """An argument has a value that the operation does not take."""


class ShapeError(ArgumentError):
    """Shapes or axes do not fit together."""


class LayoutError(ArgumentError):
    """A layout tag is malformed, or does not fit its tensor."""


class OverlapError(ArgumentError):
    """An output shares memory with itself or another array in a way that has no single meaning."""


class IndexRangeError(ArgumentError, IndexError):
    """An index in a host array is out of range."""


class LimitError(ArgumentError):
    """A request is beyond one of the documented limits."""


class DTypeError(LanewiseError, TypeError, ValueError):
    """An element type is unknown, or the operation does not take it."""


class ArrayError(LanewiseError, TypeError):
    """An argument is not the kind of object that the operation takes."""


class DeviceError(LanewiseError, RuntimeError, ValueError):
    """A device is missing, lacks a feature, or is not the one that the other arrays are on."""


class CompileError(LanewiseError, RuntimeError):
    """A kernel could not be compiled, or compiling is forbidden."""


class OutOfMemoryError(LanewiseError, MemoryError):
    """A result or its scratch does not fit the device's memory."""

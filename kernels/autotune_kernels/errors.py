"""The errors that callers may catch. Each message names the cause and, where there is one, the fix."""


class AutotuneError(Exception):
    """Base of every error that autotune raises on purpose."""


class InvalidInputError(AutotuneError, ValueError):
    """An argument, flag or file is wrong."""


class UnsupportedError(AutotuneError, NotImplementedError):
    """The request is well formed, but is something that autotune does not do, such as gradients or dropout."""


class NotInterpretedError(UnsupportedError):
    """A kernel that Triton's interpreter cannot run."""

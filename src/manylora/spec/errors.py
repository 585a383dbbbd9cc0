"""The errors that users see. Each message says what was found, where, and what to do."""


class ManyloraError(Exception):
    """The base of every error that manylora raises on purpose."""


class ModelError(ManyloraError):
    """The base model cannot be served, or not with these settings."""


class MissingTensorError(ModelError):
    """The base model's checkpoint has no tensor of the name that was asked for."""


class AdapterError(ManyloraError):
    """An adapter cannot be read, or cannot be served exactly."""


class AdapterNotFoundError(AdapterError):
    """No adapter has the name that was asked for, or its source does not exist."""


class ConflictError(AdapterError):
    """A change does not go with what is stored, such as deleting a version that a split uses."""


class NotAllowedError(AdapterError):
    """A change is beyond the caller's rights, or beyond a tenant's limits on storage."""


class RequestError(ManyloraError, ValueError):
    """A request is malformed or can never run. `param` names the field at fault, if one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class GenerationError(ManyloraError):
    """One request failed after it was accepted. The others go on."""


class WakeError(ManyloraError):
    """A sleeping engine cannot take its memory back now. It sleeps on, and can be woken later."""


class EngineError(ManyloraError):
    """The engine has died or was closed."""

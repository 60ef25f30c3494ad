"""The error that a refused request gets in place of a response."""

from __future__ import annotations

from pydantic import BaseModel, ValidationError

from ..core.chat import JsonObject


class RequestError(ValueError):
    """The refusal of one request, with the `param` and the `code` of OpenAI's errors."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_request"):
        super().__init__(message)
        self.param, self.code = param, code


def unsupported(name: str, when: str = "") -> RequestError:
    """Return the error for a field that hf-cb does not implement. `when` ends its message."""
    name = name[:100]
    return RequestError(f"hf-cb cannot honour `{name}`{when}", name, "unsupported_parameter")


def plain_error(error: ValidationError, kind: type[BaseModel], given: JsonObject) -> RequestError:
    """Say in plain words the first fault that pydantic found when it read `given` as a `kind`."""
    fault = error.errors()[0]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, RequestError):
        return cause
    if not fault["loc"]:
        return RequestError(str(cause or fault["msg"]))
    name = str(fault["loc"][0])
    if (field := kind.model_fields.get(name)) is None:
        return unsupported(name)
    if cause:
        return RequestError(str(cause), name)
    if field.description:
        return RequestError(f"`{name}` must {field.description}", name)
    if fault["type"] in ("greater_than_equal", "less_than_equal"):
        least = next(rule.ge for rule in field.metadata if hasattr(rule, "ge"))
        most = next(rule.le for rule in field.metadata if hasattr(rule, "le"))
        return RequestError(
            f"`{name}` must be from {least} to {most:,}, not {given[name]!r:.40}", name
        )
    return RequestError(f"`{name}` has the wrong type: {given[name]!r:.60}", name)

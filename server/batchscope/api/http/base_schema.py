"""The base class and the shared field types of the request schemas."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Discriminator, Tag, model_validator

# A tag selects one branch of a union, so that a validation error describes only the type that the
# client sent.
STRING_OR_LIST_DISCRIMINATOR = Discriminator(
    lambda value: "<list>" if isinstance(value, list) else "<text>"
)
TaggedString = Annotated[str, Tag("<text>")]


def coerce_integral_float(value: object) -> object:
    """Converts 8.0 to 8, since JSON has only one number type."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


class RequestModel(BaseModel):
    """A strictly typed JSON object. A null field counts as absent. Unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize_fields(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        cls.validate_raw_fields(fields)
        return {
            name: coerce_integral_float(value)
            for name, value in fields.items()
            if value is not None
        }

    @classmethod
    def validate_raw_fields(cls, fields: dict[str, Any]) -> None:
        """A hook that sees `fields` as the client sent them, including those outside the schema.

        An override rejects the request by raising ApiError or ValueError.
        """

"""The base class and validation of every group of recipe keys."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from raysfda.errors import InputError, make_unknown_name_error

UnitInterval = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    """An immutable, validated group of keys. A field's docstring is its entry in docs/keys.md."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _reject_unexpected_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        """Reject a boolean in a non-boolean field, which pydantic would coerce to 1 or 0."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and "bool" not in str(annotation):
            raise ValueError("the key is not a boolean. YAML parses yes, no, on and off as booleans")
        return value


def validate_settings[S: BaseModel](settings_class: type[S], values: Any, prefix: str = "") -> S:
    """Return an instance of `settings_class`, or raise InputError for the first invalid value.

    Args:
        settings_class: The pydantic model to validate against.
        values: Field values, as nested dictionaries.
        prefix: The dotted key of `values`, for error messages.
    """
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
        # The location also holds tuple indices and the type names of union members.
        field_names = [
            name for name in details["loc"] if isinstance(name, str) and name.isidentifier() and name != "float"
        ]
        if details["type"] == "extra_forbidden":
            kind = f"field in {prefix or 'the options'}:"
            raise make_unknown_name_error(kind, field_names[-1], settings_class.model_fields) from None
        key = ".".join([prefix, *field_names]).strip(".")
        reason = details["msg"].removeprefix("Value error, ")
        reason = reason[0].lower() + reason[1:]
        raise InputError(f"{key} cannot be {details['input']!r}: {reason}.") from None

"""The schema of a `RoutedExperts` field. pydantic is imported only when a model asks for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from .._core import Rows

if TYPE_CHECKING:
    from pydantic_core import CoreSchema


def field_schema(validate: Callable[[Any], Any]) -> CoreSchema:
    from pydantic_core import PydanticSerializationUnexpectedValue
    from pydantic_core import core_schema as schema

    def dump(routing: Any, info: schema.SerializationInfo) -> Any:
        if not isinstance(routing, Rows):  # another member of a union, which pydantic 2.0 offers to each in turn
            raise PydanticSerializationUnexpectedValue(f"expected RoutedExperts, got {type(routing).__name__}")
        return cast(Any, routing).model_dump(mode="json" if info.mode_is_json() else "python")

    as_json = schema.typed_dict_schema(
        {
            "dtype": schema.typed_dict_field(schema.literal_schema(["int16", "uint8"]), required=False),
            "shape": schema.typed_dict_field(schema.list_schema(schema.int_schema(), min_length=3, max_length=3)),
            "data": schema.typed_dict_field(schema.str_schema()),
            "start": schema.typed_dict_field(schema.int_schema(), required=False),
            "padding": schema.typed_dict_field(schema.int_schema(), required=False),
        },
        extra_behavior="forbid",
    )
    return schema.json_or_python_schema(
        json_schema=schema.no_info_after_validator_function(validate, as_json),
        python_schema=schema.no_info_plain_validator_function(validate),
        serialization=schema.plain_serializer_function_ser_schema(dump, info_arg=True),
    )

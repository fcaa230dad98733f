"""Pydantic builds a schema from a model's fields, and the schema holds the class's address."""

from specjit._ground.integrations import Integration

_DERIVED = "core_schema decorators parent_namespace serializer setattr_handlers validator"

INTEGRATION = Integration(class_bookkeeping=[f"__pydantic_{name}__" for name in _DERIVED.split()])

"""einops caches its backends, and the recipe for each pattern."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(
    is_pure=True,
    has_orderless_sets=True,
    caches=[
        "einops._backends._loaded_backends",
        "einops._backends._type2backend",
        "einops.einops._prepare_transformation_recipe",
        "einops.einops._reconstruct_from_shape",
    ],
)

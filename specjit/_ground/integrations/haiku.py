"""Haiku numbers its frames only to tell them apart."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(caches=["haiku._src.base.frame_ids"])

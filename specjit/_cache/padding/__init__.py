"""Buckets: padding, trimming, and the check that padding changes nothing."""

"""The core of the product: finds a call's program, or else builds, keeps and stores one."""

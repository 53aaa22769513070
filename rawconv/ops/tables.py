"""`rc.build_tables`, for users' own kernels."""

from rawconv.kernels.tables import Tables, build_tables

__all__ = ["Tables", "build_tables"]

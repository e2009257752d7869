"""URSA's own training objective, on grids of codes from parquet."""

"""Pictures of results, as SVG that needs no plotting library."""

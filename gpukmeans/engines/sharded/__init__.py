"""One engine over many: rows that are streamed in parts, or that lie on Dask workers."""

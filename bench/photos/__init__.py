"""The benchmark on real photos: `python -m bench.photos DATA_DIR`."""

"""Tests of the GPU code paths against a CUDA stub. Nothing runs on a GPU; docs/gpu.md describes the coverage."""

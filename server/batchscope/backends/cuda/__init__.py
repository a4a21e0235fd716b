"""Triton kernels and cuBLASLt matmuls, with every step replayed as a CUDA graph."""

import os

# Fused multiply-adds change the kernels' rounding, and Triton 3.10 turns them off by default.
os.environ["TRITON_DEFAULT_FP_FUSION"] = "1"
os.environ.setdefault("TRITON_CACHE_MANAGER", f"{__name__}.triton_cache:CheckedCache")

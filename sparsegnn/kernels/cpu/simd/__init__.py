"""The SIMD vector type that kernels compute with, and its LLVM code."""

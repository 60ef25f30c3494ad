"""The CPU back end holds kernels that LLVM compiles for this processor.

`language`, `compiler` and `program` make and run kernels. `product`, `decode` and `block` are the
main ones.
"""

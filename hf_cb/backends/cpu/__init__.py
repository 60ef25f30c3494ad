"""The CPU back end: kernels that LLVM compiles for this processor, and a recorded pass that runs them.

`language`, `compiler` and `program` make and run kernels. `product`, `decode`, `block` and
`pointwise` are the kernels. `recording` and `lowering` turn a model's own pass into a program.
"""

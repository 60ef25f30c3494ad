"""The CPU target, whose kernels LLVM compiles for this processor.

`language`, `compiler` and `program` make and run kernels. The main ones are in `product`,
`attention_decode` and `attention_prefill`.
"""

"""This processor, and the lesser ones whose kernels it can run too."""

from hf_cb.backends.cpu.compiler import PROCESSOR, Processor

PROCESSORS = [PROCESSOR]
if PROCESSOR.has("avx512f"):
    PROCESSORS.append(Processor("x86-64", "+sse2,+avx,+avx2,+fma"))
if PROCESSOR.has("avx"):
    PROCESSORS.append(Processor("x86-64", "+sse2"))

"""The compiler, which turns a kernel into machine code in a fraction of a second, and keeps that on disk."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding, ir

from ...core import disk
from .. import fork
from .language import INT64, Value, writing


class Processor(NamedTuple):
    """The processor that kernels are compiled for, in LLVM's words."""

    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def lanes(self) -> int:
        """The number of floats in a register."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @property
    def sums(self) -> int:
        """The number of registers that an inner loop may keep its sums in: of 32, or of 16."""
        return 12 if self.has("sse2") and not self.has("avx512f") else 24


PROCESSOR = Processor(binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())
_engines: list[binding.ExecutionEngine] = []  # they own the code


def processor() -> Processor:
    return PROCESSOR


def compiled(write: Callable[..., None], parameters: int, key: Hashable) -> int:
    """Compile a function of so many int64s, and return its address. The `repr` of `key` says all that `write` does."""
    name = f"{_source()} {llvmlite.__version__} {processor()} {key!r}"
    with fork.compiling:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        code = disk.load(name)
        if code is None:
            code = _compile(write, parameters)
            disk.save(name, code)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        return int(engine.get_function_address("kernel"))


def _compile(write: Callable[..., None], parameters: int) -> bytes:
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT64] * parameters), "kernel")
    builder = writing.builder = ir.IRBuilder(function.append_basic_block())
    body = builder.append_basic_block()  # the first block is for the stack's variables
    builder.branch(body)
    builder.position_at_end(body)
    write(*map(Value, function.args))
    builder.ret_void()

    machine, parsed = _machine(), binding.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))


def _machine() -> Any:
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(*processor(), opt=2, jit=True)


@cache
def digest_of(*files: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


@cache
def _source() -> str:
    return digest_of(*sorted(Path(__file__).parent.glob("*.py")))

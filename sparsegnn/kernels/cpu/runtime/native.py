"""From LLVM IR that is already vectorized to machine code, for the CPU that Numba compiles for.

Numba's pipeline would take several times as long, and would unroll loops and hoist loads against the author's plan.
"""

from functools import cache

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core.registry import cpu_target


def _target_machine() -> llvm.TargetMachine:
    triple, cpu, features = cpu_target.target_context.codegen().magic_tuple()
    target = llvm.Target.from_triple(triple)
    relocation = "static" if target.name.startswith("x86") else "pic" if "ppc" in target.name else "default"
    return target.create_target_machine(cpu, features, 2, relocation, "jitdefault", jit=True)


@cache
def _engine() -> llvm.ExecutionEngine:
    """It owns all loaded code."""
    cpu_target.target_context.refresh()  # defines the C library's symbols where the process does not
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())


def compile_module(module: ir.Module) -> bytes:
    """An object file."""
    machine = _target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module), llvm.create_context())
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return machine.emit_object(parsed)


def load(symbol: str, code: bytes) -> int:
    """The address of a function in an object file."""
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(symbol)

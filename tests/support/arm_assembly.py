"""Prints the assembly of the int8 product and of the threads' counters, for an Arm CPU.

arm_assembly.py INSTRUCTION_SET
"""

import sys

from llvmlite import binding, ir

from octavo.simd import target

(target.TARGET,) = [choice for choice in target.INSTRUCTION_SETS if choice.name == sys.argv[1]]

from octavo.simd import memory, tiles  # noqa: E402
from octavo.simd.llvm import I64  # noqa: E402

module = ir.Module()
module.triple = "aarch64-unknown-linux-gnu"
function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 8), "product")
b, given = ir.IRBuilder(function.append_basic_block()), function.args
tiles.emit_product(b, tiles.Int8Product(), *given[:3], given[3:5], given[5:7], given[7])
memory.add_to.__wrapped__.__wrapped__(
    b, given[0], memory.observe.__wrapped__.__wrapped__(b, given[1])
)
b.ret_void()

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
features = target.TARGET.numba_settings["NUMBA_CPU_FEATURES"]
machine = binding.Target.from_triple(module.triple).create_target_machine(features=features, opt=3)
passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
passes.getModulePassManager().run(parsed := binding.parse_assembly(str(module)), passes)
print(machine.emit_assembly(parsed))

"""Run LLVM on the text of a module, to get object code."""

import contextlib
from collections.abc import Iterator

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from jaxext._compiler.machine import Machine

#: A longer module gets only the passes that tidy its variables, addresses and loops. That halves
#: LLVM's time, and its code runs about as fast.
_MOST_LINES = 4000


def target_machine(target: Machine) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    found = llvm.Target.from_triple(target.triple)
    return found.create_target_machine(cpu=target.cpu, features=target.features, opt=2, jit=True)


def _run_passes(module: llvm.ModuleRef, machine: llvm.TargetMachine, lines: int) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False  # The code has its vectors.
    options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    if lines <= _MOST_LINES:
        passes = builder.getModulePassManager()
    else:
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
    passes.run(module, builder)
    NewPassManager._dispose(passes)  # Its own `close` finds another base's method, which is empty.
    passes.detach()


@contextlib.contextmanager
def optimize(text: str, target: Machine) -> Iterator[tuple[llvm.ModuleRef, llvm.TargetMachine]]:
    """The module has a context of its own, since a context never frees a constant.

    It must be closed before that context, and the garbage collector keeps no order.
    """
    with (
        target_machine(target) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.data_layout = str(machine.target_data)
        module.verify()
        _run_passes(module, machine, text.count("\n"))
        yield module, machine


def compile_module(text: str, symbol: str, target: Machine) -> bytes:
    """The object code of a module, whose `@handler` gets the name `symbol`.

    It becomes part of the StableHLO, so equal arguments must give equal bytes.
    """
    text = text.replace("define ptr @handler(", f"define ptr @{symbol}(")
    with optimize(text, target) as (module, machine):
        return machine.emit_object(module)

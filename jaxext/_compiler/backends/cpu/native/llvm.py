"""Run LLVM on the text of a module, to get object code.

`worker.py` runs this file in a process that has llvmlite and the standard library alone.
"""

import contextlib
import pickle
import sys
from collections.abc import Iterator
from typing import Protocol

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

#: A longer module, or a part of one, gets only the passes that tidy its variables, addresses and
#: loops. That halves LLVM's time, and its code runs about as fast.
_MOST_LINES = 3700


class Processor(Protocol):
    @property
    def triple(self) -> str: ...
    @property
    def cpu(self) -> str: ...
    @property
    def features(self) -> str: ...


def target_machine(target: Processor) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    found = llvm.Target.from_triple(target.triple)
    return found.create_target_machine(cpu=target.cpu, features=target.features, opt=2, jit=True)


def _run_passes(module: llvm.ModuleRef, machine: llvm.TargetMachine, is_short: bool) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False  # The code has its vectors.
    options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    if is_short:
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
def optimize(text: str, target: Processor) -> Iterator[tuple[llvm.ModuleRef, llvm.TargetMachine]]:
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
        is_short = module.source_file != "part" and text.count("\n") <= _MOST_LINES
        _run_passes(module, machine, is_short)
        yield module, machine


def emit(text: str, target: Processor) -> bytes:
    with optimize(text, target) as (module, machine):
        return machine.emit_object(module)


def serve() -> None:
    """Answer requests for `emit` until the input ends. An empty one asks for a sign of life."""
    while True:
        request = pickle.load(sys.stdin.buffer)
        try:
            answer = emit(*request) if request else b""
        except Exception as error:
            answer = error
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()

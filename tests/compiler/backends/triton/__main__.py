"""A long run of random kernels: `python -m tests.compiler.backends.triton COUNT [FIRST]`.

Each is checked with its derivatives, and its last module is compiled for one of the targets.
"""

import random
import sys

from tests.compiler.backends.triton import compiler, interpreter
from tests.kernels.random_kernels import check, generate

count, first = map(int, [*sys.argv[1:], 0][:2])
interpreter.install()
for number in range(first, first + count):
    with compiler.recording() as modules:
        checks = check(generate(random.Random(number)), ["triton"])
    target = list(compiler.TARGETS)[number % len(compiler.TARGETS)]
    for module in modules[-1:]:
        compiler.build(module, target)
    print(number, *checks, target, flush=True)

"""What each family of rules is worth on the blocks with products: the time with it off, over the time with all on.

python block_families.py [REGEX]
"""

import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor

from block_suite import BLOCKS
from blocks import arguments, bind, build, check, reference, timer
from families import FAMILIES, print_table
from turns import turn

OFF = (*FAMILIES, "library")
PROCESSES = 7  # each holds a block's arguments in the GPU's memory


def ratios(position):
    block, times = BLOCKS[position], []
    with turn:
        args = arguments(block)
        expected = bind(block.fn, block, args)(), reference(block, args)
    for without in [], *([family] for family in OFF):
        call = bind(build("egfuse", block, without=without), block, args)
        turn.first_call_s(call)
        with turn:
            check(call(), *expected)
            times.append(timer(call, 7)[0])
    return [us / times[0] for us in times[1:]]


def main(only=""):
    chosen = {block.fn.__name__: n for n, block in enumerate(BLOCKS) if re.search(only, block.fn.__name__)}
    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool:
        print_table(OFF, zip(chosen, pool.map(ratios, chosen.values()), strict=True))


if __name__ == "__main__":
    main(*sys.argv[1:])

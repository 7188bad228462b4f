"""Lowers the tile schedules (`extract/schedule/tile/`). Start reading at `program.py`.

for both instructions
    places.py, fragments.py    which elements of a tile a thread has, and the values at those
    streams.py, steps.py       the loop of a stream, and which steps it takes; `limits.py` if data decides that
    step_work.py, online.py    the work of one step
    reads.py, writes.py        global memory; `panels.py` has the layout in shared memory
    cores.py                   what all these ask of the instruction
for `wgmma`                    program.py, group_cores.py, group_streams.py, column_values.py, rings.py, boxes.py
for `mma.sync`                 warps/
for few rows, from registers   thin.py, which uses none of the others
"""

"""Chooses the PTX for all that is particular to a GPU, once for both routes to it.

What is left has no narrow float, and only these statements: `Position`, `Let`, `Convert`, `Pack`, `Declare`, `Assign`,
`For`, `If`, `Comment`, `Instruction`, `Effect` and `Branches`.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from egfuse.codegen import ir
from egfuse.codegen.builder import constant
from egfuse.codegen.legalize.assembly import Effect, Instruction, elements, registers_text
from egfuse.codegen.legalize.atomics import extreme_into, multiply_into
from egfuse.codegen.legalize.bit_fields import Expander, Fields, bit_fields
from egfuse.codegen.legalize.dead_code import without_dead_code
from egfuse.codegen.legalize.extremes import GUARD, unguarded_extremes
from egfuse.codegen.legalize.hidden_indices import with_hidden_indices
from egfuse.codegen.legalize.ops import expand_ops
from egfuse.codegen.legalize.pairs import PAIRED_OPS, pair_ops
from egfuse.codegen.legalize.tensor_cores import TensorCores
from egfuse.codegen.legalize.words import PTX_TYPES, Words, word_count
from egfuse.codegen.math.expression import BITS_OF_SIZE
from egfuse.codegen.shared_memory import barriers
from egfuse.ir.dtypes import bfloat16, bool_, float8_e4m3fn, float8_e5m2, float16, float32, int32
from egfuse.ir.ops import OPS

_FLOAT8_CAPABILITY = 89
_VECTOR_ADD_CAPABILITY = _BFLOAT16_PAIRS_CAPABILITY = 90


def legalize_for_gpu(kernel: ir.Kernel, capability: int) -> ir.Kernel:
    """The result has its barriers among its arrays, and takes a narrow scalar as an integer of its size."""
    native = (float16, bfloat16, *((float8_e4m3fn, float8_e5m2) if capability >= _FLOAT8_CAPABILITY else ()))
    kernel = expand_ops(kernel, True, native)
    fields: Fields = {}
    # Beside tensor cores each instruction counts. Other kernels wait for memory.
    if any(isinstance(statement, ir.StartProducts | ir.WarpProduct) for statement in ir.walk(kernel.body)):
        kernel = pair_ops(kernel, (float16, bfloat16) if capability >= _BFLOAT16_PAIRS_CAPABILITY else (float16,))
        kernel = without_dead_code(kernel, fields := bit_fields(kernel))
    selector = _Selector(kernel, capability, fields)
    parameters = tuple(map(selector.parameter, kernel.parameters))
    if kernel.dependent:
        selector.add(Effect("wait_for_previous_kernel", "griddepcontrol.wait;"))
        selector.add(Effect("let_next_kernel_start", "griddepcontrol.launch_dependents;"))
    if kernel.barriers:
        selector.tensor_cores.open_barriers()
    body = (*selector.statements, *selector.rewrite(kernel.body, selector.select))
    shared = (*kernel.shared, *selector.barriers.values())
    if kernel.hides_indices and shared:
        body = with_hidden_indices(body)
    # The assembler lets roles trade registers only if it is told how many the kernel starts with.
    trades = any(role.registers for last in body[-1:] if isinstance(last, ir.Roles) for role in last.roles)
    return replace(kernel, parameters=parameters, shared=shared, body=body, must_fit=kernel.must_fit or trades)


def _space(address: ir.Address) -> str:
    return "global" if isinstance(address.memory, ir.Global) else "shared"


def _piece(address: ir.Address) -> Hashable:
    """The same for the elements of 16 bytes that start at a multiple of 16 from the index."""
    return address.memory, address.index, address.offset * address.memory.dtype.itemsize // 16


def _describe(size: int, registers: ir.Operand) -> str:
    return f"{8 * size}_bits" if size < 4 else f"{registers.dtype}x{registers.width}".removesuffix("x1")


def _access(size: int, registers: ir.Operand, first: int) -> tuple[str, str]:
    """The type suffix of a load or store of `size` bytes, and its registers, numbered from `first`."""
    if registers.width == 1:
        return f"{'u' if size < 4 else 'b'}{8 * size}", f"%{first}"
    return f"v{registers.width}.b{8 * registers.dtype.itemsize}", registers_text(first, registers.width)


class _Selector(Words):
    def __init__(self, kernel: ir.Kernel, capability: int, fields: Fields) -> None:
        super().__init__()
        self._fields, self._expander = fields, Expander(self)
        self._capability, self._changing = capability, kernel.changing
        statements = list(ir.walk(kernel.body))
        self._has_fragments = any(isinstance(statement, ir.WarpProduct) for statement in statements)
        self._unmasked = {_piece(s.address) for s in statements if isinstance(s, ir.Load) and s.mask is None}
        self._unguarded = unguarded_extremes(statements)
        self.barriers = barriers(kernel)
        self.tensor_cores = TensorCores(self, kernel, self.barriers)

    def parameter(self, parameter: ir.Global | ir.Value | ir.TensorMap) -> ir.Global | ir.Value | ir.TensorMap:
        if not isinstance(parameter, ir.Value) or not parameter.dtype.is_narrow:
            return parameter
        bits = ir.Value(f"{parameter.name}_bits", BITS_OF_SIZE[parameter.dtype.itemsize])
        self.emit(ir.Convert(self.held(parameter), bits))
        return bits

    def select(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Let(result) | ir.Convert(result) | ir.Pack(result) if result in self._fields:
                self.define(self.held(result), self._expander.expand(self._fields[result], result.dtype))
            case ir.Let(result, "where", (condition, ir.Constant() as a, ir.Constant() as b)) if (
                result.dtype.is_float and math.isfinite(a.value) and math.isfinite(b.value)
            ):
                self._choose_constant(result, condition, a, b)
            case ir.Let(result, "where", operands) if result.dtype.is_narrow:
                self.define(self.held(result), self.widen(self.choose(result, *operands), self.held(result).width))
            case ir.Let(result, op, operands) if result.dtype.is_narrow:
                text = f"{PAIRED_OPS[op]}.rn.{PTX_TYPES[result.dtype]}x2 %0, %1, %2;"
                self.add(
                    Instruction(self.held(result), f"{op}_{result.dtype}_pairs", text, tuple(map(self.use, operands)))
                )
            case ir.Let(result, "minimum" | "maximum" as op, operands) if result.dtype.is_integer:
                self._extreme(result, op, operands)
            case ir.Let(result, op, operands):
                if result.dtype is float32 and (ptx := OPS[op].ptx):
                    text = f"{ptx} {', '.join(f'%{n}' for n in range(len(operands) + 1))};"
                    self.add(Instruction(result, op, text, operands))
                else:
                    self.emit(statement)
            case ir.Convert(result, operand, bitwise) if result.dtype.is_narrow or operand.dtype.is_narrow:
                if bitwise:
                    converted = self.from_words(self.to_words(operand), result.dtype, result.width)
                else:
                    converted = self.decode(operand) if operand.dtype.is_narrow else self.encode(operand, result.dtype)
                self.define(self.held(result), converted)
            case ir.Convert(result, operand, False) if result.dtype.is_float and not operand.dtype.is_float:
                self._to_float(result, operand)
            case ir.Pack(result, picks) if result.dtype.is_narrow:
                self.define(self.held(result), self.repack(result, picks))
            case ir.Declare(result, initial):
                self.emit(ir.Declare(self.held(result), self.use(initial)))
            case ir.Assign(target, value):
                self.emit(ir.Assign(self.held(target), self.use(value)))
            case ir.Load(result, address, mask):
                self._load(result, address, mask)
            case ir.Put(address, value, mask, "add"):
                self._add_to(address, value, mask)
            case ir.Put(address, value, mask, "multiply"):
                multiply_into(self, address, value, mask)
            case ir.Put(address, value, mask, str(op)):
                extreme_into(self, op, address, value, mask)
            case ir.Store(address, value, mask) | ir.Put(address, value, mask):
                self._store(address, value, mask)
            case ir.Report(address, mask):
                self._store(address, constant(1, int32), mask)
            case ir.Position(result, "warp"):
                self.warp_number(result)
            case ir.Prefetch(address, mask):
                self.effect("prefetch", "prefetch.global.L2 [%0];", [address], mask)
            case ir.Copy():
                self._copy(statement)
            case ir.CommitCopies():
                self.add(Effect("commit_copies", "cp.async.commit_group;"))
            case ir.WaitCopies(pending):
                self.add(Effect(f"wait_copies_leaving_{pending}", f"cp.async.wait_group {pending};"))
            case ir.Shuffle(result, value, distance):
                self._shuffle(result, value, distance)
            case ir.Barrier():
                self.add(Effect("barrier", "bar.sync 0;"))
            case ir.WarpBarrier():
                self.add(Effect("warp_barrier", "bar.warp.sync -1;"))
            case ir.OpenMailboxes(mailboxes):
                self._open(mailboxes)
            case ir.JoinCluster():
                self.add(Effect("join_cluster", "barrier.cluster.wait;"))
            case ir.Send(address, rank, value):
                self._send(address, rank, value)
            case ir.Receive(mailbox):
                wait = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], 0;"
                text = f"{{ .reg .pred done; again: {wait} @!done bra again; }}"
                self.add(Effect("receive", text, (self._barrier(mailbox),)))
            case ir.Roles(roles):
                self.tensor_cores.branch(roles)
            case ir.Convert() | ir.Pack():  # common, and legal as they are
                self.emit(statement)
            case _:
                self.tensor_cores.select(statement)

    def _extreme(self, result: ir.Value, op: str, operands: Sequence[ir.Operand]) -> None:
        """As inline PTX, which the optimiser cannot narrow to the 32 bits that need a guard."""
        dtype = result.dtype if result.dtype.itemsize >= 4 else int32
        text = f"{op[:3]}.{'s' if dtype.lowest < 0 else 'u'}{8 * dtype.itemsize} %0, %1, %2;"
        name = f"{op}_{dtype}"
        if dtype.itemsize == 4 and result not in self._unguarded:
            name, text = f"guarded_{name}", text + GUARD
        wide = result if dtype is result.dtype else self.value(op, dtype, result.width)
        self.add(Instruction(wide, name, text, tuple(self.convert(operand, dtype) for operand in operands)))
        if wide is not result:
            self.emit(ir.Convert(result, wide))

    def _choose_constant(self, result: ir.Value, condition: ir.Operand, *sides: ir.Constant) -> None:
        """Avoids a fault of ptxas, which turns -0.0 into 0.0 in a `selp.f32` whose other side is 1 or -1.

        A choice that has -0.0 is made between integers with the same bits. LLVM could also create such a pair, by
        folding a later op into other constants, so the result passes through an opaque `mov`, which ptxas removes.
        """
        held, size = self.held(result), result.dtype.itemsize
        if result.dtype.is_narrow:
            chosen = self.widen(self.choose(result, condition, *sides), held.width)
        elif any(side.bits == result.dtype.to_bits(-0.0) for side in sides):
            chosen = self.apply("where", condition, *(replace(side, dtype=BITS_OF_SIZE[size]) for side in sides))
        else:
            chosen = self.apply("where", condition, *sides)
        text = f"mov.b{8 * held.dtype.itemsize} %0, %1;"
        self.add(Instruction(held, f"opaque_{chosen.dtype}_as_{held.dtype}", text, (chosen,)))

    def _to_float(self, result: ir.Value, operand: ir.Operand) -> None:
        """The optimiser converts a truth value by choosing between constants, even if an integer holds it."""
        if operand.dtype is bool_:
            self._choose_constant(result, operand, constant(1, result.dtype), constant(0, result.dtype))
        else:
            text = f"add.rn.f{8 * result.dtype.itemsize} %0, %1, 0.0;"
            self.add(Instruction(result, f"plus_zero_{result.dtype}", text, (self.convert(operand, result.dtype),)))

    def _load(self, result: ir.Value, address: ir.Address, mask: ir.Operand | None) -> None:
        dtype, size, space = result.dtype, result.dtype.itemsize * result.width, _space(address)
        registers = result if dtype.itemsize >= 4 else self.value("words", int32, word_count(dtype, result.width))
        suffix, names = _access(size, registers, 0)
        # A read-only load needs memory that is constant from the kernel's start, and may be moved above any wait.
        memory = address.memory
        is_constant = isinstance(memory, ir.Global) and not memory.in_place and memory.name not in self._changing
        read_only = ".nc" if is_constant else ""
        name = "load_coherent" if space == "global" and not read_only else f"load_{space}"
        # ptxas would make one wide load of this and an unmasked neighbour, and so read past the end of a tensor.
        is_apart = space == "global" and mask is not None and _piece(address) in self._unmasked
        name, hint = (f"{name}_apart", ".L1::evict_unchanged") if is_apart else (name, "")
        # The four lanes of a fragment's row take half a line of weights. Let L2 fetch the next step's half with it.
        if self._has_fragments and is_constant and size == 16:
            name, hint = f"{name}_whole_line", f"{hint}.L2::128B"
        text = f"ld.{space}{read_only}{hint}.{suffix} {names}, [%{registers.width}];"
        self.effect(f"{name}_{_describe(size, registers)}", text, [address], mask, registers)
        self._expander.loaded[result] = registers
        if registers is not result:
            self.define(self.held(result), self.from_words(registers, dtype, result.width))

    def _store(self, address: ir.Address, value: ir.Operand, mask: ir.Operand | None) -> None:
        size, space = value.dtype.itemsize * value.width, _space(address)
        registers = value if value.dtype.itemsize >= 4 else self.to_words(value)
        suffix, names = _access(size, registers, 1)
        name = f"store_{space}_{_describe(size, registers)}"
        self.effect(name, f"st.{space}.{suffix} [%0], {names};", [address, *elements(registers)], mask)

    def _copy(self, copy: ir.Copy) -> None:
        size = copy.width * copy.source.memory.dtype.itemsize
        text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [%0], [%1], {size}"
        if copy.fills and copy.mask is not None:
            text = f"{{ .reg .pred ignored; setp.eq.b32 ignored, %2, 0; {text}, ignored; }}"
            self.effect(f"copy_{size}_or_zeros", text, [copy.target, copy.source, (copy.mask, 0)])
        else:
            self.effect(f"copy_{size}", f"{text};", [copy.target, copy.source], copy.mask)

    def _add_to(self, address: ir.Address, value: ir.Operand, mask: ir.Operand | None) -> None:
        dtype, width = value.dtype, value.width
        if dtype is float32 and width > 1 and self._capability >= _VECTOR_ADD_CAPABILITY:
            text = f"red.global.add.v{width}.f32 [%0], {_access(4 * width, value, 1)[1]};"
            self.effect(f"add_to_{dtype}x{width}", text, [address, *elements(value)], mask)
            return
        text = f"red.global.add.{'f' if dtype.is_float else 'u'}{8 * dtype.itemsize} [%0], %1;"
        for element in range(width):
            self.effect(
                f"add_to_{dtype}", text, [replace(address, offset=address.offset + element), (value, element)], mask
            )

    def _shuffle(self, result: ir.Value, value: ir.Operand, distance: int) -> None:
        small = value.dtype.itemsize < 4
        registers = self.to_words(value) if small else value
        text = "shfl.sync.bfly.b32 %0, %1, %2, 31, -1;"
        if registers.dtype.itemsize == 8:
            halves = " ".join(f"shfl.sync.bfly.b32 {half}, {half}, %2, 31, -1;" for half in ("low", "high"))
            text = f"{{ .reg .b32 low, high; mov.b64 {{low, high}}, %1; {halves} mov.b64 %0, {{low, high}}; }}"
        arrived = [self.value("shuffled", registers.dtype) for _ in range(registers.width)]
        for element, scalar in enumerate(arrived):
            self.add(Effect("shuffle", text, ((registers, element), (constant(distance, int32), 0)), scalar))
        whole = self.pack([(scalar, 0) for scalar in arrived])
        self.define(self.held(result), self.from_words(whole, result.dtype, result.width) if small else whole)

    def _barrier(self, mailbox: ir.Memory) -> ir.Address:
        assert isinstance(mailbox, ir.Shared)
        return ir.Address(self.barriers[mailbox], constant(0, int32))

    def _open(self, mailboxes: Sequence[ir.Shared]) -> None:
        with self.in_first_thread():
            for mailbox in mailboxes:
                text = "mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                size = constant(mailbox.size * mailbox.dtype.itemsize, int32)
                self.add(Effect("open_mailbox", text, (self._barrier(mailbox), (size, 0))))
            self.publish_barriers()
        self.add(Effect("arrive_at_cluster", "barrier.cluster.arrive.relaxed;"))

    def _send(self, address: ir.Address, rank: ir.Operand, value: ir.Operand) -> None:
        remote = ".reg .b32 slot, bell; mapa.shared::cluster.u32 slot, %0, %2; mapa.shared::cluster.u32 bell, %1, %2; "
        store = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b{8 * value.dtype.itemsize}"
        text = f"{store} [slot], %3, [bell];"
        self.effect("send", text, [address, self._barrier(address.memory), (rank, 0), (value, 0)], before=remote)

"""Chooses the PTX for tensor cores, and for what feeds them on sm_90: the copy engine, its barriers, and roles."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from egfuse.codegen import ir
from egfuse.codegen.builder import constant
from egfuse.codegen.legalize.assembly import Branches, Effect, Input, elements, registers_text
from egfuse.codegen.legalize.words import PTX_TYPES, Words
from egfuse.codegen.registers import starting_registers
from egfuse.ir.dtypes import int32

# A matrix descriptor has the address in bits 0 to 13, the distance between panels in bits 16 to 29, and that between
# groups of 8 rows in bits 32 to 45, all in units of 16 bytes. A 1 in bits 62 and 63 means the 128-byte swizzle.
_DESCRIPTOR_UNIT = 8  # elements
_DESCRIPTOR_HIGH_WORD = 1 << 30 | 8 * 64 // _DESCRIPTOR_UNIT
_WATCHDOG_CYCLES = 1 << 34  # about ten seconds
_TRY_WAIT = "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
_WAIT = f"{{ .reg .pred done; again: {_TRY_WAIT} @!done bra again; }}"
_WAIT_OR_TRAP = (
    f"{{ .reg .pred done, late; .reg .u64 start, waited; {_TRY_WAIT} @done bra end; mov.u64 start, %%clock64; "
    "again: mov.u64 waited, %%clock64; sub.u64 waited, waited, start; "
    f"setp.gt.s64 late, waited, {_WATCHDOG_CYCLES}; @late trap; {_TRY_WAIT} @!done bra again; end: }}"
)


class TensorCores:
    """Emits into `words`. `barriers` has the array of each `PhaseBarriers`."""

    def __init__(
        self, words: Words, kernel: ir.Kernel, barriers: Mapping[ir.Shared | ir.PhaseBarriers, ir.Shared]
    ) -> None:
        self._words, self._kernel, self._barriers = words, kernel, barriers
        self._watched = _producer_waits(kernel)

    def select(self, statement: ir.Statement) -> None:
        """Any other statement is emitted as it is."""
        words = self._words
        match statement:
            case ir.LoadFragment(result, address, transposed):
                loaded = words.value("words", int32, 4)
                name, suffix = ("load_transposed_fragment", ".trans") if transposed else ("load_fragment", "")
                text = f"ldmatrix.sync.aligned.m8n8.x4{suffix}.shared.b16 {registers_text(0, 4)}, [%4];"
                words.effect(name, text, [address], result=loaded)
                words.define(words.held(result), words.from_words(loaded, result.dtype, result.width))
            case ir.StoreFragment(address, value):
                text = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {registers_text(1, 4)};"
                words.effect("store_fragment", text, [address, *elements(words.to_words(value))])
            case ir.WarpProduct(result, a, b, addend):
                kind = PTX_TYPES[a.dtype]
                operands = ", ".join(registers_text(*span) for span in ((0, 4), (4, 4), (8, 2), (10, 4)))
                text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"
                inputs = [*elements(words.use(a)), *elements(words.use(b)), *elements(addend)]
                words.effect(f"warp_product_{a.dtype}", text, inputs, result=result)
            case ir.Arrive(barriers, index, mask, 0):
                words.effect("arrive", "mbarrier.arrive.shared::cta.b64 _, [%0];", [self._at(barriers, index)], mask)
            case ir.Arrive(barriers, index, mask, size):
                text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                words.effect("arrive_expecting", text, [self._at(barriers, index), (constant(size, int32), 0)], mask)
            case ir.WaitPhase(barriers, index, parity):
                wait = ("wait_phase_or_trap", _WAIT_OR_TRAP) if statement in self._watched else ("wait_phase", _WAIT)
                words.effect(*wait, [self._at(barriers, index), (parity, 0)])
            case ir.LoadBox(target, map_, coordinates, barriers, index):
                rank, positions = len(coordinates), [(coordinate, 0) for coordinate in coordinates]
                copy = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
                text = f"{copy} [%0], [%1, {registers_text(2, rank)}], [%{2 + rank}];"
                words.effect(f"load_box_{rank}d", text, [target, map_, *positions, self._at(barriers, index)])
            case ir.StoreBox(source, map_, coordinates, mask):
                rank, positions = len(coordinates), [(coordinate, 0) for coordinate in coordinates]
                text = (
                    f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [%1, {registers_text(2, rank)}], [%0];"
                )
                words.effect(f"store_box_{rank}d", text, [source, map_, *positions], mask)
                words.effect("commit_boxes", "cp.async.bulk.commit_group;")
            case ir.WaitBoxes(pending):
                words.effect(f"wait_boxes_leaving_{pending}", f"cp.async.bulk.wait_group.read {pending};")
            case ir.AsyncFence():
                words.effect("async_fence", "fence.proxy.async.shared::cta;")
            case ir.Elect(result):
                elected = words.value("elected", int32)
                words.effect("elect", "{ .reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p; }", result=elected)
                words.define(result, words.apply("not_equal", elected, 0))
            case ir.StartProducts(products):
                self._start(products)
            case ir.Pin(values):
                every = [element for value in values for element in elements(value)]
                for start in range(0, len(every), 8):
                    some = tuple(every[start : start + 8])
                    words.add(Effect(f"computed_{len(some)}", "", some))
            case ir.WaitProducts(pending, sums):
                words.effect(f"wait_products_leaving_{pending}", f"wgmma.wait_group.sync.aligned {pending};")
                for variable in sums:
                    self._pin(variable)
            case _:
                words.emit(statement)

    def open_barriers(self) -> None:
        words = self._words
        with words.in_first_thread():
            for barriers in self._kernel.barriers:
                for index in range(barriers.size):
                    inputs: list[Input] = [self._at(barriers, constant(index, int32))]
                    inputs.append((constant(barriers.arrivals, int32), 0))
                    words.effect("open_barrier", "mbarrier.init.shared::cta.b64 [%0], %1;", inputs)
            words.publish_barriers()
        words.effect("barrier", "bar.sync 0;")

    def branch(self, roles: Sequence[ir.Role]) -> None:
        """Emits the choice among `roles`, whose bodies are legalized."""
        warp, start = self._words.value("warp", int32), starting_registers(self._kernel)
        self._words.warp_number(warp)

        def with_registers(role: ir.Role) -> ir.Role:
            if role.registers is None or role.registers == start:
                return role
            verb, change = ("take", "inc") if role.registers > start else ("keep", "dec")
            text = f"setmaxnreg.{change}.sync.aligned.u32 {role.registers};"
            first = Effect(f"{verb}_{role.registers}_registers", text)
            return replace(role, body=(first, *role.body))  # type: ignore[arg-type]

        self._words.emit(Branches(tuple(map(with_registers, roles)), warp))

    def _at(self, barriers: ir.PhaseBarriers, index: ir.Operand) -> ir.Address:
        return ir.Address(self._barriers[barriers], index)

    def _pin(self, variable: ir.Value) -> None:
        """Compilers do not know that a product is asynchronous. This keeps them from moving the arithmetic on its
        registers down past the fence before it, or up past the wait after it."""
        self._words.add(Effect(f"pin_{variable.dtype}x{variable.width}", "", (), variable, "updated"))

    def _start(self, products: Sequence[ir.GroupProduct]) -> None:
        words = self._words
        first_uses = {product.sums: product for product in reversed(products)}
        for sums, product in reversed(first_uses.items()):
            if product.adds:
                self._pin(sums)
        held: dict[ir.Operand, ir.Value] = {}
        for a in dict.fromkeys(product.a for product in products if not isinstance(product.a, ir.Panels)):
            held[a] = words.declare("fragment", words.use(a))
            self._pin(held[a])
        words.effect("products_fence", "wgmma.fence.sync.aligned;")
        for product in products:
            self._multiply(
                product, self._descriptor(product.a) if isinstance(product.a, ir.Panels) else held[product.a]
            )
        words.effect("commit_products", "wgmma.commit_group.sync.aligned;")

    def _descriptor(self, panels: ir.Panels) -> ir.Operand:
        """Its low word. That is computed once for each index, and the others of a group differ from it by constants."""
        words, address = self._words, panels.address

        def compute() -> tuple[ir.Value, int]:
            low = words.value("descriptor", int32)
            # In a cluster, a shared address has the block's rank in its high bits.
            words.effect("descriptor_of", "and.b32 %0, %1, 0x3ffff; shr.u32 %0, %0, 4;", [address], result=low)
            return low, address.offset

        low, offset = words.once((address.memory, address.index), compute)
        added = (address.offset - offset) // _DESCRIPTOR_UNIT + ((panels.stride or 0) // _DESCRIPTOR_UNIT << 16)
        return words.apply("add", low, added) if added else low

    def _multiply(self, product: ir.GroupProduct, a: ir.Operand) -> None:
        """`a` is a descriptor's low word, or the four words of a fragment."""
        sums, dtype = product.sums, product.b.address.memory.dtype
        inputs = (*elements(a), (self._descriptor(product.b), 0))
        a_at, b_at = sums.width, sums.width + a.width
        before = f".reg .b64 b; mov.b64 b, {{%{b_at}, {_DESCRIPTOR_HIGH_WORD:#x}}}; "
        shared = [panels for panels in (product.a, product.b) if isinstance(panels, ir.Panels)]
        layouts = "".join("k" if panels.stride is None else "t" for panels in shared)
        if isinstance(product.a, ir.Panels):
            before, a_text = f".reg .b64 a; mov.b64 a, {{%{a_at}, {_DESCRIPTOR_HIGH_WORD:#x}}}; {before}", "a"
        else:
            a_text, layouts = registers_text(a_at, 4), f"r{layouts}"
        shape, kind = f"m64n{2 * sums.width}k16", PTX_TYPES[dtype]
        transposes = ", ".join("0" if panels.stride is None else "1" for panels in shared)
        operands = f"{registers_text(0, sums.width)}, {a_text}, b, {int(product.adds)}, 1, 1, {transposes}"
        text = f"{{ {before}wgmma.mma_async.sync.aligned.{shape}.f32.{kind}.{kind} {operands}; }}"
        name = f"{'add' if product.adds else 'set'}_product_{shape}_{layouts}_{dtype}"
        self._words.add(Effect(name, text, inputs, sums, "updated" if product.adds else "assigned"))


def _producer_waits(kernel: ir.Kernel) -> set[ir.Statement]:
    """The waits that get a watchdog, so that a deadlock ends in an error: those of the warps that load boxes, which
    have time to spare. If they end by waiting for their buffers to be released, they outlast any that is stuck."""
    last = kernel.body[-1] if kernel.body else None
    bodies = [role.body for role in last.roles] if isinstance(last, ir.Roles) else [kernel.body]
    loading = (body for body in bodies if kernel.barriers and any(isinstance(s, ir.LoadBox) for s in ir.walk(body)))
    return {statement for body in loading for statement in ir.walk(body) if isinstance(statement, ir.WaitPhase)}

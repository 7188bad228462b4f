"""Checks the rules of `ir` that a kernel's text decides. The simulator checks those that only a run can."""

from dataclasses import dataclass, replace

from egfuse.codegen import ir, registers
from egfuse.codegen.ir import MOST_IN_PHASE, PANEL_ALIGNMENT
from egfuse.ir.dtypes import DType, bfloat16, bool_, float16, float32, int32, int64
from egfuse.ir.ops import OPS

_RESERVED = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
    co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype default
    delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long
    mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename union unsigned using virtual void volatile wchar_t while xor
    xor_eq blockDim blockIdx gridDim threadIdx warpSize TensorMap""".split()  # noqa: SIM905
)
_GPU_ONLY = (
    ir.Copy, ir.CommitCopies, ir.WaitCopies, ir.Shuffle, ir.Barrier, ir.OpenMailboxes, ir.JoinCluster, ir.Send,
    ir.Receive, ir.WarpBarrier,
)  # fmt: skip
_PRODUCTS = (ir.LoadFragment, ir.StoreFragment, ir.WarpProduct, ir.StartProducts, ir.WaitProducts, ir.Pin)
_PIPELINE = (ir.Arrive, ir.WaitPhase, ir.LoadBox, ir.StoreBox, ir.WaitBoxes, ir.AsyncFence, ir.Elect, ir.Roles)


class InvalidKernel(Exception):
    """A kernel breaks a rule of the IR. That is a bug in what built it, and nothing that a user did."""


def verify(kernel: ir.Kernel) -> None:
    """Raises `InvalidKernel`, which names the rule and the statement that breaks it."""
    verifier = _Verifier(kernel)
    try:
        verifier.check_kernel()
    except InvalidKernel as broken:
        place = "" if verifier.statement is None else f"\n  in {_outline(verifier.statement)}"
        raise InvalidKernel(f"kernel {kernel.name}: {broken}{place}") from None


def _outline(statement: ir.Statement) -> str:
    if isinstance(statement, ir.Roles):
        return repr([replace(role, body=()) for role in statement.roles])
    return repr(replace(statement, body=()) if isinstance(statement, ir.For | ir.If) else statement)


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise InvalidKernel(rule)


def _check_text(text: str) -> None:
    _require(text.isascii() and text.isprintable(), f"{text!r} is not one line of printable ASCII")


def _check_name(name: str) -> None:
    if not (name.isascii() and name.isidentifier()):
        raise InvalidKernel(f"{name!r} is not an ASCII identifier")
    if name in _RESERVED or name[0] == "_" or "__" in name:
        raise InvalidKernel(f"the name {name} is reserved")


@dataclass(frozen=True)
class _Context:
    """What is sure to have run before a statement. Like a value, it lasts to the end of its block."""

    opened: tuple[ir.Shared, ...] | None = None
    joined: bool = False
    in_loop: bool = False
    in_role: bool = False


class _Verifier:
    """This runs on every compile, so the common statements come first and build no message unless they fail."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.gpu = kernel.threads != 1
        self.statement: ir.Statement | None = None
        self.names: set[str] = set()
        self.memories: set[ir.Memory] = set()
        self.visible: dict[ir.Value, None] = {}  # in order of definition, so that a block's end pops its own
        self.variables: set[ir.Value] = set()
        self.context = _Context()
        self.mailboxes: set[ir.Memory] = set()
        self.stored: set[ir.Memory] = set()

    def check_kernel(self) -> None:
        kernel = self.kernel
        _check_name(kernel.name)
        for line in kernel.header:
            _check_text(line)
        if self.gpu:
            _require(kernel.threads in range(32, 1025, 32), "a block has a multiple of 32 threads, and 1024 at most")
        _require(1 <= kernel.cluster <= (16 if self.gpu else 1), "a cluster has 1 to 16 blocks, and 1 on the CPU")
        _require(kernel.resident >= 1, "at least one block is resident")
        for parameter in kernel.parameters:
            if isinstance(parameter, ir.Value):
                _require(parameter.width == 1, f"the parameter {parameter.name} is not a scalar")
                self.define(parameter)
            elif isinstance(parameter, ir.TensorMap):
                self.check_map(parameter)
            else:
                self.claim(parameter.name)
                self.memories.add(parameter)
        for shared in kernel.shared:
            _require(shared.size >= 0, f"{shared.name} has a negative size")
            is_possible = shared.alignment.bit_count() == 1 and shared.alignment <= PANEL_ALIGNMENT
            _require(is_possible, f"the alignment of {shared.name} is a power of 2, and {PANEL_ALIGNMENT} at most")
            self.claim(shared.name)
            self.memories.add(shared)
        for barriers in kernel.barriers:
            _require(self.gpu, "a CPU kernel has no barrier")
            _require(barriers.size >= 1 and 0 < barriers.arrivals <= MOST_IN_PHASE, f"{barriers} cannot be made")
            self.claim(barriers.name)
        self.check_block(kernel.body)
        self.statement = None
        for shared in kernel.shared:
            if shared in self.mailboxes:
                _require(shared not in self.stored, f"only Send may write to the mailbox {shared.name}")

    def claim(self, name: str) -> None:
        _check_name(name)
        if name in self.names:
            raise InvalidKernel(f"the name {name} is defined twice")
        self.names.add(name)

    def define(self, value: ir.Value) -> None:
        self.claim(value.name)
        if value.width < 1:
            raise InvalidKernel(f"{value.name} has no elements")
        self.visible[value] = None

    def use(self, operand: ir.Operand) -> None:
        if isinstance(operand, ir.Value):
            if operand not in self.visible:
                raise InvalidKernel(f"{operand.name} is used where it is not defined")
        elif operand.bits >> (1 if operand.dtype is bool_ else 8 * operand.dtype.itemsize) or operand.width < 1:
            raise InvalidKernel(f"{operand} is not a constant of its type")

    def use_as(self, operand: ir.Operand, dtype: DType, width: int, role: str) -> None:
        self.use(operand)
        if operand.dtype is not dtype or operand.width != width:
            raise InvalidKernel(f"{role} must be {width} x {dtype}, not {operand.width} x {operand.dtype}")

    def check_block(self, body: tuple[ir.Statement, ...]) -> None:
        for statement in body:
            self.statement = statement
            match statement:
                case ir.Let():
                    self.check_let(statement)
                case ir.Pack():
                    self.check_pack(statement)
                case ir.Convert():
                    self.check_convert(statement)
                case ir.Load() | ir.Store() | ir.Put() | ir.Report():
                    self.check_access(statement)
                case ir.Prefetch(address, mask):
                    _require(self.gpu or mask is None, "a prefetch on the CPU has no mask")
                    _require(not self.gpu or isinstance(address.memory, ir.Global), "a GPU prefetches global memory")
                    self.check_address(address, address.memory.dtype, 1, mask)
                case _ if isinstance(statement, _GPU_ONLY):
                    _require(self.gpu, "a CPU kernel has no barrier, shuffle, copy or mailbox")
                    self.check_cooperation(statement)
                case _ if isinstance(statement, _PRODUCTS):
                    _require(self.gpu, "a CPU kernel has no tensor cores")
                    self.check_products(statement)
                case _ if isinstance(statement, _PIPELINE):
                    _require(self.gpu, "a CPU kernel has no barrier, copy engine or warps")
                    self.check_pipeline(statement)
                case _:
                    self.check_structure(statement)

    def check_let(self, let: ir.Let) -> None:
        op, operands, result = OPS.get(let.op), let.operands, let.result
        if op is None:
            raise InvalidKernel(f"there is no op {let.op!r}")
        if len(operands) != op.arity:
            raise InvalidKernel(f"{op.name} takes {op.arity} operands")
        dtype = operands[-1].dtype
        expected = bool_ if op.name == "where" else dtype
        for operand in operands:
            self.use(operand)
            if operand.dtype is not expected:
                raise InvalidKernel(f"an operand of {op.name} must be {expected}, not {operand.dtype}")
            if operand.width != result.width and operand.width != 1:
                raise InvalidKernel("an operand has the result's width, or is a scalar")
            expected = dtype
        if dtype.number_kind not in op.kinds:
            raise InvalidKernel(f"{op.name} does not take {dtype}")
        if dtype.itemsize < 4 and dtype.is_narrow and op.name != "where":
            raise InvalidKernel(f"{op.name} does not compute in the narrow float {dtype}")
        if result.dtype is not (bool_ if op.predicate else dtype):
            raise InvalidKernel(f"{op.name} of {dtype} does not give {result.dtype}")
        self.define(result)

    def check_pack(self, pack: ir.Pack) -> None:
        result = pack.result
        _require(len(pack.elements) == result.width, "a pack names a source for each of its elements")
        for operand, element in pack.elements:
            self.use(operand)
            if operand.dtype is not result.dtype or not 0 <= element < operand.width:
                raise InvalidKernel(f"{operand} has no element {element} of {result.dtype}")
        self.define(result)

    def check_convert(self, convert: ir.Convert) -> None:
        result, operand = convert.result, convert.operand
        self.use(operand)
        _require(operand.width == result.width, "a conversion keeps the width")
        if convert.bitwise:
            _require(operand.dtype.itemsize == result.dtype.itemsize, "a bitwise conversion keeps the size")
        self.define(result)

    def check_address(self, address: ir.Address, dtype: DType, width: int, mask: ir.Operand | None) -> None:
        memory, index = address.memory, address.index
        if memory not in self.memories:
            raise InvalidKernel(f"{memory.name} is not a memory of this kernel")
        if memory.dtype is not dtype:
            raise InvalidKernel(f"{memory.name} holds {memory.dtype}, not {dtype}")
        if self.gpu and width * dtype.itemsize not in (1, 2, 4, 8, 16):
            raise InvalidKernel(f"a GPU accesses 1, 2, 4, 8 or 16 bytes, not {width * dtype.itemsize}")
        self.use_as(index, int64 if index.dtype is int64 else int32, 1, "an index")
        self.check_mask(mask)

    def check_mask(self, mask: ir.Operand | None) -> None:
        if mask is not None:
            self.use_as(mask, bool_, 1, "a mask")

    def check_direction(self, memory: ir.Memory, writes: bool) -> None:
        if isinstance(memory, ir.Global) and memory.written != writes and not memory.in_place:
            raise InvalidKernel(f"{memory.name} is {'read-only' if writes else 'written, so it may not be read'}")
        if writes:
            self.stored.add(memory)

    def check_access(self, access: ir.Load | ir.Store | ir.Put | ir.Report) -> None:
        self.check_direction(access.address.memory, writes=not isinstance(access, ir.Load))
        match access:
            case ir.Load():
                self.check_address(access.address, access.result.dtype, access.result.width, access.mask)
                self.define(access.result)
            case ir.Store():
                self.use(access.value)
                self.check_address(access.address, access.value.dtype, access.value.width, access.mask)
            case ir.Put(address, value, mask, combine):
                _require(isinstance(address.memory, ir.Global), "a put goes to global memory")
                _require(not combine or value.dtype.itemsize >= 4, "only elements of 4 or 8 bytes are combined")
                self.use(value)
                self.check_address(address, value.dtype, value.width, mask)
            case ir.Report():
                _require(isinstance(access.address.memory, ir.Global), "a report goes to global memory")
                self.check_address(access.address, int32, 1, access.mask)

    def check_structure(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Assign(target, value):
                self.use(target)
                _require(target in self.variables, "only a declared value may be assigned")
                self.use_as(value, target.dtype, target.width, "an assigned value")
            case ir.Declare(result, initial):
                self.use_as(initial, result.dtype, result.width, "an initial value")
                self.define(result)
                self.variables.add(result)
            case ir.If(condition, body):
                self.use_as(condition, bool_, 1, "a condition")
                self.check_nested(body, None)
            case ir.For(counter, count, body):
                _require(counter.dtype.is_integer and counter.width == 1, "a counter is a scalar integer")
                self.use_as(count, counter.dtype, 1, "a count")
                self.check_nested(body, counter)
            case ir.Position(result, of):
                _require(of in ("thread", "warp", "block"), "a position is of a thread, a warp or a block")
                _require(self.gpu or of != "warp", "a CPU kernel has no warps")
                _require(result.dtype is int32 and result.width == 1, "a position is a scalar int32")
                self.define(result)
            case ir.Comment(text):
                _check_text(text)
            case _:
                raise InvalidKernel("this is not a statement")

    def check_nested(self, body: tuple[ir.Statement, ...], counter: ir.Value | None) -> None:
        visible, context = len(self.visible), self.context
        if counter is not None:
            self.define(counter)
            self.context = replace(context, in_loop=True)
        self.check_block(body)
        self.context = context
        while len(self.visible) > visible:
            self.visible.popitem()

    def check_cooperation(self, statement: ir.Statement) -> None:
        context = self.context
        match statement:
            case ir.Shuffle(result, value, distance):
                _require(0 < distance < 32, "a shuffle's distance is from 1 to 31")
                self.use_as(value, result.dtype, result.width, "a shuffled value")
                self.define(result)
            case ir.Copy(target, source, width, mask):
                inward = isinstance(target.memory, ir.Shared) and isinstance(source.memory, ir.Global)
                _require(inward, "a copy goes from global to shared memory")
                _require(width * source.memory.dtype.itemsize in (4, 8, 16), "a copy moves 4, 8 or 16 bytes")
                for address, writes in (source, False), (target, True):
                    self.check_direction(address.memory, writes)
                    self.check_address(address, source.memory.dtype, width, mask)
            case ir.Barrier():
                _require(not context.in_role, "a role holds no barrier of the whole block")
            case ir.WaitCopies(pending):
                _require(pending >= 0, "the number of pending groups is not negative")
            case ir.OpenMailboxes(mailboxes):
                _require(context.opened is None and not context.in_loop, "mailboxes are opened once")
                _require(self.kernel.cluster > 1, "mailboxes need a cluster of several blocks, as `st.async` does")
                _require(len(set(mailboxes)) == len(mailboxes), "a mailbox is opened once")
                for mailbox in mailboxes:
                    _require(mailbox in self.kernel.shared, f"{mailbox.name} is not a shared memory of this kernel")
                    _require(mailbox.dtype.itemsize in (4, 8), "a mailbox has elements of 4 or 8 bytes")
                self.mailboxes.update(mailboxes)
                self.context = replace(context, opened=mailboxes)
            case ir.JoinCluster():
                _require(context.opened is not None, "OpenMailboxes comes before JoinCluster")
                _require(not context.joined and not context.in_loop, "the cluster is joined once")
                self.context = replace(context, joined=True)
            case ir.Send(address, rank, value):
                self.check_mailbox(address.memory)
                self.check_address(address, value.dtype, 1, None)
                self.use_as(value, value.dtype, 1, "a value sent")
                self.use_as(rank, int32, 1, "a rank")
            case ir.Receive(mailbox):
                self.check_mailbox(mailbox)

    def check_mailbox(self, memory: ir.Memory) -> None:
        _require(self.context.joined, "JoinCluster comes before Send and Receive")
        _require(memory in (self.context.opened or ()), f"{memory.name} is not an open mailbox")

    def check_products(self, statement: ir.Statement) -> None:
        match statement:
            case ir.LoadFragment(result, address):
                _require(result.width == 8, "a fragment of four matrices has width 8")
                self.check_matrix(address, result.dtype, 16)
                self.define(result)
            case ir.StoreFragment(address, value):
                self.use_as(value, value.dtype, 8, "a fragment of four matrices")
                self.check_matrix(address, value.dtype, 16)
                self.stored.add(address.memory)
            case ir.WarpProduct(result, a, b, addend):
                _require(a.dtype in (bfloat16, float16), "tensor cores multiply bfloat16 or float16")
                self.use_as(a, a.dtype, 8, "a left operand")
                self.use_as(b, a.dtype, 4, "a right operand")
                self.use_as(addend, float32, 4, "an addend")
                _require(result.dtype is float32 and result.width == 4, "a warp's product is 4 x float32")
                self.define(result)
            case ir.StartProducts(products):
                for product in products:
                    self.check_group_product(product)
            case ir.Pin(values):
                for each in values:
                    self.use(each)
                    _require(each.dtype is float32, "only float32 values are pinned")
            case ir.WaitProducts(pending, sums):
                _require(pending >= 0, "the number of pending groups is not negative")
                for each in sums:
                    self.check_sums(each)

    def check_group_product(self, product: ir.GroupProduct) -> None:
        dtype = product.b.address.memory.dtype
        _require(dtype in (bfloat16, float16), "tensor cores multiply bfloat16 or float16")
        _require(self.kernel.threads >= 128, "a warpgroup has 128 threads")
        self.check_sums(product.sums)
        needed, start = registers.product_registers(product), registers.starting_registers(self.kernel)
        _require(needed <= start, f"a product needs {needed} registers, and each thread starts with {start}")
        for operand in product.a, product.b:
            if not isinstance(operand, ir.Panels):
                self.use_as(operand, dtype, 8, "a left operand")
                continue
            self.check_matrix(operand.address, dtype, PANEL_ALIGNMENT)
            stride_bytes = 2 * (operand.stride or 0)
            _require(stride_bytes in range(0, 1 << 18, PANEL_ALIGNMENT), "panels are a multiple of 1,024 bytes apart")

    def check_sums(self, sums: ir.Value) -> None:
        self.use(sums)
        _require(sums in self.variables, "the sums of a warpgroup's product are a declared value")
        _require(sums.dtype is float32 and sums.width in range(4, 129, 4), "sums are 4 to 128 float32, in fours")

    def check_matrix(self, address: ir.Address, dtype: DType, alignment: int) -> None:
        memory = address.memory
        _require(dtype.itemsize == 2, "fragments and panels have elements of 16 bits")
        is_aligned = isinstance(memory, ir.Shared) and memory.alignment >= alignment
        _require(is_aligned, f"{memory.name} is not shared memory that is aligned to {alignment} bytes")
        self.check_address(address, dtype, 8, None)

    def check_map(self, map_: ir.TensorMap) -> None:
        self.claim(map_.name)
        box = map_.box
        _require(self.gpu and map_.dtype.itemsize == 2, "a tensor map is for a GPU, and for elements of 16 bits")
        is_panel = 2 <= len(box) <= 5 and box[0] == 64 and 1 <= box[1] <= 256 and all(n == 1 for n in box[2:])
        _require(is_panel, f"the box of {map_.name} is not a panel")

    def check_pipeline(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Arrive(barriers, index, mask, expected_bytes):
                self.check_barrier(barriers, index)
                _require(0 <= expected_bytes <= MOST_IN_PHASE, "a barrier expects less than 1 MiB")
                self.check_mask(mask)
            case ir.WaitPhase(barriers, index, parity):
                self.check_barrier(barriers, index)
                self.use_as(parity, int32, 1, "a parity")
            case ir.LoadBox(target, map_, coordinates, barriers, index):
                _require(not map_.written, f"{map_.name} is written, so it may not be read")
                self.check_box(target, map_, coordinates)
                self.check_barrier(barriers, index)
            case ir.StoreBox(source, map_, coordinates, mask):
                _require(map_.written, f"{map_.name} is read-only")
                self.check_box(source, map_, coordinates)
                self.check_mask(mask)
            case ir.WaitBoxes(pending):
                _require(pending >= 0, "the number of pending boxes is not negative")
            case ir.Elect(result):
                _require(result.dtype is bool_ and result.width == 1, "an election gives a scalar bool")
                self.define(result)
            case ir.Roles(roles):
                _require(statement is self.kernel.body[-1], "roles are the kernel's last statement")
                self.check_roles(roles)

    def check_barrier(self, barriers: ir.PhaseBarriers, index: ir.Operand) -> None:
        _require(barriers in self.kernel.barriers, f"{barriers.name} are not barriers of this kernel")
        self.use_as(index, int32, 1, "a barrier's index")

    def check_box(self, address: ir.Address, map_: ir.TensorMap, coordinates: tuple[ir.Operand, ...]) -> None:
        _require(map_ in self.kernel.parameters, f"{map_.name} is not a tensor map of this kernel")
        _require(len(coordinates) == len(map_.box), "a box has a coordinate for each axis")
        for coordinate in coordinates:
            self.use_as(coordinate, int32, 1, "a coordinate")
        self.check_matrix(address, map_.dtype, PANEL_ALIGNMENT)

    def check_roles(self, roles: tuple[ir.Role, ...]) -> None:
        _require(32 * sum(role.warps for role in roles) == self.kernel.threads, "roles divide all the block's warps")
        possible = range(registers.FEWEST, registers.MOST + 1, registers.STEP)
        start = registers.starting_registers(self.kernel)
        for number, role in enumerate(roles, 1):
            may_be_partial = number == len(roles) and role.registers is None
            _require(role.warps > 0 and (role.warps % 4 == 0 or may_be_partial), "a role has whole warpgroups")
            _require(
                role.registers is None or role.registers in possible, "a thread has 24 to 256 registers, in eights"
            )
        # A role that asks for registers which no other gives up would wait for ever.
        taken = sum(role.warps * ((role.registers or start) - start) for role in roles)
        _require(
            taken <= 0, f"roles take more registers than they give up, from the {start} that each thread starts with"
        )
        self.context = replace(self.context, in_role=True)
        for role in roles:
            self.check_nested(role.body, None)

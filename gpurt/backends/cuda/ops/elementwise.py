"""Generates C++ for fused elementwise ops: the `Chain` struct of `kernels/elementwise/chain.cuh`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpurt import dims, dtypes, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import c_type, include_lines
from gpurt.backends.cuda.passes.epilogue_range import EpilogueRange
from gpurt.backends.cuda.steps import Argument, reads, writes
from gpurt.dims import Shape
from gpurt.dtypes import HALVES, DType
from gpurt.plan.elementwise_fusion import ElementwiseChain, is_immediate
from gpurt.plan.views import Buffer, StridedView
from gpurt.prims import Tensor
from gpurt.prims.scalars import SCALARS

_PAIRED_OPS = ("add", "subtract", "multiply", "maximum", "minimum")  # of elementwise/half2.cuh


@dataclass(frozen=True)
class GeneratedChain:
    """The C++ of a fused elementwise chain, and the kernel argument that holds its operands."""

    headers: tuple[str, ...]  # in `kernels/`, which `definition` needs
    definition: str  # of the C++ struct `Chain`
    argument: Argument  # its value
    views: tuple[StridedView, ...] = ()  # the operands that it loads, and then the result

    @property
    def source(self) -> str:
        return f"{include_lines(self.headers)}\n{self.definition}"


def loaded_operands(
    builder: StepBuilder, chain: ElementwiseChain, shape: Shape, in_registers: Sequence[Tensor] = ()
) -> Iterator[tuple[Tensor, StridedView]]:
    """Yields each operand that a chain loads from memory, with its view broadcast to `shape`."""
    for tensor in chain.operands:
        if tensor not in in_registers and not is_immediate(tensor):
            yield tensor, builder.view(tensor).broadcast(shape)


def generate_epilogue(
    builder: StepBuilder, chain: ElementwiseChain, accumulated: Sequence[Tensor], indexed: Shape | None = None
) -> GeneratedChain:
    """Generates a GEMM's epilogue over rows and columns, whose accumulators are `accumulated`.

    A kernel that indexes its output by another shape passes that as `indexed`.
    """
    shape = chain.result.shape
    matrix = indexed or (dims.product(shape[:-1]), shape[-1])
    operands = loaded_operands(builder, chain, shape, accumulated)
    views = {tensor: builder.reshaped(view, matrix) for tensor, view in operands}
    result = builder.reshaped(builder.result(chain.result, builder.formats.of_gemm(chain.result)), matrix)
    # A bias has only the last axis, so that a kernel reads it once for several rows.
    strides = [
        view.strides[-1:] if x.rank == 1 and not indexed else view.strides for x, view in views.items()
    ]
    return generate_chain(builder, chain, views, result, [*strides, result.strides], accumulated)


def _widens_sums(node: prims.Node, accumulated: Sequence[Tensor]) -> bool:
    """Whether the node casts a GEMM's accumulators to float32, and so can take them unrounded."""
    x = node.operands[0]
    types = x.dtype, node.outputs[0].dtype
    is_widening = node.primitive is prims.CAST and types == (dtypes.FLOAT16, dtypes.FLOAT32)
    # A norm's output may stand for a Cast, so it does not count.
    return is_widening and x in accumulated and x.made_by(prims.NORMALIZE) is None


def op_names(chain: ElementwiseChain) -> str:
    """Returns the chain's operations in order, such as "add+gelu", for a tuning key."""
    return "+".join(node.attributes.get("op", node.primitive.name) for node in chain.nodes)


def extra_results(builder: StepBuilder, chain: ElementwiseChain, result: StridedView) -> list[StridedView]:
    """Allocates a buffer for each of the chain's further outputs, in the same layout as `result`."""
    views = []
    for tensor in chain.extra_results:
        buffer = Buffer(result.buffer.nbytes * (tensor.dtype.itemsize // result.dtype.itemsize))
        builder.alias(tensor, replace(builder.view(chain.result), buffer=buffer, dtype=tensor.dtype))
        views.append(replace(result, buffer=buffer, dtype=tensor.dtype))
    return views


def _is_all_of_one_half_type(chain: ElementwiseChain, dtype: DType) -> bool:
    tensors = (*chain.operands, *(node.outputs[0] for node in chain.nodes))
    is_arithmetic = all(node.primitive is prims.MAP for node in chain.nodes)
    return dtype in HALVES and is_arithmetic and all(tensor.dtype == dtype for tensor in tensors)


def generate_chain(
    builder: StepBuilder,
    chain: ElementwiseChain,
    views: dict[Tensor, StridedView],
    result: StridedView,
    strides: Sequence[Shape],
    accumulated: Sequence[Tensor],
    classes: Sequence[str] = (),
) -> GeneratedChain:
    """Generates the C++ struct that loads a chain's operands, computes it, and stores its outputs.

    `strides` are those of `views` and then of `result`; an operand with fewer has only the last axes.
    `classes`, in the same order, are the subclasses of `Strided` for their layouts. Only numbers and entries
    of gpurt's tables become source.
    """
    rank = len(strides[-1])
    strides_of = dict(zip(views, strides, strict=False))
    classes = classes or ["Strided"] * len(strides)
    class_of = dict(zip(views, classes, strict=False))
    fields: list[str] = []
    statements = []
    loaded: dict[str, str] = {}  # the operands' types
    # An epilogue of one half-precision type computes two elements at once.
    half = c_type(result.dtype) if accumulated and _is_all_of_one_half_type(chain, result.dtype) else None
    arguments: list[Argument] = []
    names: dict[Tensor, str] = {}
    gated = EpilogueRange(chain).gated

    def define(tensor: Tensor, expression: str) -> None:
        # Each value is rounded to its own type, so that fusing never changes a result.
        names[tensor] = f"v{len(names)}"
        statements.append(f"const auto {names[tensor]}_exact = {expression};")
        rounded = f"scalar::as<{c_type(tensor.dtype)}>({names[tensor]}_exact)"
        statements.append(f"const auto {names[tensor]} = {rounded};")

    def take(element: str, step: int = 1) -> str:
        """Returns the C++ that reads an element, or a pair of them in a half-precision chain."""
        return f"scalar::take<{half}, LANES>(&{element}, {step})" if half else element

    for index, tensor in enumerate(chain.operands):
        if tensor in accumulated:
            define(tensor, take(f"sums[{accumulated.index(tensor)} * W + i]"))
        elif tensor in views:
            axes = len(strides_of[tensor])
            fields.append(f"{class_of[tensor]}<const {c_type(tensor.dtype)}, {axes}> x{index};")
            arguments.append((reads(views[tensor]), strides_of[tensor]))
            loaded[f"x{index}"] = c_type(tensor.dtype)
            define(tensor, take(f"operands.x{index}[i]"))
        else:
            fields.append(f"Value<{c_type(tensor.dtype)}> x{index};")
            arguments.append(prims.known_value(tensor).flat[0])
            define(tensor, take(f"x{index}.value", 0))
    for node in chain.nodes:
        operands = [names[tensor] for tensor in node.operands]
        if _widens_sums(node, accumulated):
            operands = [f"sums[{accumulated.index(node.operands[0])} * W + i]"]
        if node.primitive is prims.REQUIRE:
            check = f"check{len(fields)}"
            fields.append(f"Check {check};")
            arguments.append(builder.check(node.attributes["message"], node.origin))
            template = f"{check}.require({{0}}, {{1}})"
        elif node.primitive is prims.MAP:
            template = SCALARS[node.attributes["op"]].cuda
            if node in gated:
                operand = f"{{{gated[node]}}}"
                template = template.replace(operand, f"scalar::above_minus_infinity({operand})")
            if half and node.attributes["op"] not in _PAIRED_OPS:
                parameters = [f"a{index}" for index in range(len(operands))]
                head, body = ", ".join(f"float {name}" for name in parameters), template.format(*parameters)
                template = (
                    f"scalar::in_floats([]({head}) -> float {{{{ return {body}; }}}}, {', '.join(operands)})"
                )
        else:
            template = "{0} ? {1} : {2}" if node.primitive is prims.WHERE else "{0}"
        define(node.outputs[0], template.format(*operands))

    stored = {f"result{index or ''}": tensor for index, tensor in enumerate(chain.results)}
    types = {name: c_type(tensor.dtype) for name, tensor in stored.items()} | {"result": c_type(result.dtype)}

    def store(name: str, tensor: Tensor) -> str:
        if half:
            return f"scalar::put(&{name}_pack[i], {names[tensor]});"
        # The compiler would not fold a rounding to half precision into the next.
        rounds_again = tensor.dtype in HALVES and types[name] == c_type(tensor.dtype)
        value = f"widen({names[tensor]}_exact)" if rounds_again else names[tensor]
        return f"{name}_pack[i] = narrow<{types[name]}>({value});"

    has_checks = any(node.primitive is prims.REQUIRE for node in chain.nodes)
    lines = [
        "struct Chain {",
        *(f"  {field}" for field in fields),
        *(f"  {classes[-1]}<{types[name]}, {rank}> {name};" for name in stored),
        "  template <int W>",
        "  struct Operands {",
        *(f"    Pack<{type_name}, W> {name};" for name, type_name in loaded.items()),
        "  };",
        "  template <template <int, int> class At, int W>",
        f"  __device__ Operands<W> load(const At<{rank}, W>& at) const {{",
        f"    return {{{', '.join(f'at.load({name})' for name in loaded)}}};",
        "  }",
        "  template <class At, class Sums>",
        "  __device__ void run(const At& at, Sums sums) const { apply(at, load(at), sums); }",
        "  template <template <int, int> class At, int W, class Sums>",
        f"  __device__ void apply(const At<{rank}, W>& at, const Operands<W>& operands, Sums sums) const {{",
        f"    constexpr int LANES = {'scalar::LANES<W>' if half else 1};",
        *(f"    Pack<{types[name]}, W> {name}_pack;" for name in stored),
        "    #pragma unroll",
        "    for (int i = 0; i < W; i += LANES) {",
        # The spare lanes of a short pack hold zeros, which must not fail a check.
        *(["      if (i >= at.count) break;"] if has_checks else []),
        *(f"      {statement}" for statement in statements),
        *(f"      {store(name, tensor)}" for name, tensor in stored.items()),
        "    }",
        *(f"    at.store({name}, {name}_pack);" for name in stored),
        "  }",
        "};",
    ]
    arguments += [(writes(view), strides[-1]) for view in (result, *extra_results(builder, chain, result))]
    headers = ("elementwise/chain.cuh", *(["elementwise/half2.cuh"] if half else []))
    return GeneratedChain(headers, "\n".join(lines), tuple(arguments), (*views.values(), result))

"""Symbolic tensor sizes with guards, like PyTorch's SymInt.

A size (`Dim`) is a plain `int` or a `Sym`: a polynomial over the sizes that change from run to run. A `Sym`
knows its value in the run being traced, so code branches on it as on an `int`. Each such branch records a
guard in the `SymbolScope`, and a plan is replayed only where all its guards hold.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias, TypeVar

Result = TypeVar("Result")
Monomial: TypeAlias = tuple[int, ...]  # sorted indices of the scope's symbols
Polynomial: TypeAlias = tuple[tuple[Monomial, int], ...]  # sorted (monomial, coefficient) pairs

# Computes a derived symbol from the values of the earlier symbols. Equal derivations share a symbol.
Derivation: TypeAlias = Callable[[Sequence[int]], int]

_RELATIONS: dict[str, Callable[[int, int], bool]] = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}


@dataclass(frozen=True)
class Guard:
    """A condition on symbolic sizes that a run must meet to reuse a plan: `polynomial relation 0`."""

    polynomial: Polynomial
    relation: str

    def holds(self, symbol_values: Sequence[int]) -> bool:
        return _RELATIONS[self.relation](self.value(symbol_values), 0)

    def value(self, symbol_values: Sequence[int]) -> int:
        return _evaluate(self.polynomial, symbol_values)

    def __str__(self) -> str:
        return f"{_format_polynomial(self.polynomial)} {self.relation} 0"


@dataclass(frozen=True)
class _Quotient:
    """The derivation of a symbol that is a floor division."""

    dividend: Polynomial
    divisor: Polynomial

    def __call__(self, symbol_values: Sequence[int]) -> int:
        # A divisor below 1 fails its own guard.
        return _evaluate(self.dividend, symbol_values) // max(_evaluate(self.divisor, symbol_values), 1)

    def __str__(self) -> str:
        return f"({_format_polynomial(self.dividend)}) // ({_format_polynomial(self.divisor)})"


class SymbolScope:
    """The symbolic sizes of one plan, free and derived, with their ranges and the guards on them."""

    def __init__(self) -> None:
        self.traced_values: list[int] = []
        self.ranges: list[tuple[int, int]] = []
        self.symbols: list[Sym] = []  # the free ones, whose values come from the inputs
        self.derived: dict[Derivation, int] = {}  # the index of each derived symbol
        self.guards: dict[Guard, None] = {}

    def symbol(self, value: int, bound: int) -> Sym:
        """Adds a free symbol that ranges from 2 to `bound`. Sizes of 0 and 1 broadcast, so they stay ints."""
        self.symbols.append(self._add_symbol(value, (2, bound)))
        return self.symbols[-1]

    def quotient(self, dividend: Dim, divisor: Dim) -> Sym:
        """Returns a derived symbol for `dividend // divisor`. The divisor must be positive."""
        corners = [a // max(b, 1) for a in _value_range(dividend) for b in _value_range(divisor)]
        return self.derive(_Quotient(_terms(dividend), _terms(divisor)), (min(corners), max(corners)))

    def derive(
        self, derivation: Derivation, limits: tuple[int, int] | None = None, *, is_size: bool = True
    ) -> Sym:
        """Returns the symbol that `derivation` computes from earlier ones, within `limits` if known."""
        if derivation not in self.derived:
            value = derivation(self.traced_values)
            # A limit can be far more than any run will have, and memory is set aside for it.
            most = 2 * next_power_of_two(value)
            low, high = limits or (-2 * next_power_of_two(-value) if value < 0 else 0, most)
            self.derived[derivation] = len(self.ranges)
            self._add_symbol(value, (low, min(high, most) if is_size else high))
        return Sym(self, (((self.derived[derivation],), 1),))

    def append_derived(self, symbols: list[int]) -> list[int]:
        """Inserts the derived symbols' values among the free symbols' values, in place."""
        for derivation, index in self.derived.items():
            symbols.insert(index, derivation(symbols))
        return symbols

    def bind(self, symbols: list[int]) -> list[int] | None:
        """Returns all symbols' values from the free symbols', or None if a range or a guard fails."""
        for value, (low, high) in zip(self.append_derived(symbols), self.ranges, strict=True):
            if not low <= value <= high:
                return None
        for guard in self.guards:
            if not guard.holds(symbols):
                return None
        return symbols

    def copy_for_run(self, patterns: Iterable[Shape], shapes: Iterable[Sequence[int]]) -> SymbolScope:
        """Returns a copy, with no guards, for tracing a run in which `patterns` have these `shapes`."""
        pairs = (pair for each in zip(patterns, shapes, strict=True) for pair in zip(*each, strict=True))
        sizes = {dim.terms: value for dim, value in pairs if isinstance(dim, Sym)}
        symbol_values = self.bind([sizes[symbol.terms] for symbol in self.symbols])
        assert symbol_values is not None
        copy = SymbolScope()
        copy.traced_values, copy.ranges = symbol_values, list(self.ranges)
        copy.symbols = [Sym(copy, symbol.terms) for symbol in self.symbols]
        copy.derived = dict(self.derived)
        return copy

    def adopt(self, pattern: Shape) -> Shape:
        """Rebinds a symbolic shape to this scope, from the scope that this one was copied from."""
        return tuple(Sym(self, dim.terms) if isinstance(dim, Sym) else dim for dim in pattern)

    def describe(self) -> list[str]:
        return [
            *(f"{low} <= s{index} <= {high}" for index, (low, high) in enumerate(self.ranges)),
            *(f"s{index} = {derivation}" for derivation, index in self.derived.items()),
            *map(str, self.guards),
        ]

    def _add_symbol(self, value: int, value_range: tuple[int, int]) -> Sym:
        self.traced_values.append(value)
        self.ranges.append(value_range)
        return Sym(self, (((len(self.ranges) - 1,), 1),))


def _on_integers(method: Callable[[Sym, Dim], Result]) -> Callable[[Sym, Dim], Result]:
    """Decorates a `Sym` operator to return NotImplemented for a non-integer operand, such as a tensor."""

    @functools.wraps(method)
    def checked(self: Sym, other: Dim) -> Any:
        return method(self, other) if isinstance(other, int | Sym | Integral) else NotImplemented

    return checked


class Sym:
    """A symbolic size. Arithmetic builds a polynomial; a comparison or `int()` records a guard."""

    __slots__ = ("scope", "terms")

    def __init__(self, scope: SymbolScope, terms: Polynomial) -> None:
        self.scope = scope
        self.terms = terms

    @_on_integers
    def __add__(self, other: Dim) -> Dim:
        return self._from_terms((*self.terms, *_terms(other)))

    @_on_integers
    def __mul__(self, other: Dim) -> Dim:
        return self._from_terms(
            (tuple(sorted(a + b)), x * y) for a, x in self.terms for b, y in _terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    @_on_integers
    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    @_on_integers
    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    @_on_integers
    def __floordiv__(self, other: Dim) -> Dim:
        return self._divide(self, other)

    @_on_integers
    def __rfloordiv__(self, other: Dim) -> Dim:
        return self._divide(other, self)

    @_on_integers
    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    @_on_integers
    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | Sym) and _guarded_is_zero(self - other)

    @_on_integers
    def __ge__(self, other: Dim) -> bool:
        return _guarded_is_not_negative(self - other)

    @_on_integers
    def __le__(self, other: Dim) -> bool:
        return _guarded_is_not_negative(other - self)

    @_on_integers
    def __gt__(self, other: Dim) -> bool:
        return not self <= other

    @_on_integers
    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return not _guarded_is_zero(self)

    def __index__(self) -> int:
        value = traced_value(self)
        _guarded_is_zero(self - value)
        return value

    def __repr__(self) -> str:
        return _format_polynomial(self.terms)

    def _from_terms(self, terms: Iterable[tuple[Monomial, int]]) -> Dim:
        """Adds up like terms, and returns a plain int if no symbol is left."""
        totals: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            totals[monomial] = totals.get(monomial, 0) + coefficient
        kept = tuple(sorted(term for term in totals.items() if term[1]))
        return Sym(self.scope, kept) if any(monomial for monomial, _ in kept) else totals.get((), 0)

    def _divide(self, dividend: Dim, divisor: Dim) -> Dim:
        if divisor == 0:
            raise ZeroDivisionError("a size is divided by zero")
        if divisor < 0:
            return self._divide(-dividend, -divisor)
        exact = _exact_quotient(_terms(dividend), _terms(divisor))
        return self.scope.quotient(dividend, divisor) if exact is None else self._from_terms(exact)


Dim: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Dim, ...]


def evaluate(dim: Dim, symbol_values: Sequence[int]) -> int:
    return _evaluate(dim.terms, symbol_values) if isinstance(dim, Sym) else dim


def evaluate_shape(shape: Sequence[Dim], symbol_values: Sequence[int]) -> tuple[int, ...]:
    return tuple([_evaluate(dim.terms, symbol_values) if isinstance(dim, Sym) else dim for dim in shape])


def substitute(value: object, symbol_values: Sequence[int]) -> object:
    """Returns `value` with every `Sym` in it evaluated, through nested tuples."""
    if type(value) is tuple:
        return tuple([substitute(item, symbol_values) for item in value])
    return _evaluate(value.terms, symbol_values) if isinstance(value, Sym) else value


def specialize(value: Any, dim: Sym) -> Any:
    """Replaces `dim` with its traced value throughout nested tuples, and records that as a guard."""
    if type(value) is tuple:
        return tuple([specialize(item, dim) for item in value])
    return int(dim) if isinstance(value, Sym) and same(value, dim) else value


def is_static(value: object) -> bool:
    """Whether `value` is free of `Sym`s, through nested tuples and mappings."""
    if isinstance(value, Mapping):
        value = tuple(value.values())
    return all(map(is_static, value)) if isinstance(value, tuple) else not isinstance(value, Sym)


def traced_value(dim: Dim) -> int:
    """Returns the size in the run being traced. It records no guard, so it is only for messages."""
    return _evaluate(dim.terms, dim.scope.traced_values) if isinstance(dim, Sym) else dim


def show(shape: Iterable[Dim]) -> str:
    """Formats a shape for an error message, with its sizes in the run being traced."""
    return str([traced_value(dim) for dim in shape])


def upper_bound(dim: Dim) -> int:
    """Returns a value that `dim` exceeds in no run of the plan. It records no guard."""
    return _value_range(dim)[1]


def same(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal in every run. It records no guard, so it suits optional shortcuts."""
    return _terms(a) == _terms(b)


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def always_multiple(dim: Dim, factor: int) -> bool:
    """Whether `factor` divides `dim` in every run. It records no guard."""
    return all(coefficient % factor == 0 for _, coefficient in _terms(dim))


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Returns `dividend // divisor` if that leaves no remainder in any run, and otherwise None."""
    is_exact = not same(divisor, 0) and _exact_quotient(_terms(dividend), _terms(divisor)) is not None
    return dividend // divisor if is_exact else None


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def _terms(dim: Dim) -> Polynomial:
    """Returns a size, symbolic or not, as a polynomial."""
    if isinstance(dim, Sym):
        return dim.terms
    return (((), int(dim)),) if dim else ()


def _evaluate(polynomial: Polynomial, symbol_values: Sequence[int]) -> int:
    total = 0
    for monomial, term in polynomial:
        for index in monomial:
            term *= symbol_values[index]
        total += term
    return total


def _value_range(dim: Dim) -> tuple[int, int]:
    if not isinstance(dim, Sym):
        return dim, dim
    low = high = 0
    for monomial, coefficient in dim.terms:
        corners = [coefficient]
        for index in monomial:
            products = [corner * end for corner in corners for end in dim.scope.ranges[index]]
            corners = [min(products), max(products)]
        low, high = low + min(corners), high + max(corners)
    return low, high


def _guarded_is_zero(dim: Dim) -> bool:
    """Whether `dim` is 0 in the traced run. Records a guard unless its range settles that."""
    low, high = _value_range(dim)
    outcome = traced_value(dim) == 0
    if isinstance(dim, Sym) and low <= 0 <= high:
        dim.scope.guards[Guard(dim.terms, "==" if outcome else "!=")] = None
    return outcome


def _guarded_is_not_negative(dim: Dim) -> bool:
    """Whether `dim` >= 0 in the traced run. Records a guard unless its range settles that."""
    low, high = _value_range(dim)
    outcome = traced_value(dim) >= 0
    if isinstance(dim, Sym) and low < 0 <= high:
        dim.scope.guards[Guard(_terms(dim if outcome else -dim - 1), ">=")] = None
    return outcome


def _exact_quotient(dividend: Polynomial, divisor: Polynomial) -> list[tuple[Monomial, int]] | None:
    """Divides polynomials, as when Reshape works out its -1. Returns None if there is a remainder."""

    def by_degree(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
        return len(term[0]), term[0]

    factors, scale = max(divisor, key=by_degree)
    rest, quotient = dict(dividend), []
    while rest:
        monomial, coefficient = max(rest.items(), key=by_degree)
        if coefficient % scale or Counter(factors) - Counter(monomial):
            return None
        symbols, times = tuple((Counter(monomial) - Counter(factors)).elements()), coefficient // scale
        quotient.append((symbols, times))
        for other, factor in divisor:
            key = tuple(sorted(symbols + other))
            if left := rest.pop(key, 0) - times * factor:
                rest[key] = left
    return quotient


def _format_polynomial(polynomial: Polynomial) -> str:
    def term(monomial: Monomial, coefficient: int) -> str:
        number = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
        sign = "-" if coefficient < 0 else "+"
        return f"{sign} {'*'.join(number + [f's{index}' for index in monomial])}"

    return " ".join(term(*pair) for pair in reversed(polynomial)).removeprefix("+ ") or "0"

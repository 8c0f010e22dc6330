import operator
import random

import pytest

from gpurt import dims

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def random_program(seed, symbols):
    """The same branching arithmetic on symbols or on plain integers."""
    rng = random.Random(seed)
    values = [*symbols, rng.randint(-4, 4), rng.randint(1, 8)]
    for _ in range(4):
        a, b, c = (values[rng.randrange(len(values))] for _ in range(3))
        op, compare = rng.choice(ARITHMETIC), rng.choice(COMPARISONS)
        if op in (operator.floordiv, operator.mod) and b == 0:
            b = 3
        values.append(op(a, b) if compare(a, c) else op(c, b))
    return values


@pytest.mark.parametrize("seed", range(10))
def test_where_the_guards_hold_symbols_give_what_integers_give(seed):
    rng = random.Random(seed)
    accepted = 0
    for _ in range(60):
        program, scope = rng.random(), dims.SymbolScope()
        results = random_program(program, [scope.symbol(rng.randint(2, 8), 8) for _ in range(2)])
        assert scope.bind(scope.traced_values[:2]) == scope.traced_values
        for values in ([a, b] for a in range(10) for b in range(10)):
            if (symbol_values := scope.bind(list(values))) is not None:
                accepted += 1
                expected = random_program(program, values)
                assert [dims.evaluate(result, symbol_values) for result in results] == expected
                assert all(
                    value <= dims.upper_bound(dim) for value, dim in zip(expected, results, strict=True)
                )
    assert accepted > 300


def test_what_the_bounds_settle_needs_no_guard():
    scope = dims.SymbolScope()
    size = scope.symbol(5, 8)
    assert size > 1 and size != 0 and size < 2**63 - 1 and size * 6 // 3 == 2 * size
    assert not scope.guards


def test_int_ties_the_plan_to_the_value():
    scope = dims.SymbolScope()
    assert int(scope.symbol(5, 8) + 1) == 6
    assert [value for value in range(10) if scope.bind([value])] == [5]


def test_a_quotient_has_a_tight_bound():
    scope = dims.SymbolScope()
    batch, length, other = scope.symbol(6, 8), scope.symbol(300, 512), scope.symbol(100, 128)
    assert dims.same(64 * batch * (length - 1) // (batch * length - batch), 64)
    assert dims.same((length + other) * batch * 4 // (other + length), 4 * batch)
    assert dims.upper_bound(batch * length * 64 // other) <= 4 * (6 * 300 * 64 // 100)

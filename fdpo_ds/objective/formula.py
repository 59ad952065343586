"""A generator's formula as a SymPy expression. The text is read as maths and never evaluated as code."""

import ast
import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import sympy

from fdpo_ds.common.errors import UserError

t = sympy.Symbol("t", positive=True)

LONGEST_FORMULA = 300
DEEPEST_NESTING = 30
LARGEST_EXPONENT = 50
_MOST_DIGITS = 60
"""Enough for three numbers multiplied together, each written with all the digits of a float."""
_NAMES = {"t": t, "e": sympy.E, "E": sympy.E, "pi": sympy.pi}
_FUNCTIONS = {
    "log": sympy.log,
    "ln": sympy.log,
    "exp": sympy.exp,
    "sqrt": sympy.sqrt,
    "abs": sympy.Abs,
    "sin": sympy.sin,
    "cos": sympy.cos,
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_GRAMMAR = f"Use t, numbers, e, pi, + - * / ** and {', '.join(_FUNCTIONS)}, as in t*log(t)."


@cache
def parse_formula(text: str) -> Any:
    if len(text) > LONGEST_FORMULA:
        raise UserError(f"A formula can have at most {LONGEST_FORMULA} characters.")
    try:
        tree = ast.parse(text.strip().replace("^", "**").replace("−", "-"), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise UserError(f"Cannot read the formula {text!r}. {_GRAMMAR}") from None
    expression = _convert(tree.body, depth=0)
    if not expression.has(t):
        raise UserError(f"The formula {text!r} does not depend on t. {_GRAMMAR}")
    return expression


def _convert(node: ast.expr, depth: int) -> Any:
    if depth > DEEPEST_NESTING:
        raise UserError(f"A formula can nest at most {DEEPEST_NESTING} operations.")
    match node:
        case ast.Name(id=name) if name in _NAMES:
            return _NAMES[name]
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool) and abs(number) < math.inf:
            # The number is kept exact, so that 0.1*10 - 1 is zero.
            return _within_limits(sympy.Rational(repr(number)), node)
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in _FUNCTIONS:
            operation, operands = _FUNCTIONS[name], [argument]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            operation, operands = _OPERATORS[type(op)], [operand]
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            operation, operands = _OPERATORS[type(op)], [left, right]
        case _:
            raise UserError(f"A formula cannot hold {ast.unparse(node)!r}. {_GRAMMAR}")
    values = [_convert(operand, depth + 1) for operand in operands]
    # This is checked before the operation, because SymPy would work out 9**9**9 to the last digit.
    if operation in (operator.pow, sympy.exp) and abs(values[-1].as_independent(t, as_Add=False)[0]) > LARGEST_EXPONENT:
        raise UserError(f"The exponent in {ast.unparse(node)!r} is past the limit of {LARGEST_EXPONENT}.")
    return _within_limits(operation(*values), node)


def _within_limits(value: Any, node: ast.expr) -> Any:
    if value.has(sympy.zoo, sympy.nan, sympy.I) or (value.is_number and not value.is_real):
        raise UserError(f"{ast.unparse(node)!r} is not a real number.")
    exponents = [power.exp for power in value.atoms(sympy.Pow) if power.exp.is_number]
    if any(abs(exponent) > LARGEST_EXPONENT for exponent in exponents):
        raise UserError(f"The exponent in {ast.unparse(node)!r} is past the limit of {LARGEST_EXPONENT}.")
    if any(max(abs(number.p), number.q) > 10**_MOST_DIGITS for number in value.atoms(sympy.Rational)):
        raise UserError(f"{ast.unparse(node)!r} has a number with more than {_MOST_DIGITS} digits.")
    return value


def numeric(expression: Any, backend: str = "mpmath") -> Callable[[Any], Any]:
    """The expression as a function of t. SymPy generates its code from the checked tree, not from the user's text."""
    return sympy.lambdify(t, expression, backend)

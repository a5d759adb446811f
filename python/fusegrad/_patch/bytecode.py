"""Admits a function only if each of its instructions is known to stay inside the sandbox.

Those listed here compute on local values, branch, call, or read a name or an attribute. The sandbox
supplies everything that they can reach. None stores outside the function or catches an exception.
"""

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType

_NEWEST_PYTHON = (3, 14)
_HARMLESS = frozenset(
    """
    NOP RESUME EXTENDED_ARG NOT_TAKEN COPY_FREE_VARS PUSH_NULL POP_TOP COPY SWAP
    DUP_TOP DUP_TOP_TWO ROT_TWO ROT_THREE ROT_FOUR
    LOAD_CONST LOAD_SMALL_INT LOAD_GLOBAL LOAD_DEREF LOAD_ATTR LOAD_METHOD LOAD_SUPER_ATTR
    LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW LOAD_FAST_BORROW_LOAD_FAST_BORROW
    STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST DELETE_FAST UNPACK_SEQUENCE
    BINARY_OP BINARY_ADD BINARY_SUBTRACT BINARY_MULTIPLY BINARY_TRUE_DIVIDE BINARY_POWER
    BINARY_SUBSCR BINARY_SLICE INPLACE_ADD INPLACE_SUBTRACT INPLACE_MULTIPLY INPLACE_TRUE_DIVIDE
    UNARY_NEGATIVE UNARY_NOT TO_BOOL COMPARE_OP CONTAINS_OP
    BUILD_TUPLE BUILD_LIST BUILD_SET BUILD_SLICE BUILD_MAP BUILD_CONST_KEY_MAP
    LIST_APPEND LIST_EXTEND LIST_TO_TUPLE DICT_MERGE UNPACK_EX BINARY_FLOOR_DIVIDE BINARY_MODULO
    BUILD_STRING FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC CONVERT_VALUE
    JUMP_FORWARD JUMP_ABSOLUTE JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT
    JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP
    POP_JUMP_IF_FALSE POP_JUMP_IF_TRUE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_TRUE
    POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
    PRECALL KW_NAMES CALL CALL_KW CALL_METHOD CALL_FUNCTION CALL_FUNCTION_KW CALL_FUNCTION_EX
    RETURN_VALUE RETURN_CONST RAISE_VARARGS LOAD_ASSERTION_ERROR LOAD_COMMON_CONSTANT
    SETUP_WITH BEFORE_WITH LOAD_SPECIAL WITH_EXCEPT_START POP_BLOCK POP_EXCEPT RERAISE
    """.split()  # noqa: SIM905
)
# For a sandbox whose stand-ins are one for each object, and answer for loops and stores themselves.
_HARMLESS_IN_A_MODEL = frozenset(
    """
    GET_ITER FOR_ITER END_FOR POP_ITER LOAD_FAST_AND_CLEAR STORE_ATTR STORE_SUBSCR STORE_SLICE
    DELETE_SUBSCR MAP_ADD SET_ADD SET_UPDATE DICT_UPDATE ROT_N UNARY_INVERT UNARY_POSITIVE
    POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_TRUE
    POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
    MAKE_CELL LOAD_CLOSURE MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE
    GEN_START RETURN_GENERATOR YIELD_VALUE
    BINARY_MATRIX_MULTIPLY BINARY_AND BINARY_OR BINARY_XOR BINARY_LSHIFT BINARY_RSHIFT
    INPLACE_AND INPLACE_OR INPLACE_FLOOR_DIVIDE INPLACE_MODULO INPLACE_POWER
    """.split()  # noqa: SIM905
)
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_NAMED_OBJECTS = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_COMMON_CONSTANT")
_IN_WORDS = {
    "STORE_ATTR": "sets the attribute {}",
    "STORE_GLOBAL": "sets the global {}",
    "STORE_DEREF": "sets {}, which another function shares",
    "STORE_SUBSCR": "sets an item",
    "IMPORT_NAME": "imports {}",
    "GET_ITER": "has a loop",
    "MAKE_CELL": "defines a function",
    "MAKE_FUNCTION": "defines a function",
    "PUSH_EXC_INFO": "has a try statement",
    "SETUP_FINALLY": "has a try statement",
    "IS_OP": "compares objects with `is`",
}


def _is_harmless_in_a_model(
    before: dis.Instruction, step: dis.Instruction, enclosed: tuple[str, ...]
) -> bool:
    if step.opname == "IS_OP":
        # Computed sizes and tensors may be one object in the trace, and two in a real call.
        return before.opname in _NAMED_OBJECTS and not step.is_jump_target
    if step.opname == "STORE_DEREF":
        return step.argval not in enclosed
    if step.opname == "CALL_INTRINSIC_1":
        return step.argrepr in ("INTRINSIC_STOPITERATION_ERROR", "INTRINSIC_UNARY_POSITIVE")
    return step.opname in _HARMLESS_IN_A_MODEL


def _is_harmless(before: dis.Instruction, step: dis.Instruction, after: str) -> bool:
    if step.opname == "PUSH_EXC_INFO":
        return after == "WITH_EXCEPT_START"
    if step.opname == "IS_OP":
        # A stand-in is not the object that it stands for. `is None` cannot tell.
        is_constant = before.opname == "LOAD_CONST" and type(before.argval) is not int
        return is_constant and not step.is_jump_target
    if step.opname == "CALL_INTRINSIC_1":
        return step.argrepr == "INTRINSIC_LIST_TO_TUPLE"
    return step.opname in _HARMLESS


def nested_code(code: CodeType) -> list[CodeType]:
    """`code`, and the code of the functions and comprehensions inside it."""
    inner = (each for each in code.co_consts if type(each) is CodeType)
    return [code, *(each for one in inner for each in nested_code(one))]


def names_in(codes: list[CodeType]) -> str:
    """The globals, attributes and variables that the code names, as one text in lower case."""
    return " ".join(name for code in codes for name in (*code.co_names, *code.co_varnames)).lower()


@functools.lru_cache(maxsize=256)
def objection(code: CodeType) -> str | None:
    """What the code does that the sandbox cannot follow, as the predicate of a sentence."""
    return _objection(code, lambda *_: False, is_internal)


@functools.lru_cache(maxsize=1024)
def objection_in_a_model(code: CodeType) -> str | None:
    """The class of a local value is a real one, and would not be its stand-in."""
    allows = functools.partial(_is_harmless_in_a_model, enclosed=code.co_freevars)
    found = (
        _objection(each, allows, lambda name: name.startswith("__")) for each in nested_code(code)
    )
    return next(filter(None, found), None)


def _objection(
    code: CodeType,
    allows: Callable[[dis.Instruction, dis.Instruction], bool],
    is_hidden: Callable[[str], bool],
) -> str | None:
    if sys.implementation.name != "cpython" or sys.version_info[:2] > _NEWEST_PYTHON:
        return "is compiled for a Python that fusegrad cannot read"
    steps = list(dis.get_instructions(code))
    following = [*(step.opname for step in steps[1:]), ""]
    for before, step, after in zip([steps[0], *steps], steps, following, strict=False):
        if not (_is_harmless(before, step, after) or allows(before, step)):
            words = _IN_WORDS.get(step.opname, f"uses Python's instruction {step.opname}")
            return words.format(step.argval)
        if step.opname in _ATTRIBUTE_READS and is_hidden(step.argval):
            return f"reads {step.argval}"
    return None


def is_internal(attribute: str) -> bool:
    """Such names lead from any value into the interpreter, and so out of the sandbox."""
    return attribute.startswith("__") and attribute != "__class__"

"""The names of the operators, by kind."""

ARITHMETIC = ("add", "sub", "mul", "div", "floordiv", "mod", "pow", "neg", "abs", "max", "min")
BITWISE = ("bitand", "bitor", "bitxor", "shl", "shr")
COMPARISONS = ("lt", "le", "eq", "ne")
LOGICAL = ("and", "or", "not")
ROUNDINGS = ("floor", "ceil", "round", "trunc")
FUNCTIONS = (
    "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "sin", "cos", "tan", "asin", "acos",
    "atan", "atan2", "sinh", "cosh", "tanh", "erf", "erfc", "sigmoid", *ROUNDINGS,
)  # fmt: skip
UNIFORM = "uniform"  # a float32 in [0, 1) from two int64, by Philox
# Only the lowering brings these in: the hardware's approximations and its rounding to TF32, all on float32.
# fast_tanh2 is to tanh as exp2 is to exp: (2^x - 1) / (2^x + 1).
APPROXIMATE = ("fast_exp2", "fast_reciprocal", "fast_rsqrt", "fast_tanh2", "round_tf32")
COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}  # argmax and argmin have none

SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "bitand": "&", "bitor": "|", "bitxor": "^", "shl": "<<", "shr": ">>",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "and", "or": "or",
}  # fmt: skip

"""The numeric freedoms that a kernel may take, in the words of its header.

The schedule and the lowering note those that they take, and the checks widen their tolerance by them.
"""

REORDERED = "sums and products are taken in another order"
FACTOR_MOVED = "a factor is moved out of a reduction"
UNROUNDED = "a factor of a sum is not rounded to 16 bits where the formula rounds it"
RUNNING_MAXIMUM = "a sum is taken under a running maximum, and repaired when that changes"
PARTS_REPAIRED = "the parts of a sum are repaired as they are merged"
APPROXIMATED = "exp, exp2, tanh, sigmoid and division use the hardware's approximations"
TF32 = "float32 factors are rounded to TF32"
PIECES = "float32 factors are cut into bfloat16 pieces, whose products below 2^-24 of a term are left out"
FLOAT8_SUMS = "tensor cores add float8 products with 14 bits"
ATOMIC = "floats are added atomically, so their order and the last bits change from run to run"
FMA = "a product and a sum are rounded as one (FMA)"


def rounded_to(dtype: str) -> str:
    return f"a computed factor is rounded to {dtype}"

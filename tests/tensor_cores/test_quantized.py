"""Products of 8-bit and 4-bit values reach the tensor cores, with their scales, however they are spelled."""

import re

import numpy as np
import pytest

import nautilus as nt
from nautilus import auto, frontends
from nautilus.errors import ScheduleError
from nautilus.ir import dtypes, instructions, thread
from nautilus.lower import lower
from nautilus.schedule.safety import unsafe_steps
from tests.kernels import H100, assert_right, best_guess, run
from tests.long import LONG

E4M3, E5M2 = dtypes.FLOAT8
SIZES = "M, N, K = 72, 88, 384\n"
PLAIN = "C[i, j] += A[i, k] * B[j, k]"
BY_ROW = "s: float32[M]\nt: float32[N]\n"
BY_BLOCK = "s: float32[M, 3]\nt: float32[N, 3]\n"
SPELLINGS = {
    "no scales": PLAIN,
    "after the sum": BY_ROW + PLAIN + "\nY[i, j] = C[i, j] * s[i] * t[j]",
    "in the sum": BY_ROW + "C[i, j] += (A[i, k] * s[i]) * (B[j, k] * t[j])",
    "by tensor": "s: float32[1]\nt: float32[1]\nC[i, j] += A[i, k] / s[0] * B[j, k] * t[0]",
    "by block": BY_BLOCK + "C[i, j] += A[i, k] * s[i, k // 128] * B[j, k] * t[j, k // 128]",
    "dequantized first": "s: float32[M, 12]\nt: float32[2, 3]\na: float32[M, K]\nb: float32[N, K]\n"
    "a[i, k] = A[i, k] * s[i, k // 32]\nb[j, k] = B[j, k] * t[j // 64, k // 128]\n"
    "C[i, j] += a[i, k] * b[j, k]",
    "block by block": BY_BLOCK + "C[i, j] = sum(s[i, b] * t[j, b]"
    " * sum(A[i, b * 128 + k] * B[j, b * 128 + k] for k in range(128)) for b in range(3))",
    "two summed axes": BY_BLOCK + "C[i, j] = sum(A[i, b * 128 + k] * B[j, b * 128 + k] * s[i, b] * t[j, b]"
    " for k in range(128) for b in range(3))",
    "masked": "n: int32[M]\nC[i, j] = sum(A[i, k] * B[j, k] for k in range(min(n[i], K)))",
}
NIBBLE = "(W[j, k // 2] >> 4 * (k % 2) & 15)"
GROUPS = "W: uint8[N, K // 2]\ns: bfloat16[N, 3]\nz: uint8[N, 3]\n"
WEIGHTS = {
    "nibbles": GROUPS + f"w: bfloat16[N, K]\nw[j, k] = ({NIBBLE} - z[j, k // 128]) * s[j, k // 128]\n"
    "C[i, j] += X[i, k] * w[j, k]",
    "never rounded": GROUPS + f"C[i, j] += X[i, k] * (({NIBBLE} - z[j, k // 128]) * s[j, k // 128])",
    "chosen": "W: uint8[N, K // 2]\n"
    "C[i, j] = sum(X[i, k] * ((W[j, k // 2] % 16 if k % 2 == 0 else W[j, k // 2] // 16) - 8)"
    " for k in range(K))",
    "words across": "W: int32[K // 8, N]\nC[i, j] += X[i, k] * (((W[k // 8, j] >> k % 8 * 4 & 15) ^ 8) - 8)",
    "bytes": "W: int8[N, K]\ns: float32[N]\nC[i, j] += X[i, k] * W[j, k]\nY[i, j] = C[i, j] * s[j]",
    "bytes across": "W: int8[K, N]\nC[i, j] += X[i, k] * W[k, j]",
    "float8": f"W: {E4M3}[N, K]\nC[i, j] += X[i, k] * W[j, k]",
    "weights first": "W: int8[N, K]\nC[j, i] += W[j, k] * X[i, k]",
    "gated": "G: int8[N, K]\nU: int8[N, K]\ng[i, j] += X[i, k] * G[j, k]\nu[i, j] += X[i, k] * U[j, k]\n"
    "Y[i, j] = g[i, j] * u[i, j]",
}


def product(a, b, formula=PLAIN, **sizes):
    return nt.parse(f"{SIZES}A: {a}[M, K]\nB: {b}[N, K]\n{formula}", **sizes)


def drawn(program, unit, gpu=H100):
    space = auto.Space(program.outputs, gpu)
    return space.schedule(next(x for x in space.sample(60) if x.get("instruction", "mma") == unit))


def products(program, schedule, gpu=H100):
    launches = lower(schedule, program.args, gpu).module.launches
    steps = (step for launch in launches for step in thread.statements(launch.body))
    return [step for step in steps if isinstance(step, instructions.Mma | instructions.Wgmma)]


def types_of(program, schedule, gpu=H100):
    return {(step.a.dtype, step.b.dtype) for step in products(program, schedule, gpu)}


def in_turn(names, ways):
    """Each name in every way; or outside the long mode, in one."""
    return [(name, *way) for n, name in enumerate(names) for way in (ways if LONG else [ways[n % len(ways)]])]


@pytest.mark.parametrize(
    ("name", "a", "b", "unit"), in_turn(SPELLINGS, [(E4M3, E5M2, "wgmma"), ("uint8", "int8", "mma")])
)
def test_scales_in_any_spelling(name, a, b, unit):
    program = product(a, b, SPELLINGS[name])
    schedule = drawn(program, unit)
    assert types_of(program, schedule) == {(a, b)} and not unsafe_steps(schedule)
    assert_right(program, schedule, seed=0)


@pytest.mark.parametrize(("dtype", "unit"), [("int8", "wgmma"), ("int8", "mma"), (E4M3, "mma")])
def test_operands_that_lie_across_the_sum(dtype, unit):
    program = nt.parse(f"{SIZES}A: {dtype}[K, M]\nB: {dtype}[K, N]\nC[i, j] += A[k, i] * B[k, j]")
    schedule = drawn(program, unit)
    assert types_of(program, schedule) == {(dtype, dtype)}
    assert_right(program, schedule, seed=0)


@pytest.mark.parametrize(
    ("gpu", "a", "b", "taken"),
    [
        ("a100", "int8", "int8", "int8"),
        ("a100", E4M3, E4M3, "bfloat16"),
        ("rtx4090", E4M3, E4M3, E4M3),
        ("h100", "int8", E4M3, "bfloat16"),
    ],
)
def test_a_target_takes_the_narrowest_type_that_it_has(gpu, a, b, taken):
    program, gpu = product(a, b), nt.target.cuda(gpu)
    schedule = nt.default_schedule(program.outputs, gpu)
    assert types_of(program, schedule, gpu) == {(taken, taken)}
    assert_right(program, schedule, gpu, seed=0)


@pytest.mark.parametrize("formula", [PLAIN, "z: uint8[M]\nC[i, j] += (A[i, k] - z[i]) * (B[j, k] - z[j])"])
def test_integers_are_exact_far_past_what_float32_holds(formula):
    program = product("uint8", "uint8", formula, M=16, N=16, K=4096)
    draws = np.random.default_rng(0)
    a, b, z = (
        draws.integers(200, 256, (16, 4096)),
        draws.integers(200, 256, (16, 4096)),
        draws.integers(0, 9, 16),
    )
    z *= len(program.inputs) == 3
    schedule = nt.default_schedule(program.outputs, H100, disable=["split"])
    (found,) = run(program, schedule, [x.astype("uint8") for x in (a, b, z)[: len(program.inputs)]])
    assert products(program, schedule) and (found == (a - z[:, None]) @ (b - z[:, None]).T).all()


def test_attention_takes_a_float8_cache_as_bfloat16():
    text = next(sample.text for sample in frontends.samples() if sample.name == "attention")
    program = nt.parse(re.sub(r"\b([KV]): bfloat16", rf"\1: {E4M3}", text), B=1, H=1, L=64, T=128, D=64)
    assert {x.dtype for x in program.inputs} == {"bfloat16", E4M3}
    schedule = best_guess(program)
    assert types_of(program, schedule) == {("bfloat16", "bfloat16")}
    assert_right(program, schedule, seed=0)


def test_a_sum_that_might_wrap_between_promotions_is_refused():
    program = product("uint8", "uint8", "C[i, j] += float32(A[i, k]) * B[j, k]", K=4096)
    steps = best_guess(program, disable=["split"]).to_python()
    longer = product("uint8", "uint8", "C[i, j] += float32(A[i, k]) * B[j, k]", K=65536)
    with pytest.raises(ScheduleError, match="every 65536 terms, but int32 may hold only 33025"):
        lower(nt.Schedule.from_python(longer.outputs, steps), longer.args, H100)


def test_a_long_float8_sum_keeps_the_error_of_a_short_one():
    program = product(E4M3, E4M3, M=64, N=16, K=4096)
    draws = np.random.default_rng(0)
    a, b = (draws.uniform(0.1, 2, x.shape).astype(dtypes.to_numpy(E4M3)) for x in program.inputs)
    space = auto.Space(program.outputs, H100, auto.Options(disable=["split"]))
    steps = space.schedule(next(x for x in space.sample(60) if x["instruction"] == "wgmma")).to_python()
    unpromoted = "\n".join(line for line in steps.splitlines() if "promote" not in line)
    promoted, plain = (
        abs(
            run(program, nt.Schedule.from_python(program.outputs, x), [a, b])[0]
            / (a.astype(float) @ b.T.astype(float))
            - 1
        )
        for x in (steps, unpromoted)
    )
    assert promoted.max() < 2**-9 and plain.min() > 2**-7


@pytest.mark.parametrize("name", ["in the sum", "by block"])
@pytest.mark.parametrize(
    ("first", "second"), [(2.0**110, 2.0**-100), (2.0**-70, 2.0**-70), (2.0**55, 2.0**55)]
)
def test_scales_at_the_ends_of_their_range(name, first, second):
    program = product("int8", "int8", SPELLINGS[name], M=16, N=16)
    a, b, s, t = (np.ones(x.shape, x.dtype) for x in program.inputs)
    (found,) = run(program, nt.default_schedule(program.outputs, H100), [a * 100, b, s * first, t * second])
    np.testing.assert_allclose(found, 38400 * first * second, rtol=1e-5)


@pytest.mark.parametrize(("name", "tokens", "unit"), in_turn(WEIGHTS, [(5, "mma"), (72, "wgmma")]))
def test_packed_weights_are_unpacked_in_registers(name, tokens, unit):
    program = nt.parse(f"{SIZES}X: bfloat16[M, K]\n{WEIGHTS[name]}", M=tokens)
    schedule = drawn(program, unit)
    assert {x.a.source.name[1:] for x in products(program, schedule)} == {"_operand"}
    assert not unsafe_steps(schedule)
    assert_right(program, schedule, seed=0)


@pytest.mark.parametrize("name", ["nibbles", "never rounded", "words across"] if LONG else ["nibbles"])
def test_one_token_fills_the_instruction_s_columns(name):
    program = nt.parse(f"{SIZES}X: bfloat16[M, K]\n{WEIGHTS[name]}", M=1, N=264)
    schedule = best_guess(program)
    assert {x.a.source.name for x in products(program, schedule)} == {"W_operand"}
    assert_right(program, schedule, seed=0)


def test_a_shift_picks_a_block_as_a_quotient_does():
    programs = (product(E4M3, E4M3, SPELLINGS["by block"].replace("// 128", x)) for x in ("// 128", ">> 7"))
    one, other = (best_guess(program).to_python() for program in programs)
    assert one == other


@pytest.mark.parametrize(("expert", "load"), [("b", "producer"), ("e[b]", "threads")])
def test_each_batch_may_have_packed_weights_of_its_own(expert, load):
    program = nt.parse(
        "X: float16[2, 8, 256]\nW: uint8[2, 64, 128]\ns: float16[2, 64, 2]\n"
        + "e: int32[2]\n" * (expert != "b")
        + f"C[b, i, j] += X[b, i, k] * (({NIBBLE} - 8) * s[j, k // 128])".replace("[j,", f"[{expert}, j,")
    )
    space = auto.Space(program.outputs, H100)
    schedule = space.schedule(next(x for x in space.sample(60) if x["load"] == load))
    assert {x.a.source.name for x in products(program, schedule)} == {"W_operand"}
    assert_right(program, schedule, seed=0)


def test_of_two_packed_sides_the_narrower_is_unpacked_in_registers():
    program = nt.parse(f"{SIZES}A: {E4M3}[M, K]\nW: uint8[N, K // 2]\nC[i, j] += A[i, k] * ({NIBBLE} - 8)")
    schedule = best_guess(program)
    assert {x.a.source.name for x in products(program, schedule)} == {"W_operand"}
    assert_right(program, schedule, seed=0)


@pytest.mark.parametrize(
    ("dtype", "formula", "remedy"),
    [
        (
            "int8",
            "z: int32[M]\nC[i, j] = 0.5 * sum((A[i, k] - z[i]) * B[j, k] for k in range(K))",
            "zero point",
        ),
        (E4M3, "s: float32[M, 16]\nC[i, j] += A[i, k] * s[i, k // 24] * B[j, k]", "multiple of 32"),
        ("float32", "s: float32[K]\nC[i, j] += A[i, k] * B[j, k] * s[k]", "bracket each side"),
        ("float32", "s: float32[K]\nC[i, j] += A[i, k] * B[j, k] - A[i, k] * s[k]", "a sum of its own"),
    ],
)
def test_a_note_says_what_to_write(dtype, formula, remedy):
    (note,) = auto.notes(product(dtype, dtype, formula).outputs, H100)
    assert remedy in note


def test_tokens_across_the_sum_get_no_box_deeper_than_tma_takes():
    program = nt.parse("X: bfloat16[2048, 16]\nW: int8[1024, 2048]\nC[j, i] += X[k, i] * W[j, k]")
    space = auto.Space(program.outputs, H100)
    deep = next(x for x in space.sample(200) if x["block_k"] > 256 and x["load"] != "threads")
    assert products(program, space.schedule(deep))

"""A rule works out its features from the knobs alone. They must be those of the launch that it gives."""

import math
import random

import pytest

from nautilus import frontends
from nautilus.auto import Options, Space
from nautilus.auto.rules.products import ProductRule
from nautilus.auto.rules.rule import ceil_div
from nautilus.auto.rules.scans import ScanRule
from nautilus.auto.rules.tensor_cores import TensorCoreRule
from nautilus.ir.thread import Roles, statements
from nautilus.lower import lower
from tests.fuzz.expressions import resized
from tests.kernels import H100
from tests.long import LONG
from tests.operators import OPERATORS

TEXTS = {name: text for name, (_, text) in OPERATORS.items()} | {x.name: x.text for x in frontends.samples()}
ONE_FOR_EACH_RULE = {
    "stencil": "MapRule",
    "banded_product": "FilterRule",
    "transpose": "TransposeRule",
    "softmax": "RowRule",
    "n_body": "PairsRule",
    "bilinear": "RegisterTileRule",
    "integer_product": "QuantizedRule",
    "gemm_int4_weights": "UnpackingRule",
    "kernel_density": "PairsRule",
    "weighted_attention": "RegisterChainRule",
    "gemm": "RegisterTileRule",
    "gemm_bf16": "TensorCoreRule",
    "one_query": "StreamRule",
    "attention_alibi": "MatrixChainRule",
}
RESERVED_BYTES = 2048
RAGGED = (72, 130, 257, 520, 1031)


def counts_of(launch):
    """`threads` are those that compute. Lowering alone decides how many a producer adds."""
    blocks = math.prod(launch.grid)
    roles = next((x.roles for x in statements(launch.body) if isinstance(x, Roles)), None)
    return {
        "threads": roles[0].threads if roles else launch.threads,
        "blocks": blocks,
        "shared": sum(buffer.nbytes for buffer in launch.shared),
        "balance": blocks / (ceil_div(blocks, H100.sm_count) * H100.sm_count),
    }


def launch_of(rule, knobs, launches):
    """The one that does the rule's work, and not a pass before or after it."""
    names = {rule.group.root.name}
    is_split = knobs.get("parts", 1) > 1 and not isinstance(rule, ScanRule)  # whose last pass is its own
    if is_split or (isinstance(rule, ProductRule) and rule.chain):
        names = {member.name for member in rule.group.members}
        launches = [launch for launch in launches if "_part" in launch.name]
    named = [launch for launch in launches if launch.name in names]
    *zeros, launch = named or (launch for launch in launches if launch.name.partition("_part")[0] in names)
    assert len(zeros) <= bool(rule.group.root.formula.put)
    return launch


def assert_features_hold(program, count):
    chained = [
        tensor.name for tensor in program.tensors if tensor.name in ("S", "top", "total") and tensor.operands
    ]
    space = Space(program.outputs, H100, Options(fuse=chained))  # cost may prefer to store small scores
    for point in space.sample(count):
        # Persistent blocks share out the same tiles, of which the features speak.
        point = {name: False if name.endswith("persistent") else value for name, value in point.items()}
        launches = lower(space.schedule(point), program.args, H100).module.at().launches
        for distinct, rule in zip(space.ranking.best.launches, space.rules, strict=True):
            features = rule.features(knobs := space._own(distinct, point))
            rule = rule.chosen(knobs)
            launch = launch_of(rule, knobs, launches)
            counts = {name: value for name, value in counts_of(launch).items() if name in features}
            if isinstance(rule, ProductRule) and rule.chain:  # lowering adds what warps exchange to reduce
                assert features["shared"] <= counts.pop("shared") + RESERVED_BYTES, knobs
            elif isinstance(rule, TensorCoreRule):  # it also reserves room for mbarriers and alignment
                del counts["shared"]
                strips = sum(map(len, getattr(rule, "strips", {}).values()))  # of scales, each aligned
                assert 0 <= features["shared"] - launch.shared_bytes <= RESERVED_BYTES + 128 * strips, knobs
            assert counts and counts == {name: features[name] for name in counts}, (type(rule), knobs)
    return {type(rule.chosen({})).__name__ for rule in space.rules}


@pytest.mark.parametrize("name", TEXTS if LONG else ONE_FOR_EACH_RULE)
def test_features_equal_the_launchs_counts(name):
    ragged = resized(TEXTS[name], random.Random(name), 10**9, RAGGED)
    rules = set().union(*(assert_features_hold(frontends.parse(text), 3) for text in (TEXTS[name], ragged)))
    assert name not in ONE_FOR_EACH_RULE or ONE_FOR_EACH_RULE[name] in rules


def test_a_window_summed_over_nothing_has_features():
    text = "X: float32[0, 98]\nG: float32[0, 96]\nY: float32[3]\nY[s] += G[n, x] * X[n, s + x]"
    assert_features_hold(frontends.parse(text), 3)

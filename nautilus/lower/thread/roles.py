"""Warp specialization: a further warp does nothing but start TMA loads."""

from nautilus.ir import thread
from nautilus.ir.instructions import WARPGROUP, Wgmma
from nautilus.ir.thread import Block, Declare, Role, Roles
from nautilus.target import Target
from nautilus.target.model import REGISTER_BYTES, REGISTER_GRANULE

_PRODUCER_REGISTERS, _FEWEST_REGISTERS, _MOST_TRADED = 40, 24, 240
_REGISTERS_BESIDE_TILES = 48
_REGISTERS_BESIDE_WGMMA = 26


def registers_to_assemble(block: Block) -> int:
    """The fewest that a thread must start with. ptxas checks each wgmma against those, not setmaxnreg's."""
    products = (x for x in thread.statements(block) if isinstance(x, Wgmma))
    return max((x.n // 2 + _REGISTERS_BESIDE_WGMMA + 4 * (not x.a_layout) for x in products), default=0)


def split_roles(consumer: Block, producer: Block, threads: int, min_blocks: int, target: Target) -> Roles:
    """The producer is one warp; or, if the consumers lack registers, a warpgroup that gives up its own."""
    arrays = [
        x.buffer.nbytes // REGISTER_BYTES for x in thread.statements(consumer) if isinstance(x, Declare)
    ]
    share = target.register_budget(threads + WARPGROUP, min_blocks)
    wanted = sum(arrays) + _REGISTERS_BESIDE_TILES
    is_enough = share > _MOST_TRADED or wanted <= share
    if threads % WARPGROUP or is_enough or share < registers_to_assemble(consumer):
        computing = Role("consumer", threads, None, consumer)
        return Roles((computing, Role("producer", target.warp_size, None, producer)))

    def traded(kept: int) -> int:
        gained = (share - kept) * WARPGROUP // threads // REGISTER_GRANULE * REGISTER_GRANULE
        return min(share + gained, _MOST_TRADED)

    offers = range(_PRODUCER_REGISTERS, _FEWEST_REGISTERS - 1, -REGISTER_GRANULE)
    kept = max(offers, key=lambda kept: min(traded(kept), wanted))
    computing = Role("consumer", threads, traded(kept), consumer)
    return Roles((computing, Role("producer", WARPGROUP, kept, producer)))

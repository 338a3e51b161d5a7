"""How a slice's chips are arranged."""

from tpuinput._spec.topology import parse_tpu

_FLAT = ("v2", "v3", "v5e", "v6e")
_UNDER_A_CUBE = {1: (1, 1, 1), 4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4)}
_SIDES = range(4, 257, 4)  # Of a slice made of 4x4x4 cubes.


def chip_grids(tpu: str) -> list[str]:
    """Returns each grid that a slice may have, such as `4x8x8`. The most compact one is first."""
    generation, chips = parse_tpu(tpu)
    grids: list[tuple[int, ...]]
    if generation.name in _FLAT:
        rows = 2 ** ((chips.bit_length() - 1) // 2)
        grids = [(rows, chips // rows)]
    elif chips in _UNDER_A_CUBE:
        grids = [_UNDER_A_CUBE[chips]]
    else:
        boxes = ((x, y, chips // (x * y)) for x in _SIDES for y in _SIDES if chips % (x * y) == 0)
        grids = sorted((box for box in boxes if box[2] in _SIDES), key=sum)
    return ["x".join(map(str, grid)) for grid in grids]

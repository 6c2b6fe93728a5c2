"""How advertised IDs are spelled. Nothing else builds one, or takes one apart.

| ID | Stands for |
|---|---|
| `GPU-1b2c` | A candidate: a whole GPU, MIG instance or NIC, under its own ID |
| `GPU-1b2c::3` | One unit of a shared candidate, as NVIDIA's plugin spells its replicas |
| `GPU-1b2c::3x1024` | One unit of 1,024 MiB of a GPU's memory |
| `7` | One share of a pool of NICs, as Mellanox's plugin spells it. It names no device. |
"""

UNIT_MARK = "::"


def unit_id(candidate: str, number: int, mib: int = 0) -> str:
    """The size is part of a memory unit's ID, or a new size would change what running pods hold."""
    return f"{candidate}{UNIT_MARK}{number}" + (f"x{mib}" if mib else "")


def candidate_of(advertised_id: str) -> str:
    """The ID of the GPU, MIG instance or NIC that this ID is, or is a unit of."""
    return advertised_id.partition(UNIT_MARK)[0]


def share_id(number: int) -> str:
    return str(number)


def is_share_id(advertised_id: str) -> bool:
    return advertised_id.isdecimal()

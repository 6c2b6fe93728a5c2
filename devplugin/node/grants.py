"""The plugin's ledger, for the programs that run beside it."""

from pathlib import Path

import msgspec

from devplugin.model import InputError
from devplugin.node.ledger import Ledger, SavedLedger
from devplugin.system.files import read_text

FILE = "grants.json"


def read_ledger(state_dir: Path) -> Ledger:
    """It adds what init containers hold, and the NICs that came along. Damage is left in place."""
    try:
        return Ledger(msgspec.json.decode(read_text(state_dir / FILE), type=SavedLedger))
    except (InputError, msgspec.DecodeError, RecursionError):
        return Ledger()

"""The plugin's ledger, for the programs that run beside it."""

from pathlib import Path

import msgspec

from devplugin.admission.ledger import Ledger, SavedLedger
from devplugin.host.files import read_text
from devplugin.model import InputError

FILE = "grants.json"


def read_ledger(state_dir: Path) -> Ledger:
    """It adds what init containers hold, and the NICs that came along. Damage is left in place."""
    try:
        return Ledger(msgspec.json.decode(read_text(state_dir / FILE), type=SavedLedger))
    except (InputError, msgspec.DecodeError, RecursionError):
        return Ledger()

"""What must outlive a restart, because polling would find it late or never."""

from typing import Literal

from msgspec import Struct, structs

from devplugin.model import RecoveryAction, Vitals

_RESETS = (RecoveryAction.RESET, RecoveryAction.REBOOT, RecoveryAction.DRAIN_AND_RESET)


class History(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """One GPU since its last reset."""

    xids: dict[int, float] = {}
    """Those that need a reset, each with the Unix time of its first occurrence."""
    contained: bool = False
    """It had a contained memory error, which accounts for an ECC count."""
    had_ecc: bool = False
    had_reset_action: bool = False

    def after(self, vitals: Vitals) -> "History":
        """NVML has no event for a reset. It shows as a symptom that was there and is gone."""
        if vitals.lost or vitals.error:
            return self
        was_reset = (self.had_ecc and vitals.uncorrected_ecc == 0) or (
            self.had_reset_action and vitals.recovery_action is RecoveryAction.NONE
        )
        history = History() if was_reset else self
        return structs.replace(
            history,
            had_ecc=history.had_ecc or bool(vitals.uncorrected_ecc),
            had_reset_action=history.had_reset_action or vitals.recovery_action in _RESETS,
        )


class Saved(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    version: Literal[1]
    boot_id: str
    gpus: dict[str, History]
    """By ID."""
    vitals: dict[str, Vitals] = {}
    """The last readings of the GPUs whose readings show a fault, by ID."""
    cordoned: dict[str, str] = {}
    """The ID that each GPU name in `health.cordon` first stood for."""

"""Which container is this call for, what else does it want, and what is free?"""

from devplugin.admission.attribution import Attribution
from devplugin.admission.holdings import Holdings
from devplugin.admission.subject import Subject

__all__ = ["Attribution", "Holdings", "Subject"]

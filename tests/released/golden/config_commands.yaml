check, with every key: 0
check, with stages from entry points: 0
import:
  version: 1
  gpus:
    mig: mixed
    handover: {ids: index}
  nics: {enabled: false}

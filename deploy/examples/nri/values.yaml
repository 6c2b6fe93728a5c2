# Locked memory and near CPUs for every pod that gets devices (docs/nri.md).
nri:
  enabled: true
configs:
  default:
    version: 1
    nics:
      include: [rails]
    nri:
      cpus: near

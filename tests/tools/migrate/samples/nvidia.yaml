version: v1
flags:
  migStrategy: mixed
  plugin:
    deviceListStrategy: [envvar, volume-mounts]
    deviceIDStrategy: index
sharing:
  timeSlicing:
    renameByDefault: true
    resources:
      - name: nvidia.com/gpu
        replicas: 4
      - name: mig-1g.10gb
        replicas: 2

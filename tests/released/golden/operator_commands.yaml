clear GPU3:
  sends: {type: Clear, device: GPU3}
  prints: ok
nvml release --for=60:
  sends: {type: ReleaseNvml, seconds: 60}
  prints: ok
nvml resume:
  sends: {type: ResumeNvml}
  prints: ok
status -o json:
  sends: {type: GetStatus}
  loses: []

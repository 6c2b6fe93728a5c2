# Measures four idle nodes, and every rail between each two. Every pod prints the whole matrix.
# Name your own image, set the number of nodes in its three places, and ask for a whole node's
# devices. This has NOT run on real hardware. See docs/troubleshooting.md.
apiVersion: v1
kind: Service
metadata:
  name: probe
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: probe
---
apiVersion: batch/v1
kind: Job
metadata:
  name: probe
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 0  # one node's failure must not end the others' pods
  activeDeadlineSeconds: 4000
  template:
    spec:
      restartPolicy: Never
      subdomain: probe
      hostNetwork: true  # for RoCE, whose addresses are the host's; InfiniBand does without
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      runtimeClassName: nvidia  # remove it where NVIDIA's runtime is the default
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  batch.kubernetes.io/job-name: probe
      containers:
        - name: probe
          image: localhost/devplugin:0.1.0
          command:
            - sh
            - -c
            - >-
              exec devplugin probe --wait 300 --self "probe-$JOB_COMPLETION_INDEX.probe"
              --peers "$(seq -s, -f 'probe-%g.probe' 0 $((NODES - 1)))"
          env:
            - {name: NODES, value: "4"}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [IPC_LOCK]  # not needed with NRI (docs/nri.md)
          resources:
            limits:
              nvidia.com/gpu: 8
              rdma/hca: 8

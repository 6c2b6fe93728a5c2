# Generated from deploy/helm/devplugin by `make manifest`. Name your own image: docs/install.md.
---
# Source: devplugin/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: devplugin
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: devplugin
    app.kubernetes.io/name: devplugin
---
# Source: devplugin/templates/configmap.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: devplugin
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: devplugin
    app.kubernetes.io/name: devplugin
data:
  default.yaml: |
    nics:
      include:
      - rails
    version: 1

---
# Source: devplugin/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: devplugin
  labels:
    app.kubernetes.io/instance: devplugin
    app.kubernetes.io/name: devplugin
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, get, patch]
---
# Source: devplugin/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: devplugin
  labels:
    app.kubernetes.io/instance: devplugin
    app.kubernetes.io/name: devplugin
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: devplugin
subjects:
  - kind: ServiceAccount
    name: devplugin
    namespace: "kube-system"
---
# Source: devplugin/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: devplugin
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: devplugin
    app.kubernetes.io/name: devplugin
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [devplugin]
    verbs: [list, watch]
---
# Source: devplugin/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: devplugin
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: devplugin
    app.kubernetes.io/name: devplugin
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: devplugin
subjects:
  - kind: ServiceAccount
    name: devplugin
    namespace: "kube-system"

---
# Source: devplugin/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: devplugin
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: devplugin
    app.kubernetes.io/name: devplugin
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: devplugin
      app.kubernetes.io/instance: "devplugin"
  updateStrategy:
    type: RollingUpdate
    # With a surge, the new pod registers before the old one stops, so a node is never without a plugin.
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  # No minReadySeconds: the controller keeps one timer for it, so a pod that turns Ready while
  # another's timer runs is never looked at again, and the rollout stalls.
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: devplugin
        app.kubernetes.io/name: devplugin
    spec:
      priorityClassName: "system-node-critical"
      serviceAccountName: devplugin
      # A Service named devplugin would otherwise set DEVPLUGIN_* variables.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: devplugin/enabled, operator: In, values: ["true"]}
              - matchExpressions:
                  - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
                  - {key: devplugin/enabled, operator: NotIn, values: ["false"]}
                  - {key: nvidia.com/gpu.deploy.sandbox-validator, operator: DoesNotExist}
              - matchExpressions:
                  - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
                  - {key: devplugin/enabled, operator: NotIn, values: ["false"]}
                  - {key: nvidia.com/gpu.deploy.sandbox-validator, operator: DoesNotExist}
              - matchExpressions:
                  - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}
                  - {key: devplugin/enabled, operator: NotIn, values: ["false"]}
                  - {key: nvidia.com/gpu.deploy.sandbox-validator, operator: DoesNotExist}
      tolerations:
        - operator: Exists
      containers:
        - name: devplugin
          image: "localhost/devplugin:0.1.0"
          imagePullPolicy: IfNotPresent
          args: ["serve"]
          # Variables, not flags, so that `kubectl exec … devplugin status` and `topo` see them too.
          env:
            - name: DEVPLUGIN_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: DEVPLUGIN_CONFIG, value: /etc/devplugin}
            - {name: DEVPLUGIN_CONFIG_MAP, value: "kube-system/devplugin"}
            - {name: DEVPLUGIN_SYSFS_ROOT, value: /host/sys}
            # Not /dev, where the plugin would try to open the NICs, which this pod may not do.
            - {name: DEVPLUGIN_DEV_ROOT, value: /host/dev}
            # NVIDIA's runtime then adds NVML and the GPUs' nodes, and lets the pod open them.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: DEVPLUGIN_LISTEN, value: ":9410"}
            - {name: DEVPLUGIN_EXPOSE_POD_NAMES, value: "false"}
            - {name: DEVPLUGIN_LOG_FORMAT, value: text}
            - {name: DEVPLUGIN_LOG_LEVEL, value: info}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          ports:
            - {name: metrics, containerPort: 9410}
          startupProbe:
            httpGet: {path: /healthz, port: 9410}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: 9410}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: 9410}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            runAsGroup: 0
            runAsUser: 0
            seLinuxOptions:
              type: spc_t
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            # Folders, not sockets: a kubelet that restarts makes new ones.
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: state, mountPath: /var/lib/devplugin}
            - {name: config, mountPath: /etc/devplugin, readOnly: true}
            - {name: sys-bus, mountPath: /host/sys/bus, readOnly: true}
            - {name: sys-class, mountPath: /host/sys/class, readOnly: true}
            - {name: sys-devices, mountPath: /host/sys/devices, readOnly: true}
            - {name: sys-module, mountPath: /host/sys/module, readOnly: true}
            # All of /dev, because /dev/infiniband is made anew when the RDMA drivers reload.
            - {name: dev, mountPath: /host/dev, readOnly: true}
            - {name: blank, mountPath: /host/dev/pts, readOnly: true}
            - {name: blank, mountPath: /host/dev/shm, readOnly: true}
      volumes:
        - name: device-plugins
          hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}
        - name: state
          hostPath: {path: "/var/lib/devplugin", type: DirectoryOrCreate}
        - name: config
          configMap: {name: devplugin}
        - name: sys-bus
          hostPath: {path: /sys/bus, type: Directory}
        - name: sys-class
          hostPath: {path: /sys/class, type: Directory}
        - name: sys-devices
          hostPath: {path: /sys/devices, type: Directory}
        - name: sys-module
          hostPath: {path: /sys/module, type: Directory}
        - name: dev
          hostPath: {path: /dev, type: Directory}
        - name: blank
          emptyDir: {}

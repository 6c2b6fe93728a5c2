apiVersion: v2
name: devplugin
description: A Kubernetes device plugin that places GPUs and RDMA NICs together
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"

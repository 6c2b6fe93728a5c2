"""The kube-scheduler extender, and the cluster cache that it shares with `devplugin nodes`."""

"""The kube-scheduler extender, and the view of the cluster that `devplugin nodes` shares."""

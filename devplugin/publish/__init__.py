"""What the node tells the cluster: its report, its labels and its NodeResourceTopology.

The kubelet never waits for any of it. `publishing` is the way in.
"""

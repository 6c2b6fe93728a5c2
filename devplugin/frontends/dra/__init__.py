"""The DRA driver, whole.

The scheduler takes the first fit, so it is shown only slots, which are all alike. The devices are
chosen later, when the kubelet asks for a pod's claims to be prepared.

| Module | Its job |
|---|---|
| `driver` | The front end: its socket, its registration and the health stream |
| `preparer` | The answer to NodePrepareResources. Start here. |
| `records` | The lock on the claims' records, their release, and their repair |
| `claims` | What the API server says of a pod and its claims, and what we write back |
| `plan` | From a pod's slots to its devices |
| `cdi` | The CDI spec through which a claim's containers get them |
| `slots`, `slices` | Which slots the scheduler is shown, and the writing of their ResourceSlices |
"""

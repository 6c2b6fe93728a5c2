"""Finds the API server and the credentials for it.

`connect` is for programs that run unattended, and takes no kubeconfig that it was not given.
`connect_as_user` is for a person's commands, and looks where kubectl does.
"""

import os
from pathlib import Path

from devplugin.kube.api import Api
from devplugin.kube.kubeconfig import CURE, Cluster, Kubeconfig, User
from devplugin.kube.transport import Transport
from devplugin.model import InputError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def connect(kubeconfig: Path | None, node_name: str | None, *, for_node: bool = True) -> Api | None:
    """Returns a client, or None if there is no API server to use. It sends no request.

    Raises InputError if the credentials are bad, or if a client `for_node` has no node name.
    """
    if kubeconfig is None and not _is_in_cluster():
        return None
    if for_node and not node_name:
        raise InputError(
            "the node's name is needed to watch its pods; give --node-name, "
            "or set DEVPLUGIN_NODE_NAME from the pod's spec.nodeName"
        )
    if kubeconfig is None:
        return _as_service_account(node_name or "")
    cluster, user = Kubeconfig([kubeconfig]).pick()
    return _api(cluster, user, node_name or "", str(kubeconfig), CURE)


def connect_as_user(kubeconfig: Path | None, context: str | None) -> Api:
    """Returns a client with the credentials that kubectl would use. It sends no request.

    They come from `kubeconfig`, else the files in $KUBECONFIG, else ~/.kube/config. If it is left
    to find the files and they choose no context, a pod's service account serves. Raises InputError.
    """
    paths = [kubeconfig] if kubeconfig else _usual_paths()
    config = Kubeconfig(paths, skip_missing=kubeconfig is None)
    if not (kubeconfig or context or config.current_context) and _is_in_cluster():
        return _as_service_account("")
    if not config.files:
        wanted = f"with the context {context!r}" if context else "or service account"
        raise InputError(
            f"found no kubeconfig {wanted} (tried: {', '.join(map(str, paths)) or 'no file'}); "
            "give --kubeconfig, or set KUBECONFIG"
        )
    api = _api(*config.pick(context), "", config.files, CURE)
    api.namespace = config.namespace(context) or api.namespace
    return api


def _usual_paths() -> list[Path]:
    """The files that kubectl reads when it is given none."""
    if listed := os.environ.get("KUBECONFIG"):
        return [Path(name) for name in listed.split(os.pathsep) if name]
    home = os.environ.get("HOME")
    return [Path(home, ".kube", "config")] if home else []


def _is_in_cluster() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and os.access(SERVICE_ACCOUNT / "token", os.F_OK)


def _as_service_account(node_name: str) -> Api:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT")
    address = f"[{host}]" if ":" in host else host
    try:
        cluster = Cluster(f"https://{address}:{port or 443}", str(SERVICE_ACCOUNT / "ca.crt"))
    except ValueError as error:
        raise InputError(f"KUBERNETES_SERVICE_HOST or _PORT: {error}") from None
    user = User(token_file=str(SERVICE_ACCOUNT / "token"))
    cure = "check the pod's service account volume"
    return _api(cluster, user, node_name, str(SERVICE_ACCOUNT), cure)


def _api(cluster: Cluster, user: User, node_name: str, source: str, cure: str) -> Api:
    """Returns a client, or raises an InputError that names the `source` and the `cure`."""
    try:
        return Api(Transport(cluster, user), node_name)
    except (OSError, ValueError) as error:
        raise InputError(f"{source}: {error}; {cure}") from None

"""Finds the API server: by the kubeconfig given, or the pod's service account, and no other way."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from devplugin.kube.api import Api
from devplugin.model import InputError

if TYPE_CHECKING:
    from lightkube import SingleConfig

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_MAX_KUBECONFIG_BYTES = 1 << 20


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

    import httpx2
    from lightkube import ConfigError, KubeConfig
    from lightkube.config import client_adapter, models

    logging.getLogger("httpx2").setLevel(logging.WARNING)  # it logs each request as INFO
    try:
        if kubeconfig is None:
            config = KubeConfig.from_service_account(SERVICE_ACCOUNT).get()
        else:
            config = _read(kubeconfig)
        assert config is not None
        config = config._replace(user=config.user or models.User())
        http = client_adapter.AsyncClient(config, client_adapter.ConnectionParams(trust_env=False))
    except KeyError as error:
        cause = f"{error} is missing"
    except (ConfigError, httpx2.InvalidURL, OSError, TypeError, ValueError) as error:
        cause = str(error)
    else:
        return Api(http, node_name or "")
    if kubeconfig is None:
        raise InputError(f"{SERVICE_ACCOUNT}: {cause}; check the pod's service account volume")
    raise InputError(f"{kubeconfig}: {cause}; give a kubeconfig that works with kubectl")


def _is_in_cluster() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and os.access(SERVICE_ACCOUNT / "token", os.F_OK)


def _read(path: Path) -> "SingleConfig | None":
    """Reads the current context of a kubeconfig."""
    import yaml
    from lightkube import KubeConfig

    with path.open("rb") as file:
        text = file.read(_MAX_KUBECONFIG_BYTES + 1)
    if len(text) > _MAX_KUBECONFIG_BYTES:
        raise ValueError("it is larger than 1 MiB")
    try:
        document = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError) as error:
        # The parser's own message quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        raise ValueError(f"{f'line {mark.line + 1}' if mark else 'it'} is not valid YAML") from None
    if not isinstance(document, dict):
        raise ValueError("it is not a mapping with clusters and contexts")
    document["users"] = document.get("users") or []
    for entry in document["clusters"]:
        # Left without one, lightkube would guess localhost:8080.
        entry["cluster"] = {"server": "", **entry["cluster"]}
    config = KubeConfig.from_dict(document, fname=path).get()
    if config and not config.cluster.server.startswith(("https://", "http://")):
        raise ValueError(f"cluster {config.context.cluster!r} has no https:// or http:// server")
    return config
